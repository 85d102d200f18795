"""Reads the bodies of OpenAI's routes as requests, and works out what each needs of a variant."""

from functools import partial

from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import Members
from hostler_backends.protocol.request import Json, Kind, Request, SentMessages

from ...errors import bad_request
from ..body import read_object
from ..dialect import NewWriter
from . import checks
from .extras import extra_needs, has_grammar
from .media import roles_with_images
from .replies import DocumentWriter, StreamWriter, WholeWriter

_MAX_CHOICES = 2048
_REQUEST_FIELDS = frozenset(Request.__struct_fields__)


def read_chat(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    values = checks.check_fields(members, checks.CHAT)
    if "messages" in values:
        values["messages"] = SentMessages(values["messages"], members["messages"])
    request = chat_request(members, values)
    return request, _generation_writer(request, values)


def read_completion(body: bytes) -> tuple[Request, NewWriter]:
    members = read_object(body)
    values = checks.check_fields(members, checks.COMPLETION)
    _require(values, "model", "prompt")
    needs = _needs_beside_chat(members, values)
    prompt = values["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        values["prompt"] = prompt[0]
    elif isinstance(prompt, list) and not isinstance(prompt[0], int):
        # A list of numbers is one prompt's tokens. Any other list holds several prompts.
        needs.add(Ability.CHOICES)
    if values.get("echo") or values.get("suffix"):
        needs.add(Ability.ECHO)
    request = _generation(Kind.COMPLETION, members, values, needs)
    if request.choice_count > _MAX_CHOICES:
        raise bad_request(f"A request may ask for {_MAX_CHOICES:,} completions at most. Send fewer prompts.", "prompt")
    return request, _generation_writer(request, values)


def read_embeddings(body: bytes) -> tuple[Request, NewWriter]:
    return _read_document(body, Kind.EMBEDDINGS, Ability.EMBED, checks.EMBEDDINGS, "input")


def read_rerank(body: bytes) -> tuple[Request, NewWriter]:
    return _read_document(body, Kind.RERANK, Ability.RERANK, checks.RERANK, "query", "documents")


def chat_request(members: Members, values: Json) -> Request:
    """Builds a chat from a body's members and the checked values of its known fields. It uses both up."""
    _require(values, "model", "messages")
    needs = extra_needs(members) | _tool_needs(values)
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


def _read_document(
    body: bytes, kind: Kind, ability: Ability, fields: checks.Checks, *required: str
) -> tuple[Request, NewWriter]:
    """Reads a request whose reply is one JSON document and no stream. Hostler reads none of its fields."""
    members = read_object(body)
    values = checks.check_fields(members, fields)
    _require(values, "model", *required)
    needs = {ability} | _needs_beside_chat(members, values)
    request = Request(kind=kind, model=values["model"], needs=frozenset(needs), other=members)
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
    return Request(kind=kind, needs=frozenset(needs), constrained=constrained, other=other, **own)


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


def _needs_beside_chat(members: Members, values: Json) -> set[Ability]:
    """Returns the needs of a request that is not a chat. Any `messages` in it only ride along."""
    needs = extra_needs(members)
    if roles_with_images(values.pop("messages", ())):
        needs.add(Ability.IMAGES)
    return needs


def _reply_format(values: Json) -> str:
    return str(values["response_format"]["type"]) if "response_format" in values else "text"


def _require(values: Json, *names: str) -> None:
    for name in names:
        if name not in values:
            raise bad_request(f"`{name}` is required.", name)


def _drop(members: Members, values: Json, *names: str) -> None:
    for name in names:
        members.pop(name, None)
        values.pop(name, None)
