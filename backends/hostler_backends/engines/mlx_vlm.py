"""The adapter for mlx-vlm, which our own worker serves. It sees images, embeds, reranks and transcribes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

from ..machine import Gpu
from ..models.info import Task
from ..models.memory import MIB, Footprint, activation_values, kv_cache_bytes
from ..protocol.abilities import Ability
from ..protocol.audio import second_of_silence
from ..protocol.form import Form
from ..protocol.request import Kind, Request
from .cache_layout import CacheLayout, Rewind
from .installation import dotted, package_version, package_versions, pip_install
from .mlx_engine import BUFFER_CACHE, CACHE_STEP, MlxEngine
from .mlx_lm import MlxLm

_RUNTIME = 200 * MIB
_DECODED_IMAGE_BYTES = 200 * MIB  # The largest image that the worker decodes, before it is scaled down.
_RECORDING_BYTES = 1400 * MIB  # The longest recording that the worker takes, while it becomes a spectrogram.
_WHISPER_FRAMES = 1500  # Whisper encodes 30 seconds at a time, as this many tokens.
# With a language and a temperature, Whisper reads the recording only once.
_PROBE_FORM = Form({"language": ["en"], "temperature": ["0.1"]}, second_of_silence())


@dataclass(frozen=True, kw_only=True)
class MlxVlm(MlxEngine):
    """mlx-vlm for one model folder. It runs one request at a time."""

    name = "mlx-vlm"
    tasks = frozenset({Task.CHAT, Task.EMBED, Task.RERANK, Task.TRANSCRIBE})
    chat_abilities = MlxEngine.chat_abilities | {Ability.IMAGES, Ability.XTC}
    rewind_by_checkpoints = Rewind.TO_END_OF_PROMPT
    reports_steps = False
    dry_run_module = "vlm_dry_run"

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        # The worker samples with mlx-lm's code, so that the same settings mean the same on both.
        return find_spec("mlx_vlm") is not None and MlxLm.installed(env)

    @classmethod
    def install_line(cls) -> str:
        return pip_install("mlx-vlm>=0.8.6,<0.9", "mlx-audio>=0.6.5,<0.7", *MlxLm.requirements())

    @classmethod
    def identity(cls, env: Mapping[str, str]) -> str:
        return package_versions("mlx", "mlx_vlm", "mlx_audio")

    @classmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        mlx_vlm = package_version("mlx_vlm")
        mlx_audio = package_version("mlx_audio")
        version = f"{dotted(mlx_vlm)}, with mlx-audio {dotted(mlx_audio)}"
        if (0, 8, 6) <= mlx_vlm < (0, 9) and (0, 6, 5) <= mlx_audio < (0, 7):
            return version, None
        return version, f"Hostler's worker needs mlx-vlm 0.8 and mlx-audio 0.6. Run: {cls.install_line()}"

    def as_installed(self, env: Mapping[str, str]) -> tuple[Self, str | None]:
        if self.kv_bits in (4, 8) and self.info.task is Task.CHAT:
            return self, "The mlx-vlm worker doesn't quantise its cache, so `kv_bits` has no effect on it."
        return self, None

    @property
    def concurrency(self) -> int:
        return 1

    def cache_layout(self, concurrency: int) -> CacheLayout:
        return replace(super().cache_layout(concurrency), can_save=False)

    def kv_bytes(self, requests: int) -> int:
        return kv_cache_bytes(self.shape, self.context, requests=requests)

    @property
    def footprint(self) -> Footprint:
        if self.info.task is Task.CHAT:
            working = self._chat_bytes
        elif self.info.task is Task.TRANSCRIBE:
            working = self._whisper_bytes
        else:
            working = self._encoder_bytes(self.context)
        return Footprint(_RUNTIME + BUFFER_CACHE + self._loaded_bytes + working)

    @property
    def probes(self) -> Sequence[Request]:
        if self.info.task is Task.TRANSCRIBE:
            return (Request(kind=Kind.TRANSCRIPTION, form=_PROBE_FORM),)
        return super().probes

    def command(self, address: str) -> list[str]:
        flags: dict[str, object] = {
            "--socket": address,
            "--model": self.info.path,
            "--task": self.info.task,
            "--context": self.context,
            **self._memory_flags,
            "--kept-bytes": self._kept_bytes,
            "--checkpoints": self.checkpoints,
            "--prefill-step-size": self._prefill_step,
        }
        words = [str(word) for flag_and_value in flags.items() for word in flag_and_value]
        return [*self.worker_command("vlm_worker"), *words, *self.args]

    @property
    def _quantized_bits(self) -> int | None:
        return None

    @property
    def _chat_bytes(self) -> int:
        """The memory for the running request and the kept ones, and for reading an image and a prompt."""
        step = self.context if self.measured.reads_prompt_whole else self._prefill_step
        running = kv_cache_bytes(self.shape, self.context + CACHE_STEP, batch=step)
        embedded_prompt = self.context * self.shape.width * self.shape.value_bits // 8
        image = _DECODED_IMAGE_BYTES + (self.measured.compute_bytes or 0)
        return running + self._kept_bytes + embedded_prompt + max(image, self._compute_bytes(step))

    @property
    def _kept_bytes(self) -> int:
        """The size of the prefix cache, which holds copies: one whole context, and any checkpoints."""
        return kv_cache_bytes(self.shape, self.context) + self.checkpoint_bytes(self.context, slots=1)

    def _encoder_bytes(self, tokens: int) -> int:
        """The arrays that live while a layer reads a whole text, with its mask and its attention scores."""
        values = activation_values(self.shape, tokens) + (2 * self.shape.heads + 2) * tokens * tokens
        return values * self.shape.value_bits // 8

    @property
    def _whisper_bytes(self) -> int:
        # The decoder keeps keys and values for the encoded sound, as well as for its own tokens.
        cache = kv_cache_bytes(self.shape, _WHISPER_FRAMES + self.context)
        return _RECORDING_BYTES + cache + self._encoder_bytes(_WHISPER_FRAMES)
