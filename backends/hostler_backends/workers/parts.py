"""Sorts a reply's text into reasoning, answer and tool calls, in the same way however it is cut into pieces.

Outside a call, the markup's state machine does it. A call ends at the first end marker before which its text parses,
so an argument may mention that marker. What never parses was no call: its start marker is then passed on as ordinary
text, and what followed is read again.
"""

import json
import string
from typing import Any, NamedTuple

from ..splitter import Splitter
from .call_syntax import CallSyntax
from .markup import NORMAL, REASONING, TOOL, Markup, ReplyStart
from .model import Body

_SPACE = string.whitespace


class Text(NamedTuple):
    """A piece of the reasoning or of the answer."""

    state: str
    text: str


class ToolCall(NamedTuple):
    """A whole call."""

    name: str
    arguments: str  # a JSON object
    id: str | None  # if the model wrote one


Part = Text | ToolCall


class OpenCall:
    """What the model has written since a marker that starts a call."""

    def __init__(self, syntax: CallSyntax, tools: list[Body], marker: str, began_in: str) -> None:
        self.syntax = syntax
        self.marker = marker
        self.began_in = began_in  # the state
        self.text = ""
        self.is_certain = not syntax.openings
        self.is_ruled_out = False
        self._tools = tools

    def feed(self, text: str) -> tuple[list[ToolCall], str]:
        """Takes more text. If that completes it, it returns the calls and the text after them."""
        ending = self.syntax.end or self.syntax.last_bracket
        search_from = max(len(self.text) - len(ending) + 1, 0)
        self.text += text
        if not self.is_certain:
            self._check_opening()
        if not (self.is_certain and ending):
            return [], ""

        while (position := self.text.find(ending, search_from)) >= 0:
            search_from = position + len(ending)
            if calls := self.parse(self.text[:search_from].removesuffix(self.syntax.end)):
                return calls, self.text[search_from:]
        return [], ""

    def parse(self, text: str) -> list[ToolCall]:
        """The calls in a text, of which some formats have several. There are none if any is faulty."""
        try:
            parsed = self.syntax.parse(text, self._tools)
            return [_tool_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # each parser raises errors of its own kinds
            return []

    def _check_opening(self) -> None:
        """Compares the text so far with the ways in which a call to one of the tools can begin."""
        written = "".join((self.marker + self.text).split())
        names = [tool["function"]["name"] for tool in self._tools]
        openings = [opening.replace("$name", name) for opening in self.syntax.openings for name in names]
        self.is_certain = written.startswith(tuple(openings))
        self.is_ruled_out = not (self.is_certain or any(opening.startswith(written) for opening in openings))


class PartReader:
    """Reads one reply. `tools` are those that the model may call."""

    def __init__(self, markup: Markup, tools: list[Body], start: ReplyStart) -> None:
        self._markup = markup
        self._tools = tools
        self._splitter = Splitter(markup.transitions(with_tools=bool(tools)), start.state)
        self._call: OpenCall | None = None
        self._padding = "" if start.keep_leading_space else _SPACE  # what is dropped until the next text
        self._has_answered = start.state == NORMAL and start.keep_leading_space  # an answer is being continued
        self._parts: list[Part] = []

    @property
    def state(self) -> str:
        return self._splitter.state

    @property
    def open_call(self) -> OpenCall | None:
        """The call that is being written, once it is sure to be one."""
        return self._call if self._call and self._call.is_certain else None

    @property
    def holds_text(self) -> bool:
        """Whether text is held back because it may be the start of a marker or of a call."""
        return bool(self._splitter.held or (self._call and not self._call.is_certain))

    def feed(self, text: str) -> list[Part]:
        """Takes more text, and returns the parts that can now be passed on."""
        self._read(text)
        return self._take_parts()

    def finish(self, is_cut_off: bool) -> list[Part]:
        """Ends the reply. A call that is still open counts if the model stopped, and is dropped if it was cut off."""
        while call := self._call:
            if is_cut_off and call.is_certain:
                self._call = None
            elif call.is_certain and (calls := call.parse(call.text)):
                self._end_call(call, calls)
            else:
                self._read(self._give_up(call))
        self._add_text(self.state, self._splitter.flush())
        return self._take_parts()

    def _read(self, text: str) -> None:
        while text:
            text = self._read_call(self._call, text) if self._call else self._read_text(text)

    def _read_text(self, text: str) -> str:
        """Reads up to the next marker, and returns the rest."""
        state = self.state
        before, marker, rest = self._splitter.partition(text)
        self._add_text(state, before)
        if marker and self.state == TOOL and self._markup.calls:
            self._call = OpenCall(self._markup.calls, self._tools, marker, state)
        elif self._is_late_reasoning(state, marker):
            self._splitter.state = NORMAL
            self._add_text(NORMAL, marker)
        elif marker:
            self._padding = _SPACE
        return rest

    def _is_late_reasoning(self, state: str, marker: str) -> bool:
        """Whether an answer only mentions the marker that starts reasoning."""
        reasoning = self._markup.reasoning
        if not reasoning or reasoning.may_recur:
            return False
        return self._has_answered and state == NORMAL and marker == reasoning.start

    def _read_call(self, call: OpenCall, text: str) -> str:
        """Reads up to the end of the call, and returns the rest."""
        calls, rest = call.feed(text)
        if call.is_ruled_out:
            return self._give_up(call)
        if calls:
            self._end_call(call, calls)
        return rest

    def _end_call(self, call: OpenCall, calls: list[ToolCall]) -> None:
        self._parts += calls
        self._call = None
        # A call ends the reasoning. One that began in a channel's header leads to the next header.
        self._splitter.state = NORMAL if call.began_in == REASONING else call.began_in
        self._padding = _SPACE + call.syntax.separator

    def _give_up(self, call: OpenCall) -> str:
        """Passes on the marker of what was no call, and returns the text that is to be read again."""
        self._call = None
        self._splitter.state = call.began_in
        self._add_text(call.began_in, call.marker)
        return call.text

    def _add_text(self, state: str, text: str) -> None:
        """Adds reasoning or answer. Text in any other state, such as a channel's header, is dropped."""
        text = text.lstrip(self._padding)
        if text and state in (NORMAL, REASONING):
            self._parts.append(Text(state, text))
            self._padding = ""
            self._has_answered |= state == NORMAL

    def _take_parts(self) -> list[Part]:
        parts = self._parts
        self._parts = []
        return parts


def _tool_call(parsed: Any) -> ToolCall:
    """A call from a parser's `name` and `arguments`. It raises if those are not what a client could use."""
    name = parsed["name"]
    arguments = parsed.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A tool call needs a name, and an object for its arguments.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # this raises for half of a surrogate pair
    call_id = parsed.get("id")
    return ToolCall(name, text, call_id if isinstance(call_id, str) else None)
