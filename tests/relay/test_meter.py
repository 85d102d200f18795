"""The meter's arithmetic, on a clock that the test moves."""

from types import SimpleNamespace

import msgspec
import pytest

from hostler.metrics import Metrics
from hostler.relay import meter as module
from hostler_backends.protocol.chunks import read_chunk, read_members


def piece(delta, finish=None, tokens=None):
    usage = tokens and {"completion_tokens": tokens}
    return read_chunk(
        read_members(msgspec.json.encode({"choices": [{"delta": delta, "finish_reason": finish}], "usage": usage}))
    )


@pytest.mark.parametrize("output", ["content", "reasoning_content", "tool_calls"])
@pytest.mark.parametrize(("tokens", "speed"), [(3, 2 / 4), (4, 3 / 5)], ids=["cut at the limit", "a silent last token"])
def test_time_to_first_token_and_speed(monkeypatch, output, tokens, speed):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(module, "time", clock)
    metrics = Metrics()
    meter = module.Meter(metrics, "chat", "id")
    clock.monotonic = lambda: 101
    meter.leased(SimpleNamespace(id="w", ready_at=None, variant=SimpleNamespace(format="mlx")), waited=1)
    word = piece({output: "x"})
    for now, chunk in (
        (101, piece({"role": "assistant"})),
        (103, word),
        (105, word),
        (107, word),
        (108, piece({}, "stop", tokens)),
    ):
        clock.monotonic = lambda now=now: now
        meter.observe([chunk])
    meter.record(None)
    lines = metrics.render().decode().splitlines()
    assert 'hostler_time_to_first_token_seconds_sum{format="mlx",model=""} 3.0' in lines
    assert f'hostler_output_tokens_per_second_sum{{format="mlx",model=""}} {speed}' in lines
