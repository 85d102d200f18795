"""What an engine says of a model in a dry run, and the files in which that is remembered.

A header gives only a first guess at a model's memory, because each architecture lays its cache out in its own way. The
engine knows. In a dry run it builds the model and its cache in a child process, without reading any weights, and either
reports their sizes or says why it can't run the model.
"""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from .info import Layer, Shape
from .source import cache_home

FORMAT_VERSION = 1
_KEPT_SECONDS = 365 * 24 * 3600


class Attention(msgspec.Struct, frozen=True):
    """The largest of a model's attention layers, as MLX computes it."""

    heads: int
    head_size: int
    kv_values: int  # One token's keys and values as attention reads them. Latent attention expands its cache to this.
    scores_in_mask: bool = False  # Latent attention works out part of its scores first, and passes them as the mask.


class Measurement(msgspec.Struct, frozen=True):
    """An engine's answer. Wherever it says nothing, the header's guess stands."""

    refusal: str | None = None  # Why the engine can't run the model, in its own words.
    layers: tuple[Layer, ...] | None = None  # llama.cpp reports all the layers of one kind as one.
    vocabulary: int | None = None
    value_bits: int | None = None
    attention: Attention | None = None
    weights_bytes: int | None = None  # MLX drops or converts some weights as it loads them.
    compute_bytes: int | None = None  # llama.cpp's compute buffers, or what mlx-vlm needs to encode one image.
    reads_prompt_whole: bool = False  # mlx-vlm can't split a prompt that has an image, because its tokens see ahead.
    unused_bytes: int = 0  # The weights that llama.cpp doesn't load, such as prediction layers unless it drafts.

    def correct(self, guess: Shape) -> Shape:
        """Returns a header's shape with the measured dimensions in the place of its own."""
        return replace(
            guess,
            layers=guess.layers if self.layers is None else self.layers,
            vocabulary=self.vocabulary or guess.vocabulary,
            value_bits=self.value_bits or guess.value_bits,
        )


NO_ANSWER = Measurement()


class _Record(msgspec.Struct):
    """The contents of a measurement's file."""

    version: int
    measurement: Measurement


_unstored: dict[str, Measurement] = {}  # Those that have no file, by their keys.


def remembered(key: str) -> Measurement | None:
    """Returns the measurement under a key, which stands for a model's files and an engine's build."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((_folder() / f"{key}.json").read_bytes(), type=_Record)
        if record.version == FORMAT_VERSION:
            return record.measurement
    return _unstored.get(key)


def remember(key: str, measurement: Measurement) -> None:
    _unstored[key] = measurement
    if measurement == NO_ANSWER:
        # A dry run may give no answer for a passing reason, so the next Hostler asks again.
        return
    folder = _folder()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        # The file is replaced in one step, so that no reader sees half of it.
        temporary = folder / f"{key}.{os.getpid()}"
        temporary.write_bytes(msgspec.json.encode(_Record(FORMAT_VERSION, measurement)))
        temporary.replace(folder / f"{key}.json")
        # Each upgrade of an engine leaves its files behind. One that is still needed is simply made again.
        for file in folder.iterdir():
            if time.time() - file.stat().st_mtime > _KEPT_SECONDS:
                file.unlink()


def _folder() -> Path:
    return cache_home() / "hostler" / "measurements"
