"""Writes replies and errors in the shape of Anthropic's Messages API."""

import re

from msgspec.json import encode

from hostler_backends.protocol.request import Json

from ...errors import HostlerError
from ..translation import Cutoff, Ending, Translation, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CUTOFF_REASONS = {
    Cutoff.MAX_TOKENS: "max_tokens",
    Cutoff.CONTEXT: "model_context_window_exceeded",
    Cutoff.FILTER: "refusal",
}
_ILLEGAL_IN_CALL_ID = re.compile(r"[^\w-]", re.ASCII)


def error_body(error: HostlerError) -> bytes:
    return encode(_error_event(error))


def _error_event(error: HostlerError) -> Json:
    """Returns an error in Anthropic's shape, which is the same for a body and for an event."""
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    message = error.text
    if error.code == "context_length_exceeded":
        # These exact words make Claude Code compact its history and go on.
        opening = "prompt is too long"
        if error.sizes:
            prompt_tokens, context = error.sizes
            opening += f": {prompt_tokens} tokens > {context} maximum"
        message = f"{opening}. {message}"
    return {"type": "error", "error": {"type": error_type, "message": message}}


class MessageTranslation(Translation):
    """A reply as Anthropic's events. Each content block is started, filled and stopped before the next one."""

    def __init__(self, model: str, shows_thinking: bool, estimated_tokens: int = 0) -> None:
        """`estimated_tokens` stands for the prompt's until the last event, which has the worker's count."""
        super().__init__()
        self._shows_thinking = shows_thinking
        self._blocks: list[Json] = []
        self._open_text: list[str] | None = None  # The pieces of the last block's text, while that block is open.
        self._message: Json = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        empty_message: Json = {
            **self._message,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": estimated_tokens, "output_tokens": 0},
        }
        self._emit("message_start", message=empty_message)

    def text(self, text: str, is_reasoning: bool, logprobs: list[Json]) -> None:
        if is_reasoning and not self._shows_thinking:
            return
        # This is both the block's type and the name of the member that holds its text.
        kind = "thinking" if is_reasoning else "text"
        if self._open_text is None or self._blocks[-1]["type"] != kind:
            self._stop_text_block()
            block = {"type": kind, kind: ""}
            if is_reasoning:
                block["signature"] = ""
            self._start_block(block)
            self._open_text = []
        self._open_text.append(text)
        self._emit_delta({"type": f"{kind}_delta", kind: text})

    def end(self, ending: Ending) -> Json:
        self._stop_text_block()
        # All the arguments are decoded first, so that if one call is bad, the client gets none of the calls.
        all_arguments = [call.arguments for call in ending.calls]
        for call, arguments in zip(ending.calls, all_arguments, strict=True):
            call_id = _ILLEGAL_IN_CALL_ID.sub("_", call.id)
            self._start_block({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = arguments
            self._emit_delta({"type": "input_json_delta", "partial_json": call.arguments_text})
            self._emit("content_block_stop", index=len(self._blocks) - 1)
        reason = _stop_reason(ending)
        stop = {"stop_reason": reason, "stop_sequence": ending.stop_string if reason == "stop_sequence" else None}
        usage = {
            # Unlike OpenAI, Anthropic leaves the cached tokens out of this count.
            "input_tokens": ending.prompt_tokens - ending.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": ending.cached_tokens,
            "output_tokens": ending.output_tokens,
            "output_tokens_details": {"thinking_tokens": ending.reasoning_tokens},
        }
        self._emit("message_delta", delta=stop, usage=usage)
        self._emit("message_stop")
        return {**self._message, "content": self._blocks, **stop, "usage": usage}

    def heartbeat(self) -> None:
        self._emit("ping")

    def fail(self, error: HostlerError) -> None:
        self.events.append(_error_event(error))

    def _start_block(self, block: Json) -> None:
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        # The whole reply gets a copy to fill in, because the event must keep its empty block.
        self._blocks.append(dict(block))

    def _stop_text_block(self) -> None:
        """Ends the open text or thinking block, if there is one."""
        if self._open_text is None:
            return
        block = self._blocks[-1]
        block[block["type"]] = "".join(self._open_text)
        self._open_text = None
        self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _emit_delta(self, delta: Json) -> None:
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _emit(self, kind: str, **members: object) -> None:
        self.events.append({"type": kind, **members})


def _stop_reason(ending: Ending) -> str:
    if ending.cutoff:
        return _CUTOFF_REASONS[ending.cutoff]
    if ending.calls:
        return "tool_use"
    if ending.stop_string:
        return "stop_sequence"
    return "end_turn"
