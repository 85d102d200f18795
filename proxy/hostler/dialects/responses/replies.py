"""A reply as the Responses API's events: each item is added, filled and done before the next."""

import time
from itertools import count

from hostler_backends.protocol.request import Json

from ...errors import HostlerError
from ..translation import Cut, Ending, ToolCall, Translation, new_id
from .tools import Toolbox

_CODES = {"context_length_exceeded": "context_length_exceeded", "queue_full": "rate_limit_exceeded"}


class Response(Translation):
    def __init__(self, echo: Json, toolbox: Toolbox, prewarms: bool) -> None:
        super().__init__()
        self._toolbox, self._prewarms, self._numbers = toolbox, prewarms, count()
        self._head = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "truncation": "disabled",
            **echo,
        }
        self._done: list[Json] = []
        self._item: Json | None = None  # the message or the reasoning that is being written
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._report("created", "in_progress")
        self.heartbeat()

    def text(self, text: str, thinking: bool, logprobs: list[Json]) -> None:
        if self._item is None or self._thinking != thinking:
            self._close("completed")
            own = {"type": "reasoning", "summary": []} if thinking else {"type": "message", "role": "assistant"}
            self._item = {"id": new_id("rs" if thinking else "msg"), **own, "status": "in_progress", "content": []}
            self._emit("output_item.added", output_index=len(self._done), item=self._item)
            self._on_part("content_part.added", part=self._part(""))
        self._pieces.append(text)
        self._logprobs += logprobs
        self._on_text("delta", logprobs, delta=text)

    def end(self, ending: Ending) -> Json:
        cut = None if self._prewarms else ending.cut
        status = "incomplete" if cut else "completed"
        self._close(status)
        for call in ending.calls:
            self._call(call)
        usage = {
            "input_tokens": ending.prompt_tokens,
            "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": ending.output_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": ending.prompt_tokens + ending.output_tokens,
        }
        if not cut:
            return self._report(status, status, usage=usage, completed_at=int(time.time()))
        details = {"reason": "content_filter" if cut is Cut.FILTER else "max_output_tokens"}
        return self._report(status, status, usage=usage, incomplete_details=details)

    def heartbeat(self) -> None:
        """A comment doesn't reset Codex's idle timer."""
        self._report("in_progress", "in_progress")

    def fail(self, error: HostlerError) -> None:
        self._report("failed", "failed", error={"code": _CODES.get(error.code, "server_error"), "message": error.text})

    @property
    def _thinking(self) -> bool:
        return self._item is not None and self._item["type"] == "reasoning"

    def _part(self, text: str) -> Json:
        if self._thinking:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _close(self, status: str) -> None:
        if self._item:
            part = self._part("".join(self._pieces))
            self._on_text("done", self._logprobs, text=part["text"])
            self._on_part("content_part.done", part=part)
            self._finish({**self._item, "status": status, "content": [part]})
        self._item, self._pieces, self._logprobs = None, [], []

    def _call(self, call: ToolCall) -> None:
        origin = self._toolbox.origin(call.name)
        if origin.searches:
            search: Json = {"id": new_id("tsc"), "type": "tool_search_call", "call_id": call.id, "execution": "client"}
            search |= {"arguments": call.arguments, "status": "completed"}
            self._emit("output_item.added", output_index=len(self._done), item=search)
            self._finish(search)
            return
        kind, name, text = (
            ("custom_tool_call", "input", _input(call)) if origin.custom else ("function_call", "arguments", call.text)
        )
        item = {"id": new_id("ctc" if origin.custom else "fc"), "type": kind, "call_id": call.id, "name": origin.name}
        item |= {"namespace": origin.namespace} if origin.namespace else {}
        place = {"item_id": item["id"], "output_index": len(self._done)}
        self._emit("output_item.added", output_index=len(self._done), item={**item, name: "", "status": "in_progress"})
        self._emit(f"{kind}_{name}.delta", **place, delta=text)
        self._emit(f"{kind}_{name}.done", **place, **{name: text, "name": origin.name})
        self._finish({**item, name: text, "status": "completed"})

    def _finish(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)

    def _on_text(self, what: str, logprobs: list[Json], **members: object) -> None:
        if self._thinking:
            self._on_part(f"reasoning_text.{what}", **members)
        else:
            self._on_part(f"output_text.{what}", **members, logprobs=logprobs)

    def _on_part(self, kind: str, **members: object) -> None:
        assert self._item is not None
        self._emit(kind, item_id=self._item["id"], output_index=len(self._done), content_index=0, **members)

    def _report(self, kind: str, status: str, **members: object) -> Json:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        response = {**self._head, "status": status, "output": list(self._done), **unset, **members}
        self._emit(kind, response=response)
        return response

    def _emit(self, kind: str, **members: object) -> None:
        self.events.append({"type": f"response.{kind}", "sequence_number": next(self._numbers), **members})


def _input(call: ToolCall) -> str:
    """A model may write a custom tool's text without its wrapping."""
    try:
        return text if isinstance(text := call.arguments.get("input"), str) else call.text
    except HostlerError:
        return call.text
