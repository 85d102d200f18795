"""Ollama's requests in OpenAI's terms."""

import math
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hostler_backends.protocol.request import Json, Request

from ...durations import parse_duration
from ...errors import bad_request
from ...relay import Load
from ..body import read_as
from ..conversation import Conversation, Image, Part, function_tool, schema_format
from ..dialect import Parsed
from ..openai.requests import read_completion, read_embeddings
from ..translation import writer_for
from .replies import EmbedWriter, Lines, LoadWriter

# The others are about loading, such as `num_ctx`. That is the config's business, and must never force a reload.
_OPTIONS = "temperature top_p top_k min_p typical_p seed stop repeat_penalty repeat_last_n presence_penalty"
_OPTIONS += " frequency_penalty mirostat mirostat_tau mirostat_eta"
_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # by how their base64 begins


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: Json | str | None = None


class _Tool(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Tool] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Request(Struct):
    model: str
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    messages: tuple[_Message, ...] = ()
    tools: tuple[_Tool, ...] = ()
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: tuple[str, ...] = ()
    raw: bool = False
    template: str = ""
    context: tuple[int, ...] = ()
    input: str | list[str] = ""
    dimensions: int | None = None


def read_chat(body: bytes) -> Parsed:
    request, conversation = read_as(body, _Request), Conversation()
    if not request.messages:
        return _load(request, {"message": {"role": "assistant", "content": ""}})
    conversation.tools = [
        function_tool(f.name, f.description, f.parameters) for f in (t.function for t in request.tools)
    ]
    unanswered: dict[str, str] = {}  # calls' ids, and their tools. Results name only the tool, if even that
    for place, message in enumerate(request.messages):
        parts: list[Part] = [*map(_image, message.images or ()), message.content or ""]
        role = message.role.lower()  # any but these three is taken for the system's
        if role == "assistant":
            conversation.assistant(message.content or "", reasoning=message.thinking or "")
            unanswered = {}
            for number, call in enumerate(message.tool_calls or ()):
                call_id = call.id or f"c{place:04}{number:04}"  # some templates want nine letters and digits
                conversation.call(call_id, call.function.name, call.function.arguments or {})
                unanswered[call_id] = call.function.name
        elif role == "tool":
            call_id = message.tool_call_id or min(
                unanswered, key=lambda each: unanswered[each] != message.tool_name, default=""
            )
            unanswered.pop(call_id, None)
            conversation.result(call_id, *parts)
        else:
            (conversation.user if role == "user" else conversation.system)(*parts)
    return _generation(request, conversation.as_request(_fields(request)), chat=True)


def read_generate(body: bytes) -> Parsed:
    request, conversation = read_as(body, _Request), Conversation()
    if request.template or request.context:
        raise bad_request("Hostler takes no `template` or `context`. Use `raw`, or /api/chat with the whole history.")
    if not (request.prompt or request.images or request.suffix):
        return _load(request, {"response": ""})
    if request.raw or request.suffix:
        if request.images:
            raise bad_request("Hostler takes no `images` beside `raw` or `suffix`. Use /api/chat.", "images")
        fields = {**_fields(request), "prompt": request.prompt, "suffix": request.suffix or None}
        if request.logprobs:
            fields["logprobs"] = fields.pop("top_logprobs") or 0
        given = {name: value for name, value in fields.items() if value is not None}
        return _generation(request, read_completion(msgspec.json.encode(given))[0], chat=False)
    conversation.system(request.system)
    conversation.user(*map(_image, request.images), request.prompt)
    return _generation(request, conversation.as_request(_fields(request)), chat=False)


def read_embed(body: bytes) -> Parsed:
    request = read_as(body, _Request)
    return _embedding(request, request.input, single=False) if request.input else _load(request, {"embeddings": []})


def read_one_embedding(body: bytes) -> Parsed:
    """The older route, which some clients still use."""
    request = read_as(body, _Request)
    return _embedding(request, request.prompt, single=True) if request.prompt else _load(request, {"embedding": []})


def _embedding(request: _Request, texts: str | list[str], single: bool) -> Parsed:
    fields = {"model": request.model, "input": texts, "dimensions": request.dimensions}
    embedding, _ = read_embeddings(msgspec.json.encode(fields))
    return replace(embedding, keep_alive=_seconds(request.keep_alive)), partial(EmbedWriter, request.model, single)


def _load(request: _Request, nothing: Json) -> Parsed:
    call = Load(request.model, _seconds(request.keep_alive))
    return call, partial(LoadWriter, request.model, nothing, "unload" if call.keep_alive == 0 else "load")


def _generation(request: _Request, translated: Request, chat: bool) -> Parsed:
    translated = replace(translated, stream=request.stream, keep_alive=_seconds(request.keep_alive))
    return translated, writer_for(partial(Lines, request.model, chat), request.stream)


def _fields(request: _Request) -> Json:
    whole = {
        name: int(value) for name, value in request.options.items() if isinstance(value, float) and value.is_integer()
    }
    options = request.options | whole
    fields = {"model": request.model, **{name: options.get(name) for name in _OPTIONS.split()}}
    limit = options.get("num_predict")
    if not isinstance(limit, int | None):
        raise bad_request("`num_predict` must be a whole number, or -1 for no limit.", "options")
    fields["max_tokens"] = limit if limit and limit > 0 else None
    if request.format:
        fields["response_format"] = (
            schema_format(request.format) if request.format != "json" else {"type": "json_object"}
        )
    if request.think is True:
        fields["chat_template_kwargs"] = {"enable_thinking": True}
    elif request.think is not None:
        fields["reasoning_effort"] = request.think or "none"
    return fields | ({"logprobs": True, "top_logprobs": request.top_logprobs} if request.logprobs else {})


def _image(data: str) -> Image:
    return Image(data if data.startswith("data:") else f"data:image/{_IMAGE_TYPES.get(data[:4], 'png')};base64,{data}")


def _seconds(keep_alive: float | str | None) -> float | None:
    """Returns `keep_alive` in seconds. It is a number or a duration, and a negative one means forever."""
    if isinstance(keep_alive, str):
        text = keep_alive.removeprefix("-")
        unit = "" if text[-1:].isalpha() else "s"  # The last number may leave out its unit, as in `1m30`.
        seconds = parse_duration(text + unit) if len(text) <= 50 else None
        if seconds is None:
            raise bad_request("`keep_alive` must be a number of seconds, or a duration such as 10m.", "keep_alive")
        keep_alive = -seconds if keep_alive.startswith("-") else seconds
    if keep_alive is None or 0 <= keep_alive < 1e9:
        return keep_alive
    return math.inf
