"""Metrics, the log and the status."""

import json
import re

import pytest

from support.harness import TIMED_GAP


@pytest.fixture
def hostler(lab):
    return lab.serving(lab.scripted(), format="mlx", aliases=["*-alias"], memory="1GiB")


def test_a_request_is_measured_whether_it_streams_or_not(hostler):
    for stream in (False, True):
        hostler.chat(stream=stream, script={"gap": TIMED_GAP})
    labels = {"model": "m", "format": "mlx"}
    expected = {
        "prompt_tokens_total": 14,
        "cached_prompt_tokens_total": 4,
        "generation_tokens_total": 6,
        "requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "output_tokens_per_second_count": 2,
        "request_duration_seconds_count": 2,
        "queue_seconds_count": 2,
        "worker_up": 1,
        "worker_starts_total": 1,
        "worker_load_seconds_count": 1,
        "requests_in_flight": 0,
        "requests_queued": 0,
    }
    assert {name: hostler.metric(name, **labels) for name in expected} == expected
    assert hostler.metric("memory_reserved_bytes") == 2**30
    assert hostler.metric("memory_budget_bytes") == hostler.status()["memory"]["budget_bytes"]
    assert hostler.metric("time_to_first_token_seconds_bucket", le="0.01") == 0  # the role chunk is no token
    assert hostler.metric("time_to_first_token_seconds_bucket", le="640.0") == 2
    assert "# TYPE hostler_resumes_total counter" in hostler.http.get("/metrics").text


def test_no_client_can_multiply_the_labels(hostler):
    def ask(word):
        for name in (f"{word}-alias", f"M:{word}", word):
            hostler.chat(name)
        hostler.http.get(f"/{word}")
        return {(sample.name, *sample.labels.items()) for sample in hostler.samples()}

    assert ask("a") == ask("b")


def test_the_log_has_one_line_a_request_and_no_prompt(hostler):
    messages = [{"role": "user", "content": "my secret plan"}]
    body = {"model": "x-alias", "messages": messages, "script": {"gap": TIMED_GAP}}
    hostler.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "mine-1", "authorization": "secret"})
    (line,) = re.findall(r"request id=.*", hostler.logs("request id="))
    pattern = r"request id=mine-1 model=m worker=m-mlx-0 prompt_tokens=7 cached_tokens=2 output_tokens=3 "
    assert re.fullmatch(pattern + r"ttft=[\d.]+s tokens/s=[\d.]+ time=[\d.]+s outcome=ok", line)
    assert "secret" not in hostler.whole_log()


def test_status_by_route_and_by_command(lab, hostler):
    assert hostler.http.get("/health").status_code == hostler.http.head("/").status_code == 200
    hostler.chat()
    (worker,) = json.loads(lab.command("status", "--url", hostler.url, "--json").stdout)["workers"]
    assert worker.pop("pid") > 0
    assert worker.pop("variant") == hostler.status()["models"][0]["variants"][0]["key"]
    assert worker == {
        "id": "m-mlx-0",
        "model": "m",
        "format": "mlx",
        "engine": "command",
        "machine": "local",
        "state": "ready",
        "loaded": True,
        "in_flight": 0,
        "parallel": 4,
        "context": None,
        "speculate": None,
        "draft": None,
        "memory_bytes": 2**30,
    }
    assert re.search(r"m-mlx-0 .* ready .* 0/4 .* 1.0 GiB", lab.command("status", "--url", f"{hostler.url}/v1").stdout)


def test_a_worker_that_failed_stops_counting_as_down_once_it_is_unloaded(lab):
    hostler = lab.serving(lab.scripted(fail_at_start="no"))
    hostler.chat()
    assert (hostler.metric("worker_up"), hostler.metric("worker_failures_total")) == (0, 2)
    hostler.http.post("/hostler/unload", json={"model": "m"})
    assert hostler.metric("worker_up") is None
