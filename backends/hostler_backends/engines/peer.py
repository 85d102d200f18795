"""The adapter for a variant of another Hostler, which has said what that variant can do."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..protocol.abilities import Ability
from ..protocol.reader import LlamaServerReader, ReplyReader
from ..protocol.request import GENERATING, Json, Kind, Request
from .adapter import Adapter, Cause

_CAUSES = {
    "invalid_request": Cause.BAD_REQUEST,
    "unsupported": Cause.UNSUPPORTED,
    "model_too_large": Cause.UNSUPPORTED,
    "bad_output": Cause.BAD_OUTPUT,
    "context_pool_full": Cause.POOL_FULL,
}


@dataclass(frozen=True, kw_only=True)
class Peer(Adapter):
    """The other Hostler repairs the history and evens the reply out, so a request goes to it as it came."""

    reader = ReplyReader
    knows_its_faults = True

    variant_id: str
    far_abilities: frozenset[Ability]

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        return self.far_abilities

    @property
    def headers(self) -> str:
        return f"x-hostler-variant: {self.variant_id}\r\n"

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        return super().cause(error) or _CAUSES.get(str(error.get("code")))

    def _prepare(self, request: Request) -> Request:
        return request

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.kind in (Kind.EMBEDDINGS, Kind.RERANK):
            body["truncate"] = request.truncates
        return body


@dataclass(frozen=True, kw_only=True)
class PeerEngine(Peer):
    """A variant that runs on one of the other Hostler's engines, whose running token counts it passes on if asked."""

    reader = LlamaServerReader
    counts_each_token = True

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.kind in GENERATING and (request.stream or request.names_stop):
            body["timings_per_token"] = True
        if request.loaded_tools:
            body["loaded_tools"] = request.loaded_tools
        return body
