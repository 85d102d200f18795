"""Writes replies in the shape of OpenAI's Responses API."""

import time
from itertools import count

from hostler_backends.protocol.request import Json

from ...errors import HostlerError
from ..translation import Cutoff, Ending, ToolCall, Translation, new_id
from .tools import ClientTool, Toolbox

# The API's code for each of Hostler's that it has one for. Any other error is a `server_error`.
_ERROR_CODES = {"context_length_exceeded": "context_length_exceeded", "queue_full": "rate_limit_exceeded"}


class ResponseTranslation(Translation):
    """A reply as the Responses API's events. Each output item is added, filled and done before the next one.

    A text item, which is a message or reasoning, has one content part. Each tool call is an item of its own.
    """

    def __init__(self, echoed_fields: Json, toolbox: Toolbox, only_warms_cache: bool) -> None:
        super().__init__()
        self._toolbox = toolbox
        self._only_warms_cache = only_warms_cache
        self._sequence_numbers = count()
        # The members of the response that stay the same throughout.
        self._fixed_members = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "truncation": "disabled",
            **echoed_fields,
        }
        self._output: list[Json] = []  # The items that are done.
        # The text item that is being written, and what it has so far.
        self._open_item: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._emit_response("created", status="in_progress")
        self._emit_response("in_progress", status="in_progress")

    def text(self, text: str, is_reasoning: bool, logprobs: list[Json]) -> None:
        if self._open_item is None or self._in_reasoning != is_reasoning:
            self._close_text_item("completed")
            self._open_text_item(is_reasoning)
        self._texts.append(text)
        self._logprobs += logprobs
        self._emit_for_text("delta", logprobs, delta=text)

    def end(self, ending: Ending) -> Json:
        # The limit that ends a cache warming is Hostler's own, so that reply counts as complete.
        cutoff = None if self._only_warms_cache else ending.cutoff
        status = "incomplete" if cutoff else "completed"
        self._close_text_item(status)
        for call in ending.calls:
            tool = self._toolbox.client_tool(call.name)
            if tool.is_search:
                self._add_search_call(call)
            else:
                self._add_call(call, tool)
        usage = {
            "input_tokens": ending.prompt_tokens,
            "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": ending.output_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": ending.prompt_tokens + ending.output_tokens,
        }
        if not cutoff:
            return self._emit_response("completed", status, usage=usage, completed_at=int(time.time()))
        reason = "content_filter" if cutoff is Cutoff.FILTER else "max_output_tokens"
        return self._emit_response("incomplete", status, usage=usage, incomplete_details={"reason": reason})

    def heartbeat(self) -> None:
        """Repeats the `in_progress` event. An SSE comment would not reset Codex's idle timer."""
        self._emit_response("in_progress", status="in_progress")

    def fail(self, error: HostlerError) -> None:
        code = _ERROR_CODES.get(error.code, "server_error")
        self._emit_response("failed", status="failed", error={"code": code, "message": error.text})

    # Text items

    @property
    def _in_reasoning(self) -> bool:
        return self._open_item is not None and self._open_item["type"] == "reasoning"

    def _open_text_item(self, is_reasoning: bool) -> None:
        item: Json
        if is_reasoning:
            item = {"id": new_id("rs"), "type": "reasoning", "summary": []}
        else:
            item = {"id": new_id("msg"), "type": "message", "role": "assistant"}
        self._open_item = {**item, "status": "in_progress", "content": []}
        self._begin_item(self._open_item)
        self._emit_for_part("content_part.added", part=self._content_part(""))

    def _close_text_item(self, status: str) -> None:
        """Ends the open text item, if there is one."""
        if self._open_item is None:
            return
        text = "".join(self._texts)
        part = self._content_part(text)
        self._emit_for_text("done", self._logprobs, text=text)
        self._emit_for_part("content_part.done", part=part)
        self._finish_item({**self._open_item, "status": status, "content": [part]})
        self._open_item = None
        self._texts = []
        self._logprobs = []

    def _content_part(self, text: str) -> Json:
        if self._in_reasoning:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    # Tool calls

    def _add_search_call(self, call: ToolCall) -> None:
        """Adds a call of the client's tool search, whose arguments are an object and are not streamed."""
        item = {
            "id": new_id("tsc"),
            "type": "tool_search_call",
            "call_id": call.id,
            "execution": "client",
            "arguments": call.arguments,
            "status": "completed",
        }
        self._begin_item(item)
        self._finish_item(item)

    def _add_call(self, call: ToolCall, tool: ClientTool) -> None:
        """Adds a call of a function or a custom tool. All of its text goes in one delta."""
        if tool.is_custom:
            item = {"id": new_id("ctc"), "type": "custom_tool_call"}
            text_member = "input"
            text = _custom_input(call)
        else:
            item = {"id": new_id("fc"), "type": "function_call"}
            text_member = "arguments"
            text = call.arguments_text
        item["call_id"] = call.id
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        event_prefix = f"{item['type']}_{text_member}"  # Such as `function_call_arguments`.
        position = {"item_id": item["id"], "output_index": len(self._output)}
        self._begin_item({**item, text_member: "", "status": "in_progress"})
        self._emit(f"{event_prefix}.delta", **position, delta=text)
        self._emit(f"{event_prefix}.done", **position, **{text_member: text}, name=tool.name)
        self._finish_item({**item, text_member: text, "status": "completed"})

    # Events

    def _begin_item(self, item: Json) -> None:
        self._emit("output_item.added", output_index=len(self._output), item=item)

    def _finish_item(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit_for_text(self, stage: str, logprobs: list[Json], **members: object) -> None:
        """Adds the `delta` or `done` event of the open item's text. Reasoning has no logprobs."""
        if self._in_reasoning:
            self._emit_for_part(f"reasoning_text.{stage}", **members)
        else:
            self._emit_for_part(f"output_text.{stage}", **members, logprobs=logprobs)

    def _emit_for_part(self, kind: str, **members: object) -> None:
        """Adds an event about the open item's content part."""
        assert self._open_item is not None
        self._emit(kind, item_id=self._open_item["id"], output_index=len(self._output), content_index=0, **members)

    def _emit_response(self, kind: str, status: str, **members: object) -> Json:
        """Adds an event that holds the whole response so far, and returns that response."""
        defaults = {"error": None, "incomplete_details": None, "usage": None}
        response = {**self._fixed_members, "status": status, "output": list(self._output), **defaults, **members}
        self._emit(kind, response=response)
        return response

    def _emit(self, kind: str, **members: object) -> None:
        self.events.append({"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **members})


def _custom_input(call: ToolCall) -> str:
    """Returns the text for a custom tool. The model should write it as the argument `input`, but may write it bare."""
    try:
        text = call.arguments.get("input")
    except HostlerError:
        return call.arguments_text
    return text if isinstance(text, str) else call.arguments_text
