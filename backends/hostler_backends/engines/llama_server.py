"""llama.cpp's own server."""

import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..machine import Gpu
from ..models.info import Task
from ..models.memory import MIB, Footprint, kv_cache_bytes
from .adapter import CONTINUING, Ability, Fields, decoded
from .engine import output_of, stamp
from .llama_cpp import BATCH, LlamaCppEngine
from .llama_server_api import LlamaServerApi, in_its_terms

_TESTED_BUILD = 9222
_RUNTIME = 90 * MIB
_CHECKPOINTS = 3  # of each slot's sliding-window and recurrent layers, which can't be rewound otherwise


@dataclass(frozen=True, kw_only=True)
class LlamaServer(LlamaCppEngine, LlamaServerApi):
    name = "llama-server"
    tasks = frozenset(Task)
    chat_abilities = frozenset(
        {
            Ability.IMAGES,
            Ability.TOOLS,
            Ability.JSON,
            Ability.CHOICES,
            Ability.LOGPROBS,
            Ability.LLAMA_SAMPLING,
            Ability.XTC,
        }
    )
    template_variable = "LLAMA_ARG_CHAT_TEMPLATE"

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return shutil.which("llama-server", path=env.get("PATH")) is not None

    @classmethod
    def install_line(cls) -> str:
        if sys.platform == "darwin" or shutil.which("brew"):
            return "brew install llama.cpp"
        conda = next(filter(shutil.which, ("micromamba", "mamba")), "conda")
        return f"{conda} install -c conda-forge llama.cpp"

    @classmethod
    def build(cls, env: Mapping[str, str]) -> str:
        return stamp(Path(shutil.which("llama-server", path=env.get("PATH")) or ""))

    @classmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        runs, said = output_of(["llama-server", "--version"], env)
        if not (runs and (version := re.search(r"version: (\d+).*", said))):
            return f"It doesn't run: {said[-200:]}", f"Install it again: {cls.install_line()}"
        if 1 < int(version[1]) < _TESTED_BUILD:  # a build from a source archive calls itself 1
            return version[0], f"Hostler is tested with build {_TESTED_BUILD}. Upgrade it."
        devices = output_of(["llama-server", "--list-devices"], env)[1].rpartition("Available devices")[2]
        if gpu and not re.search(r"^\s+(?!BLAS|CPU)\w+: ", devices, re.MULTILINE):
            advice = "It has no GPU support, and this machine has a GPU. Install a Metal, CUDA, ROCm or Vulkan build."
            return version[0], advice
        return version[0], None

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        lacking = set(CONTINUING) if "--no-prefill-assistant" in self.args else set()
        if not self.info.template and not any(word.startswith("--chat-template") for word in self.args):
            lacking.add(Ability.TOOLS)  # it would drop them
        return super().abilities - lacking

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
        elif self.gpu is not Gpu.DISCRETE:
            # It reports, decodes and cancels only between batches, and larger ones help only across several GPUs.
            words += ["--batch-size", BATCH]
        words += ["--slot-save-path", Path(address).parent]
        if self.info.projector:
            words += ["--mmproj", self.info.projector]
        if self.kv_bits in (4, 8):
            words += ["--cache-type-k", f"q{self.kv_bits}_0", "--cache-type-v", f"q{self.kv_bits}_0"]
        return [*map(str, words), *self.args]

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        # Settings meant for a llama-server run by hand would make this one ask for a key, or load another model.
        kept = {
            name: value for name, value in inherited.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))
        }
        return super().environment(kept, address)

    def phrase(self, fields: Fields) -> Fields:
        fields = in_its_terms(super().phrase(fields))
        if self.taught_template and decoded(fields, "tool_choice") == "required":
            # It lets any text come before a required call, and a model not trained on tools goes on for ever.
            messages = decoded(fields, "messages")
            if decoded(messages[-1], "role") != "assistant":
                fields["messages"] = [*messages, {"role": "assistant", "content": "<tool_call>\n"}]
        return fields
