"""The adapter for mlx-lm, which our own worker serves."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from ..machine import Gpu
from ..models.info import ModelError, ModelInfo, Task
from ..models.memory import MIB, Footprint, kv_cache_bytes
from ..protocol.abilities import Ability
from ..protocol.request import Request
from .cache_layout import CacheLayout, Rewind
from .engine import PythonEngine
from .installation import dotted, package_version, package_versions, pip_install
from .mlx_engine import BUFFER_CACHE, CACHE_STEP, MlxEngine
from .speculation import Drafter, Speculation, flag_values

_LEAST_SLOTS = 10
_RUNTIME = 170 * MIB


@dataclass(frozen=True, kw_only=True)
class MlxLm(MlxEngine):
    """mlx-lm for one model folder. Our worker makes its requests share one pool of tokens."""

    name = "mlx-lm"
    dry_run_module = "mlx_dry_run"
    tasks = frozenset({Task.CHAT})
    chat_abilities = PythonEngine.chat_abilities | {Ability.IMAGES, Ability.XTC}
    rewind_by_checkpoints = Rewind.TO_SYSTEM_PROMPT

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return find_spec("mlx_lm") is not None and find_spec("mlx") is not None

    @classmethod
    def install_line(cls) -> str:
        return pip_install(*cls.requirements())

    @staticmethod
    def requirements() -> list[str]:
        mlx = "mlx>=0.32.2" if sys.platform == "darwin" else "mlx[cpu]>=0.32.2"
        return ["mlx-lm>=0.32.2,<0.33", mlx, "llguidance"]

    @classmethod
    def identity(cls, env: Mapping[str, str]) -> str:
        return package_versions("mlx", "mlx_lm")

    @classmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        mlx = package_version("mlx")
        mlx_lm = package_version("mlx_lm")
        faults = []
        if mlx < (0, 32, 2):
            faults.append("MLX before 0.32.2 batches slowly")
        if not (0, 32, 2) <= mlx_lm < (0, 33):
            faults.append("Hostler's worker needs mlx-lm 0.32.2 or a later 0.32")
        if not package_version("llguidance"):
            faults.append("Without llguidance it can't follow a schema")
        version = f"{dotted(mlx_lm)}, on MLX {dotted(mlx)}"
        if faults:
            return version, f"{'. '.join(faults)}. Run: {cls.install_line()}"
        return version, None

    def as_installed(self, env: Mapping[str, str]) -> tuple[Self, str | None]:
        if self.kv_bits in (4, 8) and not self._quantized_bits:
            return self, "mlx-lm can't quantise a sliding window's cache, so `kv_bits` has no effect."
        return self, None

    @property
    def sees_images(self) -> bool:
        # Of other vision models it loads only the text part. Pillow comes with mlx-lm's extra `vision`.
        return super().sees_images and self.info.architecture.startswith("muse") and find_spec("PIL") is not None

    @property
    def _reads_calls(self) -> bool:
        # These two come without a template, and mlx-lm knows their formats by other signs.
        return self._call_format is not None or self.info.architecture in ("muse_spark", "kimi_k3")

    def needs_worker_alone(self, request: Request) -> bool:
        return Ability.IMAGES in request.needs

    @property
    def concurrency(self) -> int:
        # It doesn't batch with a quantised cache or a draft model. Some kinds of cache can't be batched either, but
        # only a running worker knows which.
        if self._quantized_bits or self.speculation.draft or flag_values(self.args, "--kv-bits", "--draft-model"):
            return 1
        return self.parallel

    def speculation_by(self, drafter: Drafter, draft: ModelInfo | None, env: Mapping[str, str]) -> Speculation:
        if draft is None:
            raise ModelError(f"mlx-lm can't speculate with `{drafter}`. Name a draft model, or use a GGUF build.")
        for engine in (self, replace(self, info=draft, measurement=self.last_measurement(draft.path, env))):
            if engine.needs_checkpoints:
                raise ModelError(
                    f"{engine.info.path} has recurrent layers or a sliding window, which mlx-lm can't rewind past a "
                    "wrong guess. Use a GGUF build."
                )
        if self.sees_images:
            raise ModelError("mlx-lm can't draft for a model that sees images. Use a GGUF build.")
        return Speculation(drafter, draft)

    def drafter_in_args(self) -> tuple[Drafter, Path | None] | None:
        drafts = flag_values(self.args, "--draft-model")
        return (Drafter.MODEL, Path(drafts[-1])) if drafts else None

    def cache_layout(self, concurrency: int) -> CacheLayout:
        # A slot costs nothing but its tokens, unless it has a recurrent state or a window, and checkpoints of them.
        slots = concurrency if self.needs_checkpoints else max(concurrency, _LEAST_SLOTS)
        return replace(super().cache_layout(slots), shares_prefixes=True)

    def kv_bytes(self, requests: int) -> int:
        return self._bytes_of(self.context, requests)

    @property
    def footprint(self) -> Footprint:
        loaded = sum(engine._loaded_bytes for engine in self._engines)
        # The model and its draft take turns to compute.
        compute = max(engine._compute_bytes(engine._prefill_step) for engine in self._engines)
        # Replicas share nothing, because each reads its own copy of the weights.
        return Footprint(_RUNTIME + BUFFER_CACHE + loaded + self._all_cache_bytes + compute)

    @property
    def _engines(self) -> list[Self]:
        """The models that a worker runs: this one, and any draft."""
        return [self, replace(self.draft_engine, parallel=1)] if self.draft_engine else [self]

    @property
    def _all_cache_bytes(self) -> int:
        return sum(engine._cache_bytes for engine in self._engines)

    def command(self, address: str) -> list[str]:
        flags: dict[str, object] = {
            "--socket": address,
            "--context": self.context,
            "--model": self.info.path,
            "--decode-concurrency": self.concurrency,
            "--log-level": "WARNING",
            "--prefill-step-size": self._prefill_step,
            **self._memory_flags,
            "--cache-bytes": self._all_cache_bytes,
            "--checkpoints": self.checkpoints,
            "--shared-step-size": max(self._prefill_step // 4, 1),
        }
        if self._quantized_bits:
            flags["--kv-bits"] = self._quantized_bits
            flags["--quantized-kv-start"] = 0
        if self.speculation.draft and not self.speculation.by_args:
            flags["--draft-model"] = self.speculation.draft.path
        words = [str(word) for flag_and_value in flags.items() for word in flag_and_value]
        return [*self.worker_command("mlx_worker"), *words, *self.args]

    @property
    def _quantized_bits(self) -> int | None:
        """The bits of the KV cache, if it is quantised. With a sliding window it can't be: every request would fail."""
        has_window = any(layer.window for layer, _ in self.shape.layer_counts)
        return self.kv_bits if self.kv_bits in (4, 8) and not has_window else None

    @property
    def _cache_bytes(self) -> int:
        """The memory for all KV caches, running and kept, and their checkpoints. mlx_pool.py explains the pools."""
        # Each request's cache grows in steps, and a sliding window holds a step of prefill on top of its size.
        pool = self._bytes_of(self.context + CACHE_STEP * self.concurrency, self.concurrency, self._prefill_step)
        second_pool = self._bytes_of(self.context + CACHE_STEP, 1, self._prefill_step)
        return pool + second_pool + self.checkpoint_bytes(self.context, self.concurrency)

    def _bytes_of(self, tokens: int, requests: int, batch: int = 0) -> int:
        # Its quantised cache has a 16-bit scale and bias for each 64 values, which is as much as llama.cpp's scales.
        return kv_cache_bytes(self.shape, tokens, self._quantized_bits, requests=requests, batch=batch)
