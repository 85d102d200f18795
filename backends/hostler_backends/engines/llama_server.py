"""llama.cpp's own server."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..models.info import Task
from ..models.memory import MIB, Footprint, kv_cache_bytes
from .adapter import CONTINUING, Ability, Adapter, Cause, Fields
from .llama_cpp import BATCH, LlamaCppEngine

# It answers 500 for all of these, and only the words tell them from a failure of its own.
_CAUSES = {
    "Context size has been exceeded": Cause.CROWDED,
    "is too large to process": Cause.TOO_LONG,
    "Failed to parse input at pos": Cause.BAD_OUTPUT,
    "Failed to parse": Cause.BAD_REQUEST,
    "input is not supported": Cause.BAD_REQUEST,
    "Jinja Exception": Cause.BAD_REQUEST,
    "json.exception": Cause.BAD_REQUEST,
}
_RUNTIME = 90 * MIB
_CHECKPOINTS = 3  # of each slot's sliding-window and recurrent layers, which can't be rewound otherwise


@dataclass(frozen=True, kw_only=True)
class LlamaServerApi(Adapter):
    """How llama-server talks, whoever started it."""

    usage_per_choice = True
    may_echo = True  # it differs between builds

    def phrase(self, fields: Fields) -> Fields:
        """Its prefill reports tell a long prompt from a hang, and its running counts keep a resumed reply's usage."""
        reports = {"return_progress": True, "timings_per_token": True} if fields.get("stream") else {}
        return {**super().phrase(fields), **reports}

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        message = str(error.get("message"))
        return super().cause(error) or next((cause for words, cause in _CAUSES.items() if words in message), None)


@dataclass(frozen=True, kw_only=True)
class LlamaServer(LlamaCppEngine, LlamaServerApi):
    name = "llama-server"
    tasks = frozenset(Task)
    chat_abilities = frozenset({Ability.IMAGES, Ability.TOOLS, Ability.JSON, Ability.CHOICES, Ability.LOGPROBS})

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return shutil.which("llama-server", path=env.get("PATH")) is not None

    @classmethod
    def install_line(cls) -> str:
        if sys.platform == "darwin" or shutil.which("brew"):
            return "brew install llama.cpp"
        conda = next(filter(shutil.which, ("micromamba", "mamba")), "conda")
        return f"{conda} install -c conda-forge llama.cpp"

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        return super().abilities - (CONTINUING if "--no-prefill-assistant" in self.args else set())

    @property
    def footprint(self) -> Footprint:
        shape, pool, bits = self.info.shape, self.pool_tokens, self.kv_bits
        cache = kv_cache_bytes(shape, pool, bits, requests=self.parallel, batch=BATCH + 256)
        checkpoints = _CHECKPOINTS * kv_cache_bytes(shape.bounded, pool, bits, requests=self.parallel)
        return self._footprint(_RUNTIME, cache + checkpoints)

    def command(self, address: str) -> list[str]:
        words: list[object] = ["llama-server", "--model", self.info.path, "--host", address, "--no-webui", "--jinja"]
        words += ["--ctx-size", self.context, "--parallel", self.parallel, "--kv-unified"]
        # Its cache of conversations beyond the slots' own would need twice the KV cache again, whatever its limit.
        words += ["--cache-ram", 0, "--ctx-checkpoints", _CHECKPOINTS, *(() if self.maps_weights else ["--no-mmap"])]
        if self.info.task is not Task.CHAT:
            words += ["--embeddings" if self.info.task is Task.EMBED else "--reranking"]
            words += ["--batch-size", self.context, "--ubatch-size", self.context]  # an input can't span batches
        if self.info.projector:
            words += ["--mmproj", self.info.projector]
        if self.kv_bits in (4, 8):
            words += ["--cache-type-k", f"q{self.kv_bits}_0", "--cache-type-v", f"q{self.kv_bits}_0"]
        return [*map(str, words), *self.args]

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        # Settings meant for a llama-server run by hand would make this one ask for a key, or load another model.
        return {
            name: value for name, value in inherited.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))
        }
