"""A reply as Anthropic's events, whose blocks open and close strictly in turn."""

import re

from msgspec.json import encode

from hostler_backends.protocol.chunks import Chunk
from hostler_backends.protocol.request import Json

from ...errors import HostlerError
from ..dialect import Usage, Writer
from ..translation import Cut, Ending, Translation, new_id

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CUTS = {Cut.LIMIT: "max_tokens", Cut.CONTEXT: "model_context_window_exceeded", Cut.FILTER: "refusal"}


def error_body(error: HostlerError) -> bytes:
    return encode(_error(error))


def _error(error: HostlerError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.text
    if error.code == "context_length_exceeded":  # these words make Claude Code compact its history and go on
        sizes = f": {error.sizes[0]} tokens > {error.sizes[1]} maximum" if error.sizes else ""
        message = f"prompt is too long{sizes}. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class Message(Translation):
    def __init__(self, model: str, shows_thinking: bool) -> None:
        super().__init__()
        self._shows_thinking = shows_thinking
        self._blocks: list[Json] = []
        self._open: list[str] | None = None  # the pieces of the last block's text
        self._message: Json = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}
        unknown = {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
        self._emit("message_start", message={**self._message, "content": [], **unknown})

    def text(self, text: str, thinking: bool, logprobs: list[Json]) -> None:
        kind = "thinking" if thinking else "text"
        if thinking and not self._shows_thinking:
            return
        if self._open is None or self._blocks[-1]["type"] != kind:
            self._close()
            self._start({"type": kind, kind: "", **({"signature": ""} if thinking else {})})
            self._open = []
        self._open.append(text)
        self._delta(f"{kind}_delta", **{kind: text})

    def end(self, ending: Ending) -> Json:
        self._close()
        for call, arguments in [(call, call.arguments) for call in ending.calls]:
            plain_id = re.sub(r"[^\w-]", "_", call.id, flags=re.ASCII)
            self._start({"type": "tool_use", "id": plain_id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = arguments
            self._delta("input_json_delta", partial_json=call.text)
            self._emit("content_block_stop", index=len(self._blocks) - 1)
        chosen = "tool_use" if ending.calls else "stop_sequence" if ending.stop else "end_turn"
        reason = _CUTS[ending.cut] if ending.cut else chosen
        stop = {"stop_reason": reason, "stop_sequence": ending.stop if reason == "stop_sequence" else None}
        usage = {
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
        self.events.append(_error(error))

    def _start(self, block: Json) -> None:
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(dict(block))

    def _close(self) -> None:
        if self._open is not None:
            block = self._blocks[-1]
            block[block["type"]], self._open = "".join(self._open), None
            self._emit("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, kind: str, **members: str) -> None:
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **members})

    def _emit(self, kind: str, **members: object) -> None:
        self.events.append({"type": kind, **members})


class CountWriter(Writer):
    def feed(self, chunks: list[Chunk]) -> bytes:
        return b""

    def finish(self, usage: Usage) -> bytes:
        return encode({"input_tokens": (usage or {})["prompt_tokens"]})
