"""Parsers for the text between a tool call's markers. Each raises if the text is not a whole call, or several.

They have the signature of mlx-lm's parsers, which read the formats that are not here. mlx-lm 0.32 has parsers for five
of these too, but each misreads some ordinary calls:

    Qwen        leaves an optional integer a string
    GLM         strips the indentation from a string
    Gemma 4     refuses a key with a hyphen
    Mistral     takes a call's id for the tool's name
    pythonic    refuses a tool's name with a hyphen
"""

import json
import re
from typing import Any

from .arguments import parameters_of, properties_of, typed_value, types_of

Call = dict[str, Any]
"""A `name`, its `arguments`, and an `id` if the model wrote one."""

Tools = list[dict[str, Any]]

_NAME = r"[^\s<>\[\]{}(),=\"']+"  # of a tool

_MISTRAL_CALL = re.compile(rf"\s*(?P<name>{_NAME})\s*(?:\[CALL_ID\](?P<id>\w+))?\[ARGS\](?P<json>.*)", re.DOTALL)
_HARMONY_CALL = re.compile(rf"(?P<name>{_NAME})[^{{]*?<\|message\|>(?P<json>.*)", re.DOTALL)

# A value ends only at a closing tag that the next argument or the call's end follows, so it may mention that tag.
_QWEN_CALL = re.compile(rf"\s*<function=(?P<name>{_NAME})>(?P<tags>.*)</function>\s*", re.DOTALL)
_QWEN_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_GLM_CALL = re.compile(rf"\s*(?P<name>{_NAME})(?P<tags>.*)", re.DOTALL)
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)

_GEMMA_CALL = re.compile(rf"\s*call:(?P<name>{_NAME})\s*(?P<object>{{.*)", re.DOTALL)
_QUOTED = r"""(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_CONSTANT = r"(?P<constant>\b(?:True|False|None)\b)"
_GEMMA_PIECE = re.compile(
    rf"""<\|"\|>(?P<raw>.*?)<\|"\|>|{_QUOTED}|(?<=[{{,])\s*(?P<key>[^\s{{}}\[\],:<"'][^{{}}\[\],:<]*):|{_CONSTANT}""",
    re.DOTALL,
)
_PYTHON_PIECE = re.compile(rf"{_QUOTED}|(?P<name>{_NAME})\(|(?P<key>{_NAME})\s*=|(?P<close>\))|{_CONSTANT}", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r'\\u[0-9a-fA-F]{4}|\\.|"', re.DOTALL)
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def parse_json(text: str, tools: Tools) -> Any:
    """Reads an object with `name` and `arguments`, or a list of them."""
    return _load(text)


def parse_llama(text: str, tools: Tools) -> Call:
    """Reads an object with `name` and `parameters`, whose opening brace was taken for the marker."""
    call = _load("{" + text)
    return {"name": call["name"], "arguments": call.get("parameters", call.get("arguments"))}


def parse_mistral(text: str, tools: Tools) -> Call:
    call = _match(_MISTRAL_CALL, text)
    return {"name": call["name"], "id": call["id"], "arguments": _load(call["json"])}


def parse_harmony(text: str, tools: Tools) -> Call:
    """Reads what follows `to=functions.`. The rest of the header may give the channel and the content's type."""
    call = _match(_HARMONY_CALL, text)
    return {"name": call["name"], "arguments": _load(call["json"])}


def parse_qwen(text: str, tools: Tools) -> Call:
    return _tagged_call(_match(_QWEN_CALL, text), _QWEN_ARGUMENT, tools)


def parse_glm(text: str, tools: Tools) -> Call:
    return _tagged_call(_match(_GLM_CALL, text), _GLM_ARGUMENT, tools)


def parse_gemma(text: str, tools: Tools) -> Call:
    """Reads an object that is JSON but for its bare keys, and its strings, which stand unescaped between `<|"|>`."""
    call = _match(_GEMMA_CALL, text)
    return {"name": call["name"], "arguments": _load(_GEMMA_PIECE.sub(_as_json, call["object"]))}


def parse_pythonic(text: str, tools: Tools) -> Any:
    """Reads a list of calls with keyword arguments. Python's own parser would refuse names such as `from` or `a-b`."""
    return _load(_PYTHON_PIECE.sub(_as_json, text))


def _load(text: str) -> Any:
    """Reads JSON. Its strings may hold real line breaks, which models often write."""
    return json.loads(text, strict=False)


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    match = pattern.fullmatch(text)
    if not match:
        raise ValueError("The text is not a tool call.")
    return match


def _tagged_call(call: re.Match[str], argument_pattern: re.Pattern[str], tools: Tools) -> Call:
    """Reads a call whose arguments are each in tags. Nothing else may stand between them."""
    parameters = parameters_of(tools, call["name"])
    properties = properties_of(parameters)
    tags = call["tags"].lstrip()
    arguments = {}
    position = 0
    while position < len(tags):
        argument = argument_pattern.match(tags, position)
        if not argument:
            raise ValueError("The text is not an argument.")
        key, text = argument.groups()
        arguments[key] = typed_value(text, types_of(properties.get(key), parameters))
        position = argument.end()
    return {"name": call["name"], "arguments": arguments}


def _as_json(piece: re.Match[str]) -> str:
    """The JSON for a piece of a call in Gemma's or in Python's syntax."""
    text = piece[piece.lastgroup or 0]
    match piece.lastgroup:
        case "raw":
            return json.dumps(text)
        case "quoted":
            return '"' + _ESCAPE_OR_QUOTE.sub(_as_json_escape, text[1:-1]) + '"'
        case "key":
            return json.dumps(text.rstrip()) + ":"
        case "name":
            return '{"name": ' + json.dumps(text) + ', "arguments": {'
        case "close":
            return "}}"
        case _:
            return _JSON_CONSTANTS[text]


def _as_json_escape(escape: re.Match[str]) -> str:
    """Keeps JSON's own escapes. Any other backslash is an ordinary character, as it is in Python."""
    text = escape[0]
    if text == "\\'":
        return "'"
    if text == '"':
        return '\\"'
    is_json = len(text) > 2 or text[1] in '"\\/bfnrt'
    return text if is_json else "\\" + text
