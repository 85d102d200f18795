"""Reads the headers of a folder's safetensors files.

A safetensors file is a little-endian u64 length, a JSON header of that many bytes, and then the tensors' data. The
header gives each tensor's dtype and shape, and where it begins and ends within the data.
"""

import math
import os
from pathlib import Path

import msgspec

from .info import ModelError
from .json_file import MAX_JSON_BYTES
from .names import is_weights

_LENGTH_BYTES = 8
_MAX_RANK = 8


class Tensor(msgspec.Struct):
    """One tensor's entry in a header."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        start, end = self.data_offsets
        return end - start


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of all the weight files in a folder, by name."""
    files = sorted(file for file in folder.glob("*") if is_weights(file.name))
    if not files:
        raise ModelError(f"{folder} has no model*.safetensors file. Download the weights.")
    _check_shards(folder, files)
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= _read_header(file)
    return tensors


def holds_header(path: Path) -> bool:
    """Whether the start of a file is long enough to hold the file's header."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    return _LENGTH_BYTES + header_size <= path.stat().st_size


def _check_shards(folder: Path, files: list[Path]) -> None:
    """Raises if there are fewer shards than a name such as `model-00001-of-00003.safetensors` says."""
    for file in files:
        _, separator, total = file.stem.rpartition("-of-")
        if not (separator and total.isdecimal()):
            continue
        present = [other for other in files if other.stem.endswith(f"-of-{total}")]
        if len(present) < int(total):
            raise ModelError(f"{folder} lacks some of its {int(total)} weight files. Download the rest.")


def _read_header(path: Path) -> dict[str, Tensor]:
    """The tensors of one file. It checks that the file is long enough to hold them."""
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if header_size > min(file_size - _LENGTH_BYTES, MAX_JSON_BYTES):
                raise ModelError(
                    f"{path} is corrupt or cut short: its header claims {header_size:,} bytes. Download it again."
                )
            entries = msgspec.json.decode(file.read(header_size), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(entry, type=Tensor) for name, entry in entries.items()}
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is corrupt ({error}). Download it again.") from None

    data_size = file_size - _LENGTH_BYTES - header_size
    for name, tensor in tensors.items():
        if not _has_possible_shape(tensor):
            raise ModelError(f"{path} is corrupt: the shape of {name!r} doesn't match its size. Download it again.")
        if tensor.data_offsets[1] > data_size:
            raise ModelError(f"{path} is cut short: it ends before the tensor {name!r}. Download it again.")
    return tensors


def _has_possible_shape(tensor: Tensor) -> bool:
    """Whether the tensor's bytes could hold its shape. No dtype takes less than a bit for each value."""
    if len(tensor.shape) > _MAX_RANK or any(dimension < 0 for dimension in tensor.shape):
        return False
    return tensor.values <= tensor.bytes * 8
