"""Reads the bodies of Ollama's routes, and translates them to OpenAI's terms.

As in Ollama, a request without any input only loads its model, or unloads it if `keep_alive` is 0.
"""

import math
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hostler_backends.protocol.fields import OLLAMA_OPTIONS
from hostler_backends.protocol.request import Json, Request

from ...durations import parse_duration
from ...errors import bad_request
from ...relay import Load
from ..body import read_as
from ..conversation import Conversation, Image, Part, function_tool, schema_format, without_unset
from ..dialect import Parsed
from ..openai.requests import read_completion, read_embeddings
from ..writers import writer_for
from .replies import EmbedWriter, GenerationTranslation, LoadWriter

_IMAGE_TYPES = {"/9j/": "jpeg", "R0lG": "gif", "UklG": "webp"}  # By the first four characters of an image's base64.
_MAX_DURATION_LENGTH = 50
_FOREVER_SECONDS = 1e9  # A `keep_alive` of this or more, which is over 30 years, counts as forever.


class _Function(Struct):
    """A function as a tool defines it, with `parameters`, or as a call names it, with `arguments`."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: Json | str | None = None


class _Tool(Struct):
    """An entry of `tools`, or of a message's `tool_calls`."""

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


class _Body(Struct):
    """The body of any of the routes. Each reads only its own fields."""

    model: str
    stream: bool = True
    options: Json = {}
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    truncate: bool = True
    logprobs: bool | None = None
    top_logprobs: int | None = None
    # For /api/chat.
    messages: tuple[_Message, ...] = ()
    tools: tuple[_Tool, ...] = ()
    # For /api/generate. The older /api/embeddings also reads `prompt`.
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    images: tuple[str, ...] = ()
    raw: bool = False
    template: str = ""
    context: tuple[int, ...] = ()
    # For /api/embed.
    input: str | list[str] = ""
    dimensions: int | None = None


def read_chat(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    if not body.messages:
        return _load(body, empty_output={"message": {"role": "assistant", "content": ""}})
    conversation = Conversation()
    for tool in body.tools:
        function = tool.function
        conversation.tools.append(function_tool(function.name, function.description, function.parameters))
    _add_messages(conversation, body.messages)
    request = replace(conversation.as_request(_openai_fields(body)), truncates=body.truncate)
    return _generation(body, request, is_chat=True)


def read_generate(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    if body.template or body.context:
        raise bad_request("Hostler takes no `template` or `context`. Use `raw`, or /api/chat with the whole history.")
    if not (body.prompt or body.images or body.suffix):
        return _load(body, empty_output={"response": ""})
    if body.raw or body.suffix:
        return _generation(body, _text_completion(body), is_chat=False)
    conversation = Conversation()
    conversation.system(body.system)
    conversation.user(*map(_image, body.images), body.prompt)
    return _generation(body, conversation.as_request(_openai_fields(body)), is_chat=False)


def read_embed(data: bytes) -> Parsed:
    body = read_as(data, _Body)
    if not body.input:
        return _load(body, empty_output={"embeddings": []})
    return _embeddings(body, body.input, single=False)


def read_one_embedding(data: bytes) -> Parsed:
    """Reads the body of the older /api/embeddings, which some clients still use."""
    body = read_as(data, _Body)
    if not body.prompt:
        return _load(body, empty_output={"embedding": []})
    return _embeddings(body, body.prompt, single=True)


def _add_messages(conversation: Conversation, messages: tuple[_Message, ...]) -> None:
    """Adds a chat's messages. Ollama's tool calls and results need no ids, so this makes up the missing ones."""
    unanswered = _UnansweredCalls()
    for message_number, message in enumerate(messages):
        parts: list[Part] = [*map(_image, message.images or ()), message.content or ""]
        role = message.role.lower()
        if role == "assistant":
            conversation.assistant(message.content or "", reasoning=message.thinking or "")
            unanswered = _UnansweredCalls()
            for call_number, call in enumerate(message.tool_calls or ()):
                # Some chat templates require an id of exactly nine letters and digits.
                call_id = call.id or f"c{message_number:04}{call_number:04}"
                conversation.call(call_id, call.function.name, call.function.arguments or {})
                unanswered.add(call_id, call.function.name)
        elif role == "tool":
            conversation.result(unanswered.answer(message.tool_call_id, message.tool_name), *parts)
        elif role == "user":
            conversation.user(*parts)
        else:
            conversation.system(*parts)


class _UnansweredCalls:
    """The calls of the assistant's latest message that have had no result."""

    def __init__(self) -> None:
        self._names: OrderedDict[str, str] = OrderedDict()  # The tool's name, by the call's id.
        self._ids: defaultdict[str | None, OrderedDict[str, None]] = defaultdict(OrderedDict)  # By the tool's name.

    def add(self, call_id: str, name: str) -> None:
        self._names[call_id] = name
        self._ids[name][call_id] = None

    def answer(self, call_id: str | None, tool_name: str | None) -> str:
        """Returns a result's id. Without one of its own, it answers the first call of its tool, or else of any."""
        call_id = call_id or next(iter(self._ids[tool_name] or self._names), "")
        self._ids[self._names.pop(call_id, None)].pop(call_id, None)
        return call_id


def _text_completion(body: _Body) -> Request:
    """Translates a prompt that is to bypass the chat template."""
    if body.images:
        raise bad_request("Hostler takes no `images` beside `raw` or `suffix`. Use /api/chat.", "images")
    fields = {**_openai_fields(body), "prompt": body.prompt, "suffix": body.suffix or None}
    if body.logprobs:
        # In a text completion, `logprobs` is itself the number of alternatives.
        fields["logprobs"] = fields.pop("top_logprobs") or 0
    request, _ = read_completion(msgspec.json.encode(without_unset(fields)))
    return request


def _embeddings(body: _Body, texts: str | list[str], single: bool) -> Parsed:
    fields = {"model": body.model, "input": texts, "dimensions": body.dimensions}
    request, _ = read_embeddings(msgspec.json.encode(fields))
    request = replace(request, truncates=body.truncate, keep_alive=keep_alive_seconds(body.keep_alive))
    return request, partial(EmbedWriter, body.model, single)


def _load(body: _Body, empty_output: Json) -> Parsed:
    """Returns a call that only loads or unloads the model. Its reply has `empty_output` in the place of output."""
    keep_alive = keep_alive_seconds(body.keep_alive)
    done_reason = "unload" if keep_alive == 0 else "load"
    return Load(body.model, keep_alive), partial(LoadWriter, body.model, empty_output, done_reason)


def _generation(body: _Body, request: Request, is_chat: bool) -> Parsed:
    """Completes a translated request, and pairs it with the writer for /api/chat or /api/generate."""
    request = replace(request, stream=body.stream, keep_alive=keep_alive_seconds(body.keep_alive))
    return request, writer_for(partial(GenerationTranslation, body.model, is_chat), body.stream)


def _openai_fields(body: _Body) -> Json:
    """Returns the body's settings under OpenAI's names. None stands for one that is not set."""
    fields: Json = {"model": body.model}
    for name in OLLAMA_OPTIONS:
        fields[name] = _option(body, name)
    limit = _option(body, "num_predict")
    if not isinstance(limit, int | None):
        raise bad_request("`num_predict` must be a whole number, or -1 for no limit.", "options")
    if limit and limit > 0:
        fields["max_tokens"] = limit
    if body.format == "json":
        fields["response_format"] = {"type": "json_object"}
    elif body.format:
        fields["response_format"] = schema_format(body.format)
    if body.think is True:
        fields["chat_template_kwargs"] = {"enable_thinking": True}
    elif body.think is not None:
        # It is either the name of an effort, or false.
        fields["reasoning_effort"] = body.think or "none"
    if body.logprobs:
        fields["logprobs"] = True
        fields["top_logprobs"] = body.top_logprobs
    return fields


def _option(body: _Body, name: str) -> object:
    """Returns one of the `options`, or None. A number such as 40.0 becomes an integer, which some fields require."""
    value = body.options.get(name)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _image(encoded: str) -> Image:
    """Returns an image that was sent as bare base64, or as a `data:` URL."""
    if encoded.startswith("data:"):
        return Image(encoded)
    image_type = _IMAGE_TYPES.get(encoded[:4], "png")
    return Image(f"data:image/{image_type};base64,{encoded}")


def keep_alive_seconds(keep_alive: float | str | None) -> float | None:
    """Returns `keep_alive` in seconds. It is a number or a duration, and a negative one means forever."""
    if keep_alive is None:
        return None
    seconds = _signed_duration(keep_alive) if isinstance(keep_alive, str) else keep_alive
    return seconds if 0 <= seconds < _FOREVER_SECONDS else math.inf


def _signed_duration(keep_alive: str) -> float:
    text = keep_alive.removeprefix("-")
    unit = "" if text[-1:].isalpha() else "s"  # The last number may leave out its unit, as in `1m30`.
    seconds = parse_duration(text + unit) if len(text) <= _MAX_DURATION_LENGTH else None
    if seconds is None:
        raise bad_request("`keep_alive` must be a number of seconds, or a duration such as 10m.", "keep_alive")
    return -seconds if keep_alive.startswith("-") else seconds
