"""Turns generated tokens into OpenAI's deltas.

Each token's text is first cut off at a stop string, and what is left is sorted into parts (see parts.py). The reasoning
and the answer are sent as they come, and a tool call is sent whole when it ends.
"""

import uuid

from ..splitter import Stops
from .chat import callable_tools
from .markup import ENDED, NORMAL, REASONING, Markup, ReplyStart
from .model import Body, ChoiceRequest, LoadedModel, Step
from .parts import Part, PartReader, ToolCall

_DELTA_FIELDS = {NORMAL: "content", REASONING: "reasoning_content"}  # by state
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
_CALL_ID_LENGTH = 9  # Mistral's templates refuse an id of any other length


class Reply:
    """One choice's reply, while it is being generated."""

    def __init__(self, model: LoadedModel, request: ChoiceRequest, start: ReplyStart) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        self._model = model
        self._is_chat = request.is_chat
        self._wants_logprobs = request.top_logprobs is not None

        self._stops = Stops(request.body.get("stop", ()))
        if self._is_chat:
            self._reader = PartReader(model.markup, callable_tools(request.body), start)
        else:
            # A text completion is sent as the model wrote it, markers and all.
            self._reader = PartReader(Markup(), [], ReplyStart(keep_leading_space=True))
        self._call_ids: list[str] = []

        # What is waiting to be sent.
        self._delta: Body = {}
        self._logprobs: list[Body] = []

    def feed(self, step: Step) -> Body | None:
        """Takes the next token, and returns the entry of `choices` to send now, if there is one.

        Nothing is sent while any text is held back. So what has been sent always ends where a token does,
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

        self._add(self._reader.feed(text))
        if self._reader.state == ENDED:
            self.finish_reason = "stop"
        elif self._stops.met and self._reader.open_call:
            self.finish_reason = "length"  # a stop string cuts a call off just as the token limit does

        if self.finish_reason:
            self._add(self._reader.finish(is_cut_off=self.finish_reason != "stop"))
            if self.finish_reason == "stop" and self._call_ids:
                self.finish_reason = "tool_calls"
        elif self._stops.held or self._reader.holds_text:
            return None
        return self._take_choice()

    def _add(self, parts: list[Part]) -> None:
        """Adds parts to the delta."""
        for part in parts:
            if isinstance(part, ToolCall):
                self._add_call(part)
            else:
                name = _DELTA_FIELDS[part.state]
                self._delta[name] = self._delta.get(name, "") + part.text

    def _add_call(self, call: ToolCall) -> None:
        call_id = call.id
        if not call_id or call_id in self._call_ids:
            call_id = uuid.uuid4().hex[:_CALL_ID_LENGTH]
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"index": len(self._call_ids), "id": call_id, "type": "function", "function": function}
        self._delta.setdefault("tool_calls", []).append(entry)
        self._call_ids.append(call_id)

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
