"""Reads the bodies of OpenAI's routes as requests, and works out what each needs of a variant."""

from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from hostler_backends.protocol import fields
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import Members
from hostler_backends.protocol.request import Json, Kind, Request, SentMessages

from ...errors import bad_request
from ...relay import Count
from ..body import read_object
from ..dialect import NewWriter
from .checks import check_fields
from .extras import extra_needs, has_grammar
from .media import check_inputs, roles_with_images
from .replies import CountWriter, DocumentWriter, ScoreListWriter, StreamWriter, WholeWriter

_MAX_CHOICES = 2048
_TRUE = Raw(b"true")
_REQUEST_FIELDS = frozenset(Request.__struct_fields__)


def read_chat(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    values = check_fields(members, fields.CHAT)
    if "messages" in values:
        values["messages"] = SentMessages(values["messages"], members["messages"])
    request = chat_request(members, values)
    return request, _generation_writer(request, values)


def read_chat_count(body: bytes) -> tuple[Count, NewWriter]:
    request, _ = read_chat(body)
    return Count(request), CountWriter


def read_completion(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    values = check_fields(members, fields.COMPLETION)
    request = completion_request(members, values)
    return request, _generation_writer(request, values)


def completion_request(members: Members, values: Json) -> Request:
    """Builds a text completion from a body's members and the checked values of its known fields."""
    require(values, "model", "prompt")
    needs = _needs_beside_chat(values)
    prompt = values["prompt"]
    check_inputs(prompt, "prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        values["prompt"] = prompt[0]
    elif isinstance(prompt, list) and not isinstance(prompt[0], int):
        # A list of numbers is one prompt's tokens. Any other list holds several prompts.
        needs.add(Ability.CHOICES)
    if values.get("echo"):
        needs.add(Ability.ECHO)
    # At the end of a file the suffix is empty, and it is `input_extra` that shows an editor.
    if values.get("suffix") or ("suffix" in values and "input_extra" in values):
        needs.add(Ability.INFILL if isinstance(values["prompt"], str) else Ability.ECHO)
    request = _generation(Kind.COMPLETION, members, values, needs)
    if request.choice_count > _MAX_CHOICES:
        raise bad_request(f"A request may ask for {_MAX_CHOICES:,} completions at most. Send fewer prompts.", "prompt")
    return request


def read_embeddings(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    truncates = _wants_truncation(members, default=False)
    request, new_writer = read_document(members, Kind.EMBEDDINGS, Ability.EMBED, fields.EMBEDDINGS, "input")
    return replace(request, truncates=truncates), new_writer


def read_rerank(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    truncates = _wants_truncation(members, default=True)
    # This is how Text Embeddings Inference names the documents, and its clients expect its kind of reply.
    has_texts = "texts" in members and "documents" not in members
    if has_texts:
        members["documents"] = members.pop("texts")
    request, new_writer = read_document(members, Kind.RERANK, Ability.RERANK, fields.RERANK, "query", "documents")
    if has_texts:
        returns_text = members.get("return_text") == _TRUE
        new_writer = partial(ScoreListWriter, members["documents"] if returns_text else None)
    return replace(request, truncates=truncates), new_writer


def _wants_truncation(members: Members, default: bool) -> bool:
    """Reads `truncate`, which is a flag to most clients, and to some the side to cut, or NONE."""
    value = check_fields(members, fields.TRUNCATION).get("truncate", default)
    return value.upper() != "NONE" if isinstance(value, str) else bool(value)


def chat_request(members: Members, values: Json) -> Request:
    """Builds a chat from a body's members and the checked values of its known fields. It uses both up."""
    require(values, "model", "messages")
    needs = _tool_needs(values)
    image_roles = roles_with_images(values["messages"])
    if image_roles:
        needs.add(Ability.IMAGES)
    if not values.get("tools"):
        # Servers refuse the settings for tools where there are none.
        _drop(members, values, "tools", "tool_choice", "parallel_tool_calls")
    if not values.get("logprobs"):
        _drop(members, values, "top_logprobs")
    request = _generation(Kind.CHAT, members, values, needs)
    if image_roles == {"tool"}:
        return replace(request, images_optional=True)
    return request


def read_document(
    members: Members, kind: Kind, ability: Ability, checks: fields.Checks, *required: str
) -> tuple[Request, NewWriter]:
    """Reads a request whose reply is one JSON document and no stream. Its fields stay undecoded."""
    values = check_fields(members, checks)
    require(values, "model", *required)
    for field in required:
        check_inputs(values[field], field)
    extras = extra_needs(members)
    needs = frozenset({ability, *extras, *_needs_beside_chat(values)})
    request = Request(kind=kind, model=values["model"], needs=needs, needed_for=extras, other=members)
    return request, partial(DocumentWriter, request.model)


def _generation(kind: Kind, members: Members, values: Json, needs: set[Ability]) -> Request:
    _read_limits(members, values)
    needs.add(Ability.GENERATE)
    if values.get("n", 1) > 1:
        needs.add(Ability.CHOICES)
    if values.get("logprobs", False) is not False:
        needs.add(Ability.LOGPROBS)
    reply_format = _reply_format(values)
    if reply_format != "text":
        needs.add(Ability.JSON)
    if reply_format == "structural_tag":
        needs.add(Ability.SERVICES)
    constrained = reply_format != "text" or has_grammar(members)

    own = {name: value for name, value in values.items() if name in _REQUEST_FIELDS}
    other = {name: raw for name, raw in members.items() if name not in own}
    extras = extra_needs(members)
    return Request(
        kind=kind, needs=frozenset({*needs, *extras}), needed_for=extras, constrained=constrained, other=other, **own
    )


def _generation_writer(request: Request, values: Json) -> NewWriter:
    if not request.stream:
        return partial(WholeWriter, request.model, request.kind is Kind.CHAT)
    with_usage = "stream_options" in values and bool(values["stream_options"].include_usage)
    return partial(StreamWriter, request.model, with_usage)


def _read_limits(members: Members, values: Json) -> None:
    """Leaves the token limits under OpenAI's names, and only where there is a limit."""
    if "n_predict" in values:
        # This is llama.cpp's name for it.
        values.setdefault("max_tokens", values["n_predict"])
        _drop(members, values, "n_predict")
    for name in ("max_tokens", "max_completion_tokens"):
        if values.get(name) == 0:
            raise bad_request(f"`{name}` must be at least 1. Leave it out for no limit.", name)
        if values.get(name) == -1:
            # This is how llama.cpp and LM Studio write "no limit".
            _drop(members, values, name)


def _tool_needs(values: Json) -> set[Ability]:
    """Checks that `tool_choice` and `tools` agree, and returns what they need."""
    tools = [*values.get("tools", ()), *values.get("loaded_tools", ())]
    choice = values.get("tool_choice", "auto")
    if isinstance(choice, str):
        chosen = []
    elif choice.get("allowed_tools"):
        chosen = choice["allowed_tools"]["tools"]
    else:
        chosen = [choice]
    offered_names = _tool_names(tools)
    if not _tool_names(chosen) <= offered_names or (choice == "required" and not tools):
        raise bad_request("`tool_choice` asks for a tool that is not in `tools`. Add it there.", "tool_choice")
    if not tools or choice == "none":
        return set()
    needs = {Ability.TOOLS}
    if _reply_format(values) != "text":
        needs.add(Ability.JSON_BESIDE_TOOLS)
    if values.get("logprobs"):
        needs.add(Ability.LOGPROBS_BESIDE_TOOLS)
    return needs


def _tool_names(tools: list[Json]) -> set[str]:
    names = set()
    for tool in tools:
        if not tool.get("function"):
            raise bad_request("A chat's tools must be of the type `function`, each with a `function.name`.", "tools")
        names.add(tool["function"]["name"])
    return names


def _needs_beside_chat(values: Json) -> set[Ability]:
    """Returns the needs of a request that is not a chat. Any `messages` in it only ride along."""
    return {Ability.IMAGES} if roles_with_images(values.pop("messages", ())) else set()


def _reply_format(values: Json) -> str:
    return str(values["response_format"]["type"]) if "response_format" in values else "text"


def require(values: Json, *names: str) -> None:
    for name in names:
        if name not in values:
            raise bad_request(f"`{name}` is required.", name)


def _drop(members: Members, values: Json, *names: str) -> None:
    for name in names:
        members.pop(name, None)
        values.pop(name, None)
