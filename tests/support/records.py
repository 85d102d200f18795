"""Makes up the records of requests."""

from hostler.caches import CacheReport
from hostler.fleet import Estimate
from hostler.records import Phases, RequestRecord, Tokens, Try, as_json

_SECONDS = Phases(0.00012345678901234, 0.0, 0.43210987654321098, 3.2109876543210987)
_ESTIMATE = Estimate(0, 0, 0.41234567890123456, 3.1234567890123456)
_TRY = Try("qwen3-8b-gguf-0", "local", "gguf", "it holds this conversation", False, _ESTIMATE, _SECONDS, "ok")
_USUAL = RequestRecord(
    id="",
    api="messages",
    key="laptop",
    client="claude-cli/2.1.358",
    is_background=False,
    asked_name="qwen3-8b",
    model="qwen3-8b",
    is_listed=True,
    tries=(_TRY,),
    outcome="ok",
    status=None,
    error=None,
    error_message=None,
    ended_at=0,
    duration=3.64,
    seconds=_SECONDS,
    time_to_first_token=0.43,
    tokens_per_second=41.5,
    tokens=Tokens(12_000, 11_800, 134),
    cache=CacheReport("memory"),
)


def record(number, **fields):
    """An agent's usual turn as JSON, with these fields in the place of its own."""
    return as_json(_USUAL) | {"id": f"r{number}", **fields}
