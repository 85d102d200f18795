"""What all adapters share. An adapter knows one kind of worker: what it can do, and how to talk to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Self

from msgspec import Raw
from msgspec.structs import replace

from ..protocol.abilities import Ability
from ..protocol.audio import second_of_silence
from ..protocol.form import Form
from ..protocol.history import normalize_history
from ..protocol.reader import AnyServerReader, ReplyReader
from ..protocol.request import GENERATING, OUTSIDE_V1, Json, Kind, Request
from ..protocol.template_rules import Shape, TemplateRules


class UnsupportedRequest(Exception):
    """This engine can't do what is asked, though another might. The text completes "the worker ..."."""


class Cause(Enum):
    """Why a worker refused a request, where its status code doesn't tell."""

    BAD_REQUEST = auto()
    BAD_OUTPUT = auto()  # The model wrote something that the engine can't parse.
    UNSUPPORTED = auto()
    TOO_LONG = auto()
    POOL_FULL = auto()  # The request would fit in the KV pool if it had the worker to itself.
    CONTEXT_FULL = auto()  # It is one of the last two, and nothing says which.


# A probe is the smallest request that makes a worker really compute something: one token, embedding, score
# or word.
_GREEDY = {"temperature": Raw(b"0")}
CHAT_PROBE = Request(kind=Kind.CHAT, messages=[{"role": "user", "content": "Hi"}], max_tokens=1, other=_GREEDY)
TEXT_PROBE = Request(kind=Kind.COMPLETION, prompt="Hi", max_tokens=1, other=_GREEDY)
EMBED_PROBE = Request(kind=Kind.EMBEDDINGS, other={"input": Raw(b'"Hi"')})
RERANK_PROBE = Request(kind=Kind.RERANK, other={"query": Raw(b'"Hi"'), "documents": Raw(b'["Hi"]')})
TRANSCRIPTION_PROBE = Request(kind=Kind.TRANSCRIPTION, form=Form({}, second_of_silence()))
SPEECH_PROBE = Request(kind=Kind.SPEECH, other={"input": Raw(b'"Hi"')})
PROBES = {
    probe.kind: probe
    for probe in (CHAT_PROBE, TEXT_PROBE, EMBED_PROBE, RERANK_PROBE, TRANSCRIPTION_PROBE, SPEECH_PROBE)
}
PROBES |= dict.fromkeys(OUTSIDE_V1, Request(kind=Kind.TOKENIZE, other={"content": Raw(b'"Hi"')}))

# These are OpenAI's, llama-server's and vLLM's words for a prompt that is too long.
_TOO_LONG = (
    "context_length_exceeded",
    "exceed_context_size_error",
    "exceeds the available context size",
    "maximum context length",
)
_CONTEXT_FULL = "Context size has been exceeded"  # Many servers are a llama-server inside, and pass its words on.


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """The adapter for any OpenAI-compatible server. It is trusted to do all that is asked, except continue a reply."""

    name: ClassVar[str] = "server"
    reader: ClassVar[type[ReplyReader]] = AnyServerReader
    counts_each_token: ClassVar[bool] = False  # Its chunks carry running token counts.
    reports_steps: ClassVar[bool] = False  # It is sure to report its progress through a long prompt.
    shows_slots: ClassVar[bool] = False  # It has `/slots`, which says how far each reply has got.
    knows_its_faults: ClassVar[bool] = False  # It answers with a 500 only for a failure of its own.
    renders_prompts: ClassVar[bool] = False  # It has `/apply-template`, so its chat template can be probed.

    model: str  # The name that the worker knows the model by.
    continues: bool = False  # The `continues` setting: it goes on with a trailing assistant message.
    refused_shapes: frozenset[Shape] = frozenset()  # What probes found, in the adapter of a running worker.

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        lacking = {Ability.CONTINUE_REASONING}
        if not self.continues:
            lacking.add(Ability.CONTINUE)
        return frozenset(Ability) - lacking

    @property
    def notices(self) -> tuple[str, ...]:
        """What its user should know about its `args`, in whole sentences."""
        return ()

    @property
    def headers(self) -> str:
        """Further header lines for each request."""
        return ""

    def to_engine_request(self, request: Request, slot: int | None = None) -> Json:
        """Returns the body to send to the worker. `slot` is the KV cache slot to use, if Hostler chose one."""
        if request.kind is Kind.TEMPLATE:
            # It shows the very prompt that the chat would have.
            body = self.to_engine_request(replace(request, kind=Kind.CHAT))
            return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        body = self._to_body(self._prepare(request))
        if self._hostler_meets_stop_strings(request):
            body["stop"] = []
        if slot is not None:
            body["id_slot"] = slot
        return body

    def reply_reader(self, request: Request) -> ReplyReader:
        return self.reader(request, worker_has_stop_strings=not self._hostler_meets_stop_strings(request))

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        """Reads the cause from the `error` object of a worker's refusal."""
        said = f"{error.get('code')} {error.get('type')} {error.get('message')}"
        if any(words in said for words in _TOO_LONG):
            return Cause.TOO_LONG
        return Cause.CONTEXT_FULL if _CONTEXT_FULL in said else None

    def may_write_silently(self, request: Request) -> bool:
        """Says whether the worker may send nothing for as long as it takes to write a tool call."""
        return bool(request.tools)

    def needs_worker_alone(self, request: Request) -> bool:
        """Says whether the request would stop the worker from batching, and so hold up any others on it."""
        return False

    def _prepare(self, request: Request) -> Request:
        """Rewrites what this kind of worker would not understand, still in OpenAI's terms."""
        # Nothing says what a server's template accepts. A client that speaks OpenAI's API may know, so its own
        # messages are left as it wrote them.
        if not request.translated:
            return request
        return replace(request, messages=normalize_history(request.messages, TemplateRules()))

    def _to_body(self, request: Request) -> Json:
        """Spells a prepared request as this kind of worker wants it."""
        body = request.as_json()
        body["model"] = self.model
        if request.kind in GENERATING:
            # A stream gives a time to the first token, and can be cancelled, even if the client wants a whole reply.
            body["stream"] = True
            body["stream_options"] = {"include_usage": True}
        return body

    def _hostler_meets_stop_strings(self, request: Request) -> bool:
        """Says whether Hostler hangs up at a stop string, which it must see in order to name it.

        That would lose the usage of a worker that reports it only at the end, so such a worker stops by itself.
        """
        return request.names_stop and self.counts_each_token


@dataclass(frozen=True, kw_only=True)
class Program(Adapter, ABC):
    """The adapter for a server that Hostler starts."""

    listens_on_socket: ClassVar[bool] = True  # Otherwise it listens on a loopback port.

    args: tuple[str, ...] = ()
    ready_path: str | None = None  # If it is set, a 200 for a GET of it takes the place of the probes.

    @abstractmethod
    def command(self, address: str) -> list[str]:
        """Returns the command line. `address` is the socket's path, or the port."""

    @property
    @abstractmethod
    def probes(self) -> Sequence[Request]:
        """The requests that test a new worker. It is ready once any of them gets a result."""

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return dict(inherited)

    def as_installed(self, env: Mapping[str, str]) -> tuple[Self, str | None]:
        """Returns the adapter fitted to the installed version, and a notice of what that costs. It may block."""
        return self, None
