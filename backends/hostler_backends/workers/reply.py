"""Turns generated tokens into OpenAI's deltas.

Each token's text goes through two splitters. The first cuts the reply off at a stop string. The second sorts what is
left into reasoning, answer and tool calls. The reasoning and the answer are sent as they come, and a tool call is
sent whole when it ends.
"""

import json
import uuid
from typing import Any

from ..splitter import Splitter, Stops
from .chat import callable_tools, may_call_tools
from .markup import NORMAL, REASONING, TOOL, ReplyStart
from .model import Body, ChoiceRequest, LoadedModel, Step

_DELTA_FIELDS = {NORMAL: "content", REASONING: "reasoning_content"}  # by state
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
_CALL_ID_LENGTH = 9  # Mistral's templates refuse an id of any other length


class Reply:
    """One choice's reply, while it is being generated."""

    def __init__(self, model: LoadedModel, request: ChoiceRequest, start: ReplyStart) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        self._model = model
        self._body = request.body
        self._is_chat = request.is_chat
        self._wants_logprobs = request.top_logprobs is not None

        self._stops = Stops(request.body.get("stop", ()))
        # A text completion is sent as the model wrote it, markers and all.
        transitions = model.markup.transitions(may_call_tools(request.body)) if self._is_chat else {}
        self._parts = Splitter(transitions, start.state)

        # White space after a marker is padding, and is dropped.
        self._drop_leading_space = self._is_chat and not start.keep_leading_space
        self._call_text = ""  # of the tool call that is being written
        self._call_count = 0

        # What is waiting to be sent.
        self._delta: Body = {}
        self._logprobs: list[Body] = []

    def feed(self, step: Step) -> Body | None:
        """Takes the next token, and returns the entry of `choices` to send now, if there is one.

        Nothing is sent while either splitter holds text back. So what has been sent always ends where a token does,
        and another worker can continue from there if this one fails.
        """
        self.tokens += 1
        if self._wants_logprobs and step.finish_reason != "stop":  # the end-of-text token is not part of the reply
            self._logprobs.append(self._logprobs_of(step))

        text = self._stops.before(step.text)
        if self._stops.met:
            self.finish_reason = "stop"
        elif step.finish_reason:
            self.finish_reason = step.finish_reason
            text += self._stops.flush()

        *ended_parts, (state, open_text) = self._parts.feed(text)
        for ended_state, ended_text in ended_parts:
            self._add_text(ended_state, ended_text)
            self._end_part()
        self._add_text(state, open_text)

        if self._stops.met and state == TOOL:
            self.finish_reason = "length"  # a stop string cuts a call off just as the token limit does
        if self.finish_reason:
            self._finish()
        elif self._stops.held or self._parts.held:
            return None
        return self._take_choice()

    def _add_text(self, state: str, text: str) -> None:
        """Adds text to the delta or to the call. Text in any other state, such as a channel's header, is dropped."""
        if state == TOOL:
            self._call_text += text
        elif state in _DELTA_FIELDS:
            if self._drop_leading_space:
                text = text.lstrip()
            if text:
                name = _DELTA_FIELDS[state]
                self._delta[name] = self._delta.get(name, "") + text
                self._drop_leading_space = False

    def _end_part(self) -> None:
        """Ends the current part of the reply. If that was a tool call, it goes into the delta."""
        self._drop_leading_space = True
        text = self._call_text
        self._call_text = ""
        if not text.strip():
            return
        try:
            calls = self._parse_calls(text)
        except Exception:  # each of mlx-lm's parsers raises errors of its own kinds
            self._add_text(NORMAL, text)  # the client still gets what the model wrote
            return
        for call in calls:
            self._delta.setdefault("tool_calls", []).append({"index": self._call_count, **call})
            self._call_count += 1

    def _parse_calls(self, text: str) -> list[Body]:
        """The calls in the text between a pair of markers. Some formats put several there."""
        parsed = self._model.markup.parse_call(text, callable_tools(self._body))
        calls = parsed if isinstance(parsed, list) else [parsed]
        return [_openai_call(call) for call in calls]

    def _finish(self) -> None:
        """Ends the reply. A call that is still open counts if the model stopped, and is dropped if it was cut off."""
        self._add_text(self._parts.state, self._parts.flush())
        if self.finish_reason == "stop":
            self._end_part()
            if self._call_count:
                self.finish_reason = "tool_calls"

    def _take_choice(self) -> Body | None:
        """Empties what is waiting into an entry of `choices`. Logprobs wait for some text, or for the reply's end."""
        has_last_logprobs = self._logprobs and self.finish_reason
        if not (self._delta or has_last_logprobs):
            return None
        choice = {"delta": self._delta} if self._is_chat else {"text": self._delta.get("content", "")}
        if self._logprobs:
            choice["logprobs"] = {"content": self._logprobs}
        self._delta = {}
        self._logprobs = []
        return choice

    def _logprobs_of(self, step: Step) -> Body:
        """One token's entry in `logprobs.content`, with its alternatives from the likeliest down."""
        ranked = sorted(step.top_logprobs, key=lambda alternative: -alternative[1])
        entry = self._token_logprob(step.token, step.logprob)
        entry["top_logprobs"] = [self._token_logprob(token, logprob) for token, logprob in ranked]
        return entry

    def _token_logprob(self, token: int, logprob: float) -> Body:
        piece = self._model.llguidance_tokenizer.decode_bytes([token])
        return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": max(logprob, _LOWEST_LOGPROB)}


def _openai_call(parsed: Any) -> Body:
    """A tool call in OpenAI's form, from a parser's `name` and `arguments`. It raises if that is not a call."""
    name = parsed["name"]
    if not isinstance(name, str):
        raise ValueError("The tool call's name is not a string.")
    arguments = parsed.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = parsed.get("id") or uuid.uuid4().hex[:_CALL_ID_LENGTH]
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
