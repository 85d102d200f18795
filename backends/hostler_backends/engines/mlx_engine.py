"""What the adapters for mlx-lm and mlx-vlm share: the dry run, and the way that MLX uses memory."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec

from ..machine import Gpu
from ..models.info import Format
from ..models.measurement import NO_ANSWER, Attention, Measurement
from ..models.memory import MIB, activation_values
from .dry_run import lines_of_dry_run
from .engine import PythonEngine
from .mlx_wheels import why_no_mlx_wheel

BUFFER_CACHE = 64 * MIB  # The freed buffers that MLX may keep. By default it keeps them all.
CACHE_STEP = 256  # A cache grows by this many tokens at a time.

_LARGEST_FUSED_HEAD = 128  # For larger attention heads, Metal holds all the scores of a prefill step, as a CPU does.
_VOCABULARY_BYTES = 1500  # For each token of the vocabulary.


@dataclass(frozen=True, kw_only=True)
class MlxEngine(PythonEngine):
    """An engine on MLX, for one model folder."""

    format = Format.MLX
    dry_run_module: ClassVar[str]

    @classmethod
    def why_not_installable(cls) -> str | None:
        return why_no_mlx_wheel()

    @classmethod
    async def dry_run(cls, path: Path, env: Mapping[str, str]) -> Measurement:
        command = [*cls.worker_command(cls.dry_run_module), str(path)]
        # The libraries' warnings come in the same stream as the answer.
        for line in reversed(await lines_of_dry_run(command, {**env, "HF_HUB_OFFLINE": "1"})):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(line, type=Measurement)
        return NO_ANSWER

    @property
    def _memory_flags(self) -> dict[str, int]:
        reserved = self.memory_setting or self.footprint.each
        return {"--memory": reserved, "--wired": reserved if self.wired else 0, "--buffer-cache": BUFFER_CACHE}

    @property
    def _loaded_bytes(self) -> int:
        weights = self.measured.weights_bytes or self.info.weights_bytes
        return weights + self.shape.vocabulary * _VOCABULARY_BYTES

    @property
    def _has_fused_attention(self) -> bool:
        """Whether attention runs without holding its scores in memory."""
        return self.gpu is Gpu.METAL and not self._quantized_bits and self._attention.head_size <= _LARGEST_FUSED_HEAD

    @property
    def _prefill_step(self) -> int:
        """How many tokens of a prompt are read at once. It is fewer where all their attention scores are held."""
        holds_scores = self._attention.scores_in_mask or not self._has_fused_attention
        return min(512 if holds_scores else 2048, self.context)

    @property
    def _attention(self) -> Attention:
        shape = self.shape
        widest = max((layer.kv_values for layer in self.info.shape.layers), default=0)
        return self.measured.attention or Attention(shape.heads, shape.head_size, widest)

    def _compute_bytes(self, step: int) -> int:
        """The arrays that live while so many tokens are read at the end of the context. Prompts are read one by one."""
        attention = self._attention
        values = activation_values(self.shape, step)
        # A layer's keys and values are copied as its cache grows, or expanded from a latent cache.
        values += attention.kv_values * self.context
        score_matrices = 0 if self._has_fused_attention else 2
        if attention.scores_in_mask:
            score_matrices += 2
        values += score_matrices * attention.heads * step * self.context
        return values * self.shape.value_bits // 8
