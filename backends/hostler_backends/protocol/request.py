"""A request for a worker, in OpenAI's terms, whichever API the client used."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Raw, Struct

from .abilities import Ability
from .attachments import Attachment
from .form import Form

Json = dict[str, Any]


class Kind(StrEnum):
    """What a request asks for. Each value is the worker's route for it."""

    CHAT = "/chat/completions"
    COMPLETION = "/completions"
    EMBEDDINGS = "/embeddings"
    RERANK = "/rerank"
    TRANSCRIPTION = "/audio/transcriptions"
    SPEECH = "/audio/speech"
    TOKENIZE = "/tokenize"
    DETOKENIZE = "/detokenize"
    TEMPLATE = "/apply-template"


GENERATING = frozenset({Kind.CHAT, Kind.COMPLETION})
AUDIO = frozenset({Kind.TRANSCRIPTION, Kind.SPEECH})
OUTSIDE_V1 = frozenset({Kind.TOKENIZE, Kind.DETOKENIZE, Kind.TEMPLATE})  # The others' routes are under /v1.


class SentMessages(list[Json]):
    """A chat's messages as the client sent them. They keep their JSON, so that passing them on needs no encoding."""

    def __init__(self, messages: list[Json], json: Raw) -> None:
        super().__init__(messages)
        self.json = json


class Resumed(Struct, frozen=True):
    """The start of a broken reply, which a request asks the worker to go on from."""

    texts: Mapping[str, str]  # By the delta's field: `content` and `reasoning_content`.
    tokens: int


class Request(Struct, frozen=True, kw_only=True):
    """One request, checked and decoded. A changed one is made with `msgspec.structs.replace`."""

    kind: Kind
    model: str = ""  # The name as the client wrote it.
    needs: frozenset[Ability] = frozenset()
    needed_for: Mapping[Ability, str] = {}  # The field that asks for an ability, where several could have.

    # The fields of the body that Hostler reads. None means that the client left a field out.
    messages: Sequence[Json] = ()
    prompt: str | list[Any] | Json | None = None
    tools: Sequence[Json] = ()
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    seed: int | None = None
    top_k: int | None = None
    repeat_penalty: float | None = None
    repetition_penalty: Any = None  # This is mlx-lm's and vLLM's name for `repeat_penalty`.
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    reasoning: Any = None  # OpenRouter puts the effort in here.
    chat_template_kwargs: Json | None = None

    # Every other field of the body. These stay undecoded, and go to the worker as they came.
    other: Mapping[str, Raw] = {}
    form: Form | None = None  # A transcription has this in the place of all those fields.

    # The rest is for Hostler alone.
    size: int = 0  # The bytes of the client's body, without its attachments.
    attachments: Sequence[Attachment] = ()  # The long media, which are only markers in the fields above.
    loaded_tools: Sequence[Json] = ()  # Further callable tools, which the messages describe in place.
    stream: bool = False  # Whether the client wants a stream. The worker is always asked for one.
    translated: bool = False  # Hostler wrote the messages, from another API's history.
    constrained: bool = False  # A schema or a grammar shapes the output.
    images_optional: bool = False  # Only tools' results hold images, so a model that can't see may answer.
    truncates: bool = False  # An input that is too long is cut to fit, and not refused.
    names_stop: bool = False  # The client must be told which stop string was met.
    keep_alive: float | None = None  # The seconds that the worker stays afterwards, in place of `idle_unload`.
    resumed: Resumed | None = None

    @property
    def token_limit(self) -> int | None:
        """The most tokens that the reply may have. OpenAI's newer name for the limit wins."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def choice_count(self) -> int:
        """How many choices a whole reply has: `n` for each prompt."""
        prompts = 1
        if isinstance(self.prompt, list) and not isinstance(self.prompt[0], int):
            prompts = len(self.prompt)
        return prompts * (self.n or 1)

    def as_json(self) -> Json:
        """The body in OpenAI's terms, without `model`. It is a new object, which the caller may change."""
        body: Json = self.form.as_json() if self.form else dict(self.other)
        if isinstance(self.messages, SentMessages):
            body["messages"] = self.messages.json
        elif self.messages:
            body["messages"] = self.messages
        if self.tools:
            body["tools"] = self.tools
        for name in _OPTIONAL_FIELDS:
            value = getattr(self, name)
            if value is not None:
                body[name] = value
        return body


_OPTIONAL_FIELDS = (
    "prompt",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "n",
    "seed",
    "top_k",
    "repeat_penalty",
    "repetition_penalty",
    "logprobs",
    "top_logprobs",
    "reasoning_effort",
    "reasoning",
    "chat_template_kwargs",
)
