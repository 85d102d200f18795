"""The released routes, headers, metrics and request log line."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.harness import HELLO, TIMED_GAP, client, text_of, wait_until

# Each route that reaches a worker has a request body, and its value of the `api` label.
RELAYED_ROUTES = {
    "/v1/chat/completions": ({"messages": HELLO}, "chat"),
    "/v1/completions": ({"prompt": "Hello"}, "completions"),
    "/v1/embeddings": ({"input": "Hello"}, "embeddings"),
    "/v1/rerank": ({"query": "Hello", "documents": ["Hi"]}, "rerank"),
    "/v1/responses": ({"input": "Hello"}, "responses"),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 9}, "messages"),
    "/api/chat": ({"messages": HELLO}, "ollama_chat"),
    "/api/generate": ({"prompt": "Hello"}, "ollama_generate"),
    "/api/embed": ({"input": "Hello"}, "ollama_embed"),
    "/api/embeddings": ({"prompt": "Hello"}, "ollama_embed"),
}

VARIANT = {"model", "format"}
METRICS = {
    "hostler_requests": ("counter", {*VARIANT, "api", "outcome"}),
    "hostler_prompt_tokens": ("counter", VARIANT),
    "hostler_cached_prompt_tokens": ("counter", VARIANT),
    "hostler_generation_tokens": ("counter", VARIANT),
    "hostler_retries": ("counter", VARIANT),
    "hostler_resumes": ("counter", VARIANT),
    "hostler_worker_starts": ("counter", VARIANT),
    "hostler_worker_failures": ("counter", VARIANT),
    "hostler_evictions": ("counter", VARIANT),
    "hostler_time_to_first_token_seconds": ("histogram", VARIANT),
    "hostler_output_tokens_per_second": ("histogram", VARIANT),
    "hostler_request_duration_seconds": ("histogram", VARIANT),
    "hostler_queue_seconds": ("histogram", VARIANT),
    "hostler_worker_load_seconds": ("histogram", VARIANT),
    "hostler_worker_up": ("gauge", {*VARIANT, "worker"}),
    "hostler_requests_in_flight": ("gauge", {*VARIANT, "worker"}),
    "hostler_requests_queued": ("gauge", VARIANT),
    "hostler_memory_reserved_bytes": ("gauge", set()),
    "hostler_memory_budget_bytes": ("gauge", set()),
}


@pytest.fixture(scope="module")
def hostler(shared_lab):
    variant = shared_lab.scripted().variant(format="gguf", continues=True)
    return shared_lab.hostler(api_keys=["sesame"], models={"m": variant, "missing": "./absent.gguf"})


def chat_with_id(hostler, request_id, model="m", **fields):
    body = {"model": model, "messages": HELLO, **fields}
    return hostler.http.post("/v1/chat/completions", json=body, headers={"x-request-id": request_id})


def logged_fields(hostler, request_id):
    """The NAME=value fields of a request's line in the log."""
    pattern = rf"^\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d INFO request (id={request_id} .*)$"
    line = wait_until(lambda: re.search(pattern, hostler.log_so_far(), re.MULTILINE), 5)[1]
    return dict(field.split("=", 1) for field in line.split())


@pytest.mark.parametrize("path", RELAYED_ROUTES)
def test_a_relayed_route_with_its_headers_and_its_label(hostler, path):
    body, api = RELAYED_ROUTES[path]
    reply = hostler.http.post(path, json={"model": "m", **body})
    assert reply.status_code == 200, reply.text
    assert reply.headers["x-hostler-worker"] == hostler.workers()[0]["id"]
    assert reply.headers["x-hostler-format"] == "gguf"
    assert reply.headers["x-request-id"]
    assert hostler.metric("requests_total", model="m", format="gguf", api=api, outcome="ok")


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/", "text/plain"),
        ("/health", "application/json"),
        ("/api/hello", "application/json"),
        ("/metrics", "text/plain; version=0.0.4"),
        ("/ui", "text/html"),
        ("/ui/", "text/html"),
    ],
)
def test_a_route_that_hostler_answers_itself(hostler, path, content_type):
    """The other such routes are in test_json_fields.py."""
    reply = hostler.http.get(path)
    assert reply.status_code == 200
    assert reply.headers["content-type"].startswith(content_type)


@pytest.mark.parametrize(
    ("path", "content_type"),
    [
        ("/v1/chat/completions", "text/event-stream"),
        ("/v1/completions", "text/event-stream"),
        ("/v1/responses", "text/event-stream"),
        ("/v1/messages", "text/event-stream"),
        ("/api/chat", "application/x-ndjson"),
        ("/api/generate", "application/x-ndjson"),
    ],
)
def test_the_headers_of_a_stream(hostler, path, content_type):
    body, _ = RELAYED_ROUTES[path]
    headers = hostler.http.post(path, json={"model": "m", "stream": True, **body}).headers
    assert headers["content-type"].startswith(content_type)
    assert headers["cache-control"] == "no-cache"
    assert {"x-hostler-worker", "x-hostler-format", "x-request-id"} <= set(headers)


def test_a_name_takes_a_format_as_its_selector(hostler):
    assert hostler.chat("m:gguf").json()["model"] == "m:gguf"


def test_the_two_ways_to_send_a_key_and_the_routes_that_need_none(hostler):
    with client(base_url=hostler.url) as http:
        assert http.get("/v1/models", headers={"authorization": "Bearer sesame"}).status_code == 200
        assert http.get("/v1/models", headers={"x-api-key": "sesame"}).status_code == 200
        for path in ("/", "/health", "/ui"):
            assert http.get(path).status_code == 200


def test_the_headers_that_a_browser_needs(hostler):
    asked = {"origin": "http://localhost:3000", "access-control-request-headers": "authorization"}
    headers = hostler.http.options("/v1/chat/completions", headers=asked).headers
    assert headers["access-control-allow-origin"] == "http://localhost:3000"
    assert headers["access-control-allow-headers"] == "authorization"
    assert headers["access-control-expose-headers"] == "*"
    assert "POST" in headers["access-control-allow-methods"]


@pytest.mark.parametrize("request_id", ["my.own:id_1-a", "hostler-bench"])
def test_a_clients_request_id_is_kept(hostler, request_id):
    reply = chat_with_id(hostler, request_id)
    assert text_of(reply) == "one two three"
    assert reply.headers["x-request-id"] == request_id
    assert logged_fields(hostler, request_id)["outcome"] == "ok"
    assert hostler.http.get("/hostler/requests").json()["requests"][-1]["id"] == request_id


def test_the_log_line_of_a_served_request(hostler):
    reply = chat_with_id(hostler, "served", script={"gap": TIMED_GAP})
    fields = logged_fields(hostler, "served")
    assert fields["model"] == "m"
    assert fields["worker"] == reply.headers["x-hostler-worker"]
    assert (fields["prompt_tokens"], fields["cached_tokens"], fields["output_tokens"]) == ("7", "2", "3")
    assert re.fullmatch(r"\d+\.\d+s", fields["ttft"])
    assert re.fullmatch(r"\d+\.\d+s", fields["time"])
    assert float(fields["tokens/s"]) > 0
    assert fields["outcome"] == "ok"


def test_the_log_line_of_a_resumed_request(hostler):
    chat_with_id(hostler, "resumed", stream=True, script={"break_after": 1, "break_by": "close", "once": "resumed"})
    assert logged_fields(hostler, "resumed")["resumes"] == "1"


@pytest.mark.parametrize(
    ("outcome", "model", "script", "status", "code"),
    [
        ("client_error", "absent", {}, "404", "model_not_found"),
        ("unavailable", "missing", {}, "503", "model_unavailable"),
        ("worker_error", "m", {"status": 503}, "502", "worker_failed"),
    ],
)
def test_a_failed_request_in_the_log_and_the_metrics(hostler, outcome, model, script, status, code):
    chat_with_id(hostler, outcome, model, script=script)
    fields = logged_fields(hostler, outcome)
    assert (fields["outcome"], fields["status"], fields["error"]) == (outcome, status, code)
    assert hostler.metric("requests_total", outcome=outcome) == 1


def test_a_request_whose_client_left_is_counted_as_cancelled(hostler):
    with hostler.stream(script={"gate": "never opened", "gate_after": 1}) as reply:
        assert reply.status_code == 200
    assert wait_until(lambda: hostler.metric("requests_total", outcome="cancelled"), 5) == 1


@pytest.fixture(scope="module")
def families(hostler):
    """The metrics by name, after a reply that has a speed."""
    hostler.chat(script={"gap": TIMED_GAP})
    return {family.name: family for family in text_string_to_metric_families(hostler.http.get("/metrics").text)}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_with_its_type_and_labels(families, name):
    kind, labels = METRICS[name]
    assert families[name].type == kind
    assert labels <= families[name].samples[0].labels.keys()
