"""The adapter for llama-cpp-python, which our own worker serves."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..machine import Gpu
from ..models.info import Task
from ..models.measurement import Measurement
from ..models.memory import MIB, Footprint, kv_cache_bytes
from .dry_run import lines_of_dry_run
from .engine import PythonEngine
from .installation import dotted, output_of, package_version, package_versions, pip_install
from .llama_cpp import BATCH, LlamaCppEngine
from .llama_cpp_report import DRY_RUN_CONTEXT, is_past_report, read_report

_RUNTIME = 110 * MIB
_LAST_TOKEN_POOLING = 3
_CACHE_TYPES = {4: 2, 8: 8}  # These are ggml's numbers for q4_0 and q8_0, by their bits.


@dataclass(frozen=True, kw_only=True)
class LlamaCppPython(LlamaCppEngine, PythonEngine):
    """llama.cpp as a Python library. It runs one request at a time."""

    name = "llama-cpp-python"
    tasks = frozenset({Task.CHAT, Task.EMBED})

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return find_spec("llama_cpp") is not None

    @classmethod
    def install_line(cls) -> str:
        return pip_install("llama-cpp-python>=0.3.38,<0.4", "llguidance")

    @classmethod
    def identity(cls, env: Mapping[str, str]) -> str:
        return package_versions("llama_cpp_python")

    @classmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        version = package_version("llama_cpp_python")
        script = "import llama_cpp; print('offloads', llama_cpp.llama_supports_gpu_offload())"
        runs, output = output_of([sys.executable, "-P", "-c", script], env)
        if not (runs and (0, 3, 38) <= version < (0, 4)):
            return dotted(version), f"Hostler's worker can't use it. Run: {cls.install_line()}"
        if gpu and "offloads True" not in output:
            advice = "It was built without GPU support. Rebuild it with your GPU's CMAKE_ARGS, or install llama-server."
            return dotted(version), advice
        return dotted(version), None

    @classmethod
    async def dry_run(cls, path: Path, env: Mapping[str, str]) -> Measurement:
        command = [*cls.worker_command("llama_dry_run"), str(path), str(DRY_RUN_CONTEXT), str(BATCH)]
        return read_report(await lines_of_dry_run(command, env, is_past_report))

    @property
    def concurrency(self) -> int:
        return 1

    @property
    def footprint(self) -> Footprint:
        return self._footprint(_RUNTIME, self.kv_bytes(requests=1))

    def kv_bytes(self, requests: int) -> int:
        # It keeps every token even in a sliding window's cache, as if the whole pool were one batch.
        return kv_cache_bytes(self.shape, self.pool_tokens, self.kv_bits, requests=requests, batch=self.pool_tokens)

    def command(self, address: str) -> list[str]:
        words: list[object] = ["--socket", address, "--model_path", self.info.path, "--n_ctx", self.context]
        words += ["--use_mmap", str(self.maps_weights).lower()]
        if self.info.task is Task.EMBED:
            words += ["--embedding", "true", "--n_batch", self.context, "--n_ubatch", self.context]
            if self.info.lacks_pooling:
                words += ["--pooling_type", _LAST_TOKEN_POOLING]
        if self.kv_bits in _CACHE_TYPES:
            cache_type = _CACHE_TYPES[self.kv_bits]
            words += ["--type_k", cache_type, "--type_v", cache_type]
        return [*self.worker_command("llama_worker"), *map(str, words), *self.args]
