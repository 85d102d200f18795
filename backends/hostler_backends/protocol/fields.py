"""The types and ranges of the fields that Hostler knows, so that every engine refuses the same requests."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from .infill import Snippet

Checks = Mapping[str, Decoder[Any]]
"""A decoder for each known field of one route."""

_NotEmpty = Meta(min_length=1)
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Texts = Annotated[list[str | int | list[int] | dict[str, Any]], _NotEmpty]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Limit = Annotated[int, Meta(ge=-1)]
_Object = dict[str, Any]
_Stop = Annotated[str, Meta(max_length=1024)]  # Every token is compared with each stop string.


class InvalidField(ValueError):
    """A field has the wrong type or is out of range. The message names it."""


class _EarlierCall(Struct, gc=False):
    """A tool call in the history, which only has to be an object."""


class _Message(Struct, gc=False):
    role: Annotated[str, _NotEmpty]
    content: str | list[_Object] | None = None
    tool_calls: list[_EarlierCall] | None = None


class _Function(Struct):
    name: Annotated[str, _NotEmpty]


class _Tool(Struct):
    type: str
    function: _Function | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], _NotEmpty]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _Schema(Struct):
    schema: _Object | None = None


class _ResponseFormat(_Schema, kw_only=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Shapes(Struct):
    """The fields that keep members which Hostler doesn't know. They are decoded as plain objects, and then checked."""

    messages: Sequence[_Message] = ()
    tools: Sequence[_Tool] = ()
    loaded_tools: Sequence[_Tool] = ()
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    response_format: _ResponseFormat | None = None


def _decoders(**types: Any) -> dict[str, Decoder[Any]]:
    return {name: Decoder(kind) for name, kind in types.items()}


# Some servers take `messages` on other routes too, so they are checked for URLs on all.
_COMMON = _decoders(
    model=Annotated[str, Meta(min_length=1, max_length=1024)],
    messages=Annotated[list[_Object], _NotEmpty],
)
_GENERATION = _COMMON | _decoders(
    stream=bool,
    stream_options=_StreamOptions,
    max_tokens=_Limit,
    max_completion_tokens=_Limit,
    n_predict=_Limit,
    temperature=Annotated[float, Meta(ge=0, le=100)],
    top_p=_Share,
    min_p=_Share,
    top_k=Annotated[int, Meta(ge=-1, le=2**31 - 1)],
    presence_penalty=_Penalty,
    frequency_penalty=_Penalty,
    n=Annotated[int, Meta(ge=1, le=128)],
    repeat_penalty=Annotated[float, Meta(ge=0)],
    repetition_penalty=Any,
    seed=int,
    stop=_Stop | Annotated[list[_Stop], Meta(max_length=256)],
    logit_bias=dict[int, float],
    response_format=_Object,
)
CHAT = _GENERATION | _decoders(
    tools=list[_Object],
    loaded_tools=list[_Object],
    tool_choice=str | _Object,
    parallel_tool_calls=bool,
    logprobs=bool,
    top_logprobs=_Alternatives,
    reasoning_effort=str,
    reasoning=Any,
    chat_template_kwargs=_Object,
)
COMPLETION = _GENERATION | _decoders(
    prompt=str | _Texts | _Object,
    logprobs=_Alternatives | bool,
    top_logprobs=int | bool,
    echo=bool,
    suffix=str,
    input_extra=list[Snippet],
)
INFILL = _decoders(input_prefix=str, input_suffix=str, input_extra=list[Snippet], prompt=str, n_predict=_Limit)
TOKENIZE = _COMMON | _decoders(content=str, add_special=bool, parse_special=bool, with_pieces=bool)
DETOKENIZE = _COMMON | _decoders(tokens=list[Annotated[int, Meta(ge=0, lt=2**31)]])
EMBEDDINGS = _COMMON | _decoders(
    # llama-server also takes an object, and texts among a list's tokens.
    input=str | _Object | Annotated[list[str | int | list[int | str] | _Object], _NotEmpty],
    encoding_format=str,
    dimensions=Annotated[int, Meta(ge=0)],
)
TRUNCATION = _decoders(truncate=bool | str)
RERANK = _COMMON | _decoders(
    query=str,
    documents=Annotated[list[str | _Object], _NotEmpty],
    top_n=Annotated[int, Meta(ge=1)],
)
TRANSCRIPTION = {"model": _COMMON["model"]} | _decoders(
    language=Annotated[str, Meta(max_length=64)],
    prompt=Annotated[str, Meta(max_length=2**16)],
    response_format=Literal["json", "text", "srt", "verbose_json", "vtt", "diarized_json"],
    temperature=Annotated[float, Meta(ge=0, le=100)],
    stream=bool,
)
SPEECH = {"model": _COMMON["model"]} | _decoders(
    input=Annotated[str, Meta(max_length=100_000)],
    voice=Annotated[str, Meta(max_length=1024)] | _Object,
    instructions=str,
    response_format=str,
    speed=Annotated[float, Meta(ge=0.25, le=4)],
    stream_format=Literal["audio", "sse"],
)

# Ollama's options that are passed on under the same name. Most others, such as `num_ctx`, are about loading. They
# are ignored, because the config decides that, and a request must never force a reload.
OLLAMA_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "seed",
    "stop",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "mirostat",
    "mirostat_tau",
    "mirostat_eta",
)


def read_field(checks: Checks, name: str, encoded: Raw | bytes) -> Any:
    """Returns the value of one of these known fields, or raises InvalidField."""
    try:
        value = checks[name].decode(encoded)
        # The audio routes have another `response_format` than a chat's.
        if name in _Shapes.__struct_fields__ and checks[name] is CHAT[name]:
            msgspec.convert({name: value}, _Shapes)
    except (msgspec.DecodeError, RecursionError) as error:
        # msgspec's paths begin with $, which stands for this field or for the `_Shapes` around it.
        problem = str(error).replace(f" - at `$.{name}`", "").replace(f"`$.{name}", "`$").replace("`$", f"`{name}")
        raise InvalidField(f"`{name}` is not valid: {problem}.") from None
    return value
