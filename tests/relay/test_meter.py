"""The meter's arithmetic, on a clock that the test moves, and what the metrics make of its record."""

from types import SimpleNamespace

import msgspec
import pytest

from hostler.fleet import Estimate, Grant
from hostler.metrics import Metrics
from hostler.records import as_json
from hostler.relay import Sender
from hostler.relay import meter as module
from hostler_backends.protocol.chunks import read_chunk, read_members
from support.scheduling import group


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def piece(delta, finish=None, tokens=None):
    usage = tokens and {"completion_tokens": tokens}
    event = {"choices": [{"delta": delta, "finish_reason": finish}], "usage": usage}
    return read_chunk(read_members(msgspec.json.encode(event)))


def grant(**times):
    (worker,) = group("w", 0).workers
    vars(worker).update(times)
    return Grant(worker, "a reason", Estimate(), 0, "")


def metric_lines(record):
    metrics = Metrics()
    metrics.request_finished(record)
    return metrics.render().decode().splitlines()


@pytest.mark.parametrize("output", ["content", "reasoning_content", "tool_calls"])
@pytest.mark.parametrize(("tokens", "speed"), [(3, 2 / 4), (4, 3 / 5)], ids=["cut at the limit", "a silent last token"])
def test_time_to_first_token_and_speed(clock, output, tokens, speed):
    meter = module.Meter("chat", Sender("id"))
    clock.now = 101
    meter.begin_try(grant(), resumes=False)
    word = piece({output: "x"})
    arrivals = {101: piece({"role": "assistant"}), 103: word, 105: word, 107: word, 108: piece({}, "stop", tokens)}
    for now, chunk in arrivals.items():
        clock.now = now
        meter.observe([chunk])
    lines = metric_lines(meter.record(None))
    assert 'hostler_time_to_first_token_seconds_sum{format="gguf",model=""} 3.0' in lines
    assert f'hostler_output_tokens_per_second_sum{{format="gguf",model=""}} {speed}' in lines


def test_the_phases_add_up_to_the_whole(clock):
    meter = module.Meter("chat", Sender("id"))
    clock.now = 110
    meter.begin_try(grant(started_at=103, ready_at=109), resumes=False)
    clock.now = 112
    meter.observe([piece({"content": "x"})])
    clock.now = 117
    assert as_json(meter.record(None))["seconds"] == {"queue": 4, "load": 6, "prefill": 2, "decode": 5}


def test_each_further_try_counts_as_a_retry_or_a_resume(clock):
    meter = module.Meter("chat", Sender("id"))
    for resumes in (False, False, True, True):
        meter.end_try("worker_failed")
        meter.begin_try(grant(), resumes=resumes)
    lines = metric_lines(meter.record(None))
    assert 'hostler_retries_total{format="gguf",model=""} 1.0' in lines
    assert 'hostler_resumes_total{format="gguf",model=""} 2.0' in lines


def test_each_try_has_its_own_phases_and_they_add_up_to_the_whole(clock):
    meter = module.Meter("chat", Sender("id"))
    meter.begin_try(grant(), resumes=False)
    clock.now = 101
    meter.observe([piece({"content": "x"})])
    clock.now = 223
    meter.end_try("worker_failed")
    clock.now = 230
    meter.begin_try(grant(started_at=225, ready_at=230), resumes=True)
    clock.now = 231
    meter.observe([piece({"content": "x"})])
    clock.now = 234
    record = as_json(meter.record(None))
    assert [(each["outcome"], *each["seconds"].values()) for each in record["attempts"]] == [
        ("worker_failed", 0, 0, 1, 122),
        ("ok", 2, 5, 1, 3),
    ]
    assert record["seconds"] == {"queue": 2, "load": 5, "prefill": 2, "decode": 125}
