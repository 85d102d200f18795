"""How each format writes a tool call: its markers, its parser, and the grammar that holds a model to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..call_formats import CallFormat
from . import call_parsers


class Tags(NamedTuple):
    """The grammar of one argument, in a format that puts each in tags."""

    opening: str  # a rule, in which `$key` is the argument's name
    closing: str  # plain text
    padding: str = ""  # what stands between the value and the closing tag


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The syntax of one format's calls.

    The grammar's rules are in llguidance's Lark syntax, but with literal text between backticks. `SPACE` is a little
    white space, and `TEXT` is anything. grammars.py fills in the words that begin with a dollar sign.
    """

    start: str
    end: str = ""
    last_bracket: str = ""  # where there is no end marker, the call ends with the bracket that closes its JSON
    parse: Callable[[str, Any], Any]  # takes the text after `start` and before `end`, and the request's tools

    inner_markers: tuple[str, ...] = ()  # the other special tokens that a call may hold
    dropped: tuple[str, ...] = ()  # markers that mean nothing to a client
    stops: tuple[str, ...] = ()  # markers after which the model would make up the tool's result
    is_on_new_line: bool = False  # the line breaks before `start` are padding
    separator: str = ""  # what may stand between two calls, beside white space

    # If `start` is ordinary text, it begins a call only as part of one of these, which are without white space.
    openings: tuple[str, ...] = ()

    rule: str = "TEXT"  # what follows `start`; in it, `call` is a call to any one of the tools
    call_rule: str = ""  # a call to the tool `$name`, whose arguments are `$json` or `$tags`
    tags: Tags | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.end, *self.inner_markers, *self.dropped, *self.stops)


_JSON_CALL = '`{"name": "` $name `", "arguments": ` $json `}`'
_JSON_LIST = "SPACE? `[` call (`, ` call)* `]`"

CALL_SYNTAX = {
    # <tool_call>{"name": "weather", "arguments": {"city": "Paris"}}</tool_call>
    CallFormat.JSON: CallSyntax(
        start="<tool_call>",
        end="</tool_call>",
        parse=call_parsers.parse_json,
        is_on_new_line=True,
        rule="SPACE? call SPACE? `</tool_call>`",
        call_rule=_JSON_CALL,
    ),
    # <tool_call><function=weather><parameter=city>Paris</parameter></function></tool_call>, each part on its own line
    CallFormat.QWEN: CallSyntax(
        start="<tool_call>",
        end="</tool_call>",
        parse=call_parsers.parse_qwen,
        inner_markers=("<function=", "</function>", "<parameter=", "</parameter>"),
        is_on_new_line=True,
        rule="SPACE? call SPACE? `</tool_call>`",
        call_rule="`<function=` $name `>` SPACE? $tags `</function>`",
        tags=Tags("`<parameter=` $key `>\n`", "</parameter>", padding="\n"),
    ),
    # <tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>
    CallFormat.GLM: CallSyntax(
        start="<tool_call>",
        end="</tool_call>",
        parse=call_parsers.parse_glm,
        inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        is_on_new_line=True,
        rule="call `</tool_call>`",
        call_rule="$name SPACE? $tags",
        tags=Tags("`<arg_key>` $key `</arg_key>` SPACE? `<arg_value>`", "</arg_value>"),
    ),
    # <|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>
    CallFormat.GEMMA: CallSyntax(
        start="<|tool_call>",
        end="<tool_call|>",
        parse=call_parsers.parse_gemma,
        inner_markers=('<|"|>',),
        dropped=("<channel|>",),  # it sometimes closes its reasoning a second time
        stops=("<|tool_response>",),
        rule="`call:` call",
        call_rule="$name `{` TEXT?",
    ),
    # <|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Paris"}<|call|>
    # The recipient may also come before the channel.
    CallFormat.HARMONY: CallSyntax(
        start="to=functions.",
        last_bracket="}",
        parse=call_parsers.parse_harmony,
        inner_markers=("<|channel|>", "<|constrain|>", "<|message|>"),
        stops=("<|call|>",),
        rule="call",
        call_rule="$name `<|channel|>commentary`? (` `? `<|constrain|>`? `json`)? `<|message|>` $json",
    ),
    # [TOOL_CALLS]weather[ARGS]{"city": "Paris"}
    CallFormat.MISTRAL: CallSyntax(
        start="[TOOL_CALLS]",
        last_bracket="}",
        parse=call_parsers.parse_mistral,
        inner_markers=("[CALL_ID]", "[ARGS]"),
        rule="call",
        call_rule="$name (`[CALL_ID]` /[a-zA-Z0-9]{9}/)? `[ARGS]` $json",
    ),
    # [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Paris"}}]
    CallFormat.MISTRAL_LIST: CallSyntax(
        start="[TOOL_CALLS]",
        last_bracket="]",
        parse=call_parsers.parse_json,
        rule=_JSON_LIST,
        call_rule='`{"name": "` $name `", "arguments": ` $json (`, "id": "` /[a-zA-Z0-9]{9}/ `"`)? `}`',
    ),
    # <TOOLCALL>[{"name": "weather", "arguments": {"city": "Paris"}}]</TOOLCALL>
    CallFormat.NEMOTRON: CallSyntax(
        start="<TOOLCALL>",
        end="</TOOLCALL>",
        parse=call_parsers.parse_json,
        is_on_new_line=True,
        rule=f"{_JSON_LIST} `</TOOLCALL>`",
        call_rule=_JSON_CALL,
    ),
    # <|tool_call_start|>[weather(city="Paris")]<|tool_call_end|>
    CallFormat.PYTHONIC: CallSyntax(
        start="<|tool_call_start|>",
        end="<|tool_call_end|>",
        parse=call_parsers.parse_pythonic,
        rule="`[` call",
        call_rule="$name `(` TEXT?",
    ),
    # {"name": "weather", "parameters": {"city": "Paris"}}
    CallFormat.LLAMA: CallSyntax(
        start="{",
        last_bracket="}",
        parse=call_parsers.parse_llama,
        dropped=("<|python_tag|>",),
        stops=("<|eom_id|>",),
        separator=";",
        openings=('{"name":"$name"', '{"type":"function","name":"$name"'),
        rule='`"type": "function", `? call',
        call_rule='`"name": "` $name `", "parameters": ` $json `}`',
    ),
}
