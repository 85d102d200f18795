"""Turns a generation's steps into OpenAI's deltas: stop strings, reasoning, tool calls and logprobs."""

import json
import uuid
from typing import Any

from ..splitter import Splitter, Stops
from .chat import callable_tools, calls_tools
from .markup import NORMAL, REASONING, TOOL, Opening
from .model import Body, Job, Model, Step


class Reply:
    def __init__(self, model: Model, job: Job, opening: Opening) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        self._model, self._body, self._chat = model, job.body, "messages" in job.body
        self._with_logprobs = job.alternatives is not None
        self._stops = Stops(job.body.get("stop", ()))
        self._parts = Splitter(model.markup.edges(calls_tools(job.body)) if self._chat else {}, opening.part)
        self._trims = self._chat and not opening.begun  # the white space after a marker belongs to the marker
        self._call, self._calls = "", 0
        self._delta: Body = {}
        self._logprobs: list[Body] = []

    def feed(self, step: Step) -> Body | None:
        """The choice to send, if any. It ends where a token does, so that a broken reply can go on from there."""
        self.tokens += 1
        if self._with_logprobs and step.finish_reason != "stop":
            likeliest = [self._logprob(*each) for each in sorted(step.likeliest, key=lambda each: -each[1])]
            self._logprobs.append({**self._logprob(step.token, step.logprob), "top_logprobs": likeliest})
        text = self._stops.before(step.text)
        if self._stops.met:
            self.finish_reason = "stop"
        elif step.finish_reason:
            self.finish_reason, text = step.finish_reason, text + self._stops.flush()
        *ended, last = self._parts.feed(text)
        for part, piece in ended:
            self._add(part, piece)
            self._end_part()
        self._add(*last)
        if self._stops.met and self._parts.state == TOOL:
            self.finish_reason = "length"  # the call is cut off, just as by the limit
        if self.finish_reason:
            self._finish()
        elif self._stops.held or self._parts.held:
            return None
        return self._take()

    def _add(self, part: str, text: str) -> None:
        if part == TOOL:
            self._call += text
        elif part in (NORMAL, REASONING) and (text := text.lstrip() if self._trims else text):
            name = "content" if part == NORMAL else "reasoning_content"
            self._delta[name], self._trims = self._delta.get(name, "") + text, False

    def _end_part(self) -> None:
        text, self._call, self._trims = self._call, "", True
        if not text.strip():
            return None
        try:
            parsed = self._model.markup.parse_call(text, callable_tools(self._body))
            calls = [_tool_call(call) for call in (parsed if isinstance(parsed, list) else [parsed])]
        except Exception:  # each parser has its own. The client still gets what the model wrote
            return self._add(NORMAL, text)
        for call in calls:
            self._delta.setdefault("tool_calls", []).append({"index": self._calls, **call})
            self._calls += 1
        return None

    def _finish(self) -> None:
        """Half a call, cut off by the token limit, is dropped."""
        self._add(self._parts.state, self._parts.flush())
        if self.finish_reason == "stop":
            self._end_part()
            self.finish_reason = "tool_calls" if self._calls else "stop"

    def _take(self) -> Body | None:
        if not (self._delta or (self._logprobs and self.finish_reason)):
            return None
        choice = {"delta": self._delta} if self._chat else {"text": self._delta.get("content", "")}
        if self._logprobs:
            choice["logprobs"] = {"content": self._logprobs}
        self._delta, self._logprobs = {}, []
        return choice

    def _logprob(self, token: int, logprob: float) -> Body:
        piece = self._model.guide.decode_bytes([token])
        return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": max(logprob, -9999.0)}


def _tool_call(parsed: Any) -> Body:
    arguments = parsed.get("arguments", {})
    if not isinstance(parsed["name"], str):
        raise ValueError("no name")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    identity = parsed.get("id") or uuid.uuid4().hex[:9]  # Mistral's templates refuse any other length
    return {"id": identity, "type": "function", "function": {"name": parsed["name"], "arguments": text}}
