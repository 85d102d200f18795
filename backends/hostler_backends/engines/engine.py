"""What the adapters of the engines share, so that a request means the same on each."""

import asyncio
import hashlib
import os
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from dataclasses import replace as changed
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from msgspec import Raw
from msgspec.structs import replace

from ..call_formats import CallFormat, call_format_of
from ..machine import Gpu
from ..models.gguf import shards
from ..models.info import Format, ModelError, ModelInfo, Shape, Task
from ..models.measurement import NO_ANSWER, Measurement, remember, remembered
from ..models.memory import Footprint, kv_cache_bytes
from ..protocol.abilities import CONTINUING, Ability
from ..protocol.reader import ReplyReader
from ..protocol.request import GENERATING, Json, Request
from ..protocol.template_rules import TemplateRules
from .adapter import EMBED_PROBE, RERANK_PROBE, TEXT_PROBE, Program
from .cache_layout import CHECKPOINTS, CacheLayout, Rewind
from .installation import packages_stamp, stamp
from .simplify import simplify
from .speculation import Drafter, Speculation, flag_values
from .tool_template import with_tools

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.0}
"""The sampling settings that apply where neither the request nor the model's makers chose any."""

# Each request to an engine carries these fields, so the flags that would set their defaults do nothing.
_FIELD_OF_FLAG = {
    "--temp": "temperature",
    "--temperature": "temperature",
    "--top-p": "top_p",
    "--top-k": "top_k",
    "--min-p": "min_p",
    "--max-tokens": "max_tokens",
}
_PROBES = {Task.CHAT: TEXT_PROBE, Task.EMBED: EMBED_PROBE, Task.RERANK: RERANK_PROBE}
_NULL = Raw(b"null")


@dataclass(frozen=True, kw_only=True)
class Engine(Program):
    """The adapter for an engine that runs one model file or folder, with settings that Hostler chose."""

    format: ClassVar[Format]
    tasks: ClassVar[frozenset[Task]]
    chat_abilities: ClassVar[frozenset[Ability]]
    # A template is passed in this environment variable, and not as a flag, so that `args` can override it.
    template_variable: ClassVar[str] = "HOSTLER_CHAT_TEMPLATE"
    # How far back it can cut a conversation of a model that has recurrent layers or sliding windows.
    rewind_by_checkpoints: ClassVar[Rewind] = Rewind.NEVER
    counts_each_token = True
    reports_steps = True
    renders_prompts = True

    info: ModelInfo
    context: int
    parallel: int
    checkpoints: int = CHECKPOINTS  # For each slot. With fewer, those nearest its end are kept.
    kv_bits: int | None = None
    gpu: Gpu | None = None
    wired: bool = True  # On Metal, macOS is kept from paging its memory out.
    memory_setting: int | None = None  # The bytes that the config reserves for a worker, in the place of the estimate.
    speculation: Speculation = Speculation()  # noqa: RUF009 - frozen
    measurement: Measurement | None = field(default=None, compare=False)  # It is None until the engine has been asked.

    # The installation

    @classmethod
    @abstractmethod
    def installed(cls, env: Mapping[str, str]) -> bool: ...

    @classmethod
    @abstractmethod
    def install_line(cls) -> str:
        """Returns the shell command that installs the engine."""

    @classmethod
    def why_not_installable(cls) -> str | None:
        """Says why this machine can't have the engine at all, and what to do instead."""
        return None

    @classmethod
    @abstractmethod
    def identity(cls, env: Mapping[str, str]) -> str:
        """Returns a text that changes whenever the installed engine does."""

    @classmethod
    @abstractmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        """Returns the installed version, and what is wrong with it together with the fix."""

    # Asking the engine about a model

    @classmethod
    @abstractmethod
    async def dry_run(cls, path: Path, env: Mapping[str, str]) -> Measurement:
        """Has the engine build a model without loading it, and returns its answer."""

    @classmethod
    def last_measurement(cls, path: Path, env: Mapping[str, str]) -> Measurement | None:
        """Returns the answer that is remembered for these files and the installed engine, if there is one."""
        return remembered(cls._measurement_key(path, env))

    @classmethod
    async def measure(cls, path: Path, env: Mapping[str, str]) -> Measurement:
        """Asks the engine about a model, even if it has been asked before, and remembers its answer."""
        key = await asyncio.to_thread(cls._measurement_key, path, env)
        measurement = await cls.dry_run(path, env)
        await asyncio.to_thread(remember, key, measurement)
        return measurement

    @classmethod
    def explain_refusal(cls, refusal: str) -> str:
        return f"{cls.name} can't load it: {refusal.rstrip('.')}. A newer {cls.name} or another build of it may work."

    @classmethod
    def _measurement_key(cls, path: Path, env: Mapping[str, str]) -> str:
        return _digest(cls.name, cls._installation_stamp(env), [stamp(file) for file in _files_of(path)])

    @classmethod
    def _installation_stamp(cls, env: Mapping[str, str]) -> str:
        """Returns a text that changes whenever the engine might answer differently."""
        return cls.identity(env)

    @property
    def measured(self) -> Measurement:
        return self.measurement or NO_ANSWER

    @cached_property
    def shape(self) -> Shape:
        """The model's shape as the engine measured it, or else as its header suggests."""
        return self.measured.correct(self.info.shape)

    # What a worker can do, and what it costs

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        if self.info.task is Task.EMBED:
            return frozenset({Ability.EMBED, Ability.TOKENIZE})
        if self.info.task is Task.RERANK:
            return frozenset({Ability.RERANK, Ability.TOKENIZE})
        if self.info.task is Task.TRANSCRIBE:
            return frozenset({Ability.TRANSCRIBE})
        abilities = self.chat_abilities | CONTINUING | {Ability.GENERATE, Ability.INFILL, Ability.TOKENIZE}
        return abilities if self.sees_images else abilities - {Ability.IMAGES}

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(
            f"`{flag}` in its `args` has no effect. Write `request: {{{field}: {value}}}` on the model instead."
            for flag, field in _FIELD_OF_FLAG.items()
            for value in flag_values(self.args, flag)
        )

    @property
    def sees_images(self) -> bool:
        return self.info.vision and Ability.IMAGES in self.chat_abilities

    @property
    def concurrency(self) -> int:
        """How many requests a worker really runs at once, which may be fewer than `parallel`."""
        return self.parallel

    @property
    @abstractmethod
    def footprint(self) -> Footprint:
        """A worker's peak memory, with every slot full. `command` passes the limits that keep it true."""

    # Speculation

    def speculation_by(self, drafter: Drafter, draft: ModelInfo | None, env: Mapping[str, str]) -> Speculation:
        """Says how it would speculate with this drafter, or raises a ModelError that says why not. It may block."""
        raise ModelError(f"{self.name} can't speculate. Use llama-server.")

    def drafter_in_args(self) -> tuple[Drafter, Path | None] | None:
        """Returns what the user's own flags speculate with, and the draft's path, if they choose anything."""
        return None

    @cached_property
    def draft_engine(self) -> Self | None:
        """The draft model as if it ran by itself with these settings, which tells what it costs."""
        speculation = self.speculation
        if speculation.draft is None:
            return None
        measurement = speculation.draft_measurement
        return changed(self, info=speculation.draft, measurement=measurement, speculation=Speculation())

    # Its KV cache

    @abstractmethod
    def kv_bytes(self, requests: int) -> int:
        """The size of the KV cache and the recurrent states when this many requests fill the context between them."""

    def cache_layout(self, concurrency: int) -> CacheLayout:
        """Describes the cache of a worker that says that it runs this many requests at once."""
        rewind = self.rewind_by_checkpoints if self.needs_checkpoints else Rewind.ANYWHERE
        if self.needs_checkpoints and self.checkpoints < CHECKPOINTS:
            rewind = min(rewind, Rewind.TO_END_OF_PROMPT)
        return CacheLayout(slots=concurrency, can_save=True, pool_tokens=self.context, rewind=rewind)

    @property
    def needs_checkpoints(self) -> bool:
        # The header is asked too, because llama.cpp's report rounds a very small recurrent state to nothing.
        is_recurrent = self.info.shape.is_recurrent or self.shape.is_recurrent
        return is_recurrent or any(layer.window for layer, _ in self.shape.layer_counts)

    def checkpoint_bytes(self, tokens: int, slots: int) -> int:
        """The size of all the checkpoints of so many slots, which hold so many tokens between them."""
        if self.rewind_by_checkpoints is Rewind.NEVER:
            return 0
        return self.checkpoints * kv_cache_bytes(self.shape.bounded, tokens, self._quantized_bits, requests=slots)

    @property
    def _quantized_bits(self) -> int | None:
        """The bits that the KV cache really has, if `kv_bits` changes them."""
        return self.kv_bits

    def saved_bytes(self, tokens: int) -> int:
        """Estimates the size of the file that a slot with this many tokens is saved to."""
        own = kv_cache_bytes(self.shape, tokens, self._quantized_bits) + self.checkpoint_bytes(tokens, slots=1)
        return own + self.draft_engine.saved_bytes(tokens) if self.draft_engine else own

    def cache_key(self, env: Mapping[str, str]) -> str:
        """Names what a saved KV cache depends on: the weights, the engine and its settings, but not the context."""
        files = _files_of(self.info.path)
        # An argument may name a file that changes the weights, such as a LoRA.
        files += [Path(word) for word in self.args if os.path.isfile(word)]  # noqa: PTH113 - Path's can raise
        facts: list[object] = [self.name, self.identity(env), [stamp(file) for file in files], self.kv_bits, self.args]
        if self.speculation.has_own_cache:
            # The drafter's cache is saved with the model's.
            facts += [self.speculation.drafter, self.draft_engine and self.draft_engine.cache_key(env)]
        return _digest(*facts)

    # Starting a worker

    @property
    def probes(self) -> Sequence[Request]:
        return (_PROBES[self.info.task],)

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        env = {**inherited, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if self.template_with_tools:
            env[self.template_variable] = self.template_with_tools
        return env

    @cached_property
    def template_with_tools(self) -> str | None:
        """The model's template with tools added. It is None if it has them already, or if `args` bring another."""
        return None if self._args_bring_template else with_tools(self.info.template)

    @property
    def _args_bring_template(self) -> bool:
        flags = {word.replace("_", "-").partition("=")[0] for word in self.args}
        return bool(flags & {"--chat-template", "--chat-template-file"})

    # Requests

    @cached_property
    def template_rules(self) -> TemplateRules:
        return TemplateRules(self.sees_images, self.refused_shapes)

    def _prepare(self, request: Request) -> Request:
        if _NULL in request.other.values():
            # Engines take a null for a value of the wrong type.
            other = {name: value for name, value in request.other.items() if value != _NULL}
            request = replace(request, other=other)
        return simplify(request, self.template_rules)

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.kind not in GENERATING:
            return body
        body = {**SAMPLING, **self.info.sampling, **body}
        body.pop("max_completion_tokens", None)
        body["max_tokens"] = min(request.token_limit or self.context, self.context)
        stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop or []
        body["stop"] = [text for text in stop_strings if text]
        _spell_sampling(request, body)
        return body


def _files_of(path: Path) -> list[Path]:
    """Lists a model's files: those in its folder, or its shards."""
    with suppress(OSError, ModelError):
        # A broken link would have a new stamp each time.
        return sorted(filter(Path.exists, path.glob("[!.]*.*"))) if path.is_dir() else shards(path)
    return [path]


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _spell_sampling(request: Request, body: Json) -> None:
    """Turns the sampling values that mean different things on different engines into ones that mean the same."""
    penalty = body.pop("repetition_penalty", request.repeat_penalty)
    if penalty is not None:
        # For mlx-lm 0 means no penalty, but llama.cpp would divide by it.
        body["repeat_penalty"] = 1 if penalty == 0 else penalty
    # Some clients write -1 for no top-k, and for a random seed.
    body["top_k"] = max(body["top_k"], 0)
    if request.seed == -1:
        del body["seed"]
    elif request.seed is not None:
        body["seed"] = request.seed % 2**31


@dataclass(frozen=True, kw_only=True)
class PythonEngine(Engine):
    """The adapter for an engine that is a Python library, which one of our own workers serves."""

    reader = ReplyReader
    knows_its_faults = True
    chat_abilities = frozenset(
        {
            Ability.TOOLS,
            Ability.JSON,
            Ability.CHOICES,
            Ability.LOGPROBS,
            Ability.JSON_BESIDE_TOOLS,
            Ability.LOGPROBS_BESIDE_TOOLS,
        }
    )

    @classmethod
    def _installation_stamp(cls, env: Mapping[str, str]) -> str:
        # A model may be refused for want of another package, such as its tokenizer's.
        return packages_stamp()

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        abilities = super().abilities
        return abilities if self._reads_calls else abilities - {Ability.TOOLS}

    @property
    def _reads_calls(self) -> bool:
        """Whether the worker can parse this model's tool calls."""
        return self._call_format not in (None, CallFormat.MLX_LM)

    @property
    def _call_format(self) -> CallFormat | None:
        if self._args_bring_template:
            return call_format_of(" ".join(self.args))
        return call_format_of(self.template_with_tools or self.info.template)

    def may_write_silently(self, request: Request) -> bool:
        # Our workers send a comment for each step that has no text.
        return False

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.loaded_tools:
            body["loaded_tools"] = request.loaded_tools
        return body

    @staticmethod
    def worker_command(module: str) -> list[str]:
        """Returns the command that runs one of our workers."""
        # With -P, a file in the current folder can't shadow the engine's modules.
        return [sys.executable, "-P", "-m", f"hostler_backends.workers.{module}"]
