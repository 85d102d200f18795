"""The released error codes, each provoked and checked with its status.

Only `no_worker` is missing. A request meets it after a failed try, and the client is then told of that failure instead.
"""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import httpx
import pytest

from support.harness import HELLO, wait_until

STATUSES = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unsupported": 400,
    "model_too_large": 400,
    "invalid_api_key": 401,
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
    "unsupported_encoding": 415,
    "no_websocket": 426,
    "queue_full": 429,
    "worker_busy": 429,
    "headers_too_large": 431,
    "worker_failed": 502,
    "bad_output": 502,
    "worker_start_failed": 503,
    "model_unavailable": 503,
    "context_pool_full": 503,
    "memory_pinned": 503,
    "shutting_down": 503,
    "loop_detected": 508,
}
CHAT = "/v1/chat/completions"
HEAD = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer sesame\r\n"


def assert_error(reply, code):
    """Checks that a reply is this error, with its released status, shape and headers."""
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (STATUSES[code], code), error
    assert {"message", "type", "param", "code"} <= error.keys()
    if reply.status_code in (429, 503):
        assert reply.headers["retry-after"].isdecimal()
    if reply.status_code == 401:
        assert reply.headers["www-authenticate"] == "Bearer"


@pytest.fixture(scope="module")
def hostler(shared_lab):
    lab = shared_lab
    llama_server = lab.scripted(models=["llama"], owned_by="llamacpp").run()
    models = {
        "m": lab.scripted().variant(),
        "broken": lab.scripted(fail_at_start="no weights").variant(),
        "missing": "./absent.gguf",
        "huge": lab.scripted().variant(memory="3GiB"),
        "resident": lab.scripted().variant(memory="2GiB", pinned=True),
        "shut-out": lab.scripted().variant(memory="1GiB"),
    }
    servers = {"llama": llama_server.url}
    return lab.hostler(api_keys=["sesame"], memory="2GiB", client_timeout="1s", models=models, servers=servers)


@pytest.mark.parametrize(
    ("code", "method", "path", "headers"),
    [
        ("invalid_request", "POST", CHAT, {}),
        ("invalid_api_key", "POST", CHAT, {"authorization": "Bearer wrong"}),
        ("host_not_allowed", "POST", CHAT, {"host": "other.example"}),
        ("origin_not_allowed", "POST", CHAT, {"origin": "https://other.example"}),
        ("route_not_found", "GET", "/v1/absent", {}),
        ("method_not_allowed", "GET", CHAT, {}),
        ("unsupported_encoding", "POST", CHAT, {"content-encoding": "gzip"}),
        ("no_websocket", "GET", "/v1/responses", {"upgrade": "websocket", "connection": "upgrade"}),
    ],
)
def test_a_request_that_is_refused_at_the_door(hostler, code, method, path, headers):
    assert_error(hostler.http.request(method, path, headers=headers), code)


@pytest.mark.parametrize(
    ("code", "rest"),
    [
        ("request_timeout", "content-length: 10\r\n\r\n{"),
        ("request_too_large", f"content-length: {64 * 2**20 + 1}\r\n\r\n"),
        ("headers_too_large", f"x-filler: {'a' * 70_000}\r\n\r\n"),
    ],
    ids=["slow", "large body", "large headers"],
)
def test_a_request_that_is_over_a_limit(hostler, code, rest):
    with socket.create_connection(("127.0.0.1", urlsplit(hostler.url).port), timeout=30) as connection:
        connection.sendall(f"{HEAD}{rest}".encode())
        reply = HTTPResponse(connection)
        reply.begin()
        assert_error(httpx.Response(reply.status, content=reply.read()), code)


@pytest.mark.parametrize(
    ("code", "model"),
    [
        ("model_not_found", "absent"),
        ("model_too_large", "huge"),
        ("model_unavailable", "missing"),
        ("worker_start_failed", "broken"),
    ],
)
def test_a_model_that_cannot_be_served(hostler, code, model):
    assert_error(hostler.chat(model), code)


@pytest.mark.parametrize(
    ("code", "model", "status", "message"),
    [
        ("invalid_request", "m", 400, "no such field"),
        ("context_length_exceeded", "m", 400, "context_length_exceeded"),
        ("unsupported", "m", 501, "not implemented"),
        ("worker_busy", "m", 429, "busy"),
        ("loop_detected", "m", 508, "a ring"),
        ("worker_failed", "m", 500, "out of memory"),
        ("bad_output", "llama", 500, "Failed to parse input at pos 3"),
        ("context_pool_full", "llama", 500, "Context size has been exceeded"),
    ],
)
def test_a_request_that_the_worker_refuses(hostler, code, model, status, message):
    script = {"status": status, "body": {"error": {"message": message}}}
    assert_error(hostler.chat(model, script=script), code)


def test_a_model_that_a_pinned_one_shuts_out(hostler):
    assert hostler.chat("resident").status_code == 200
    assert_error(hostler.chat("shut-out"), "memory_pinned")


def test_a_full_queue_and_then_a_shutdown(lab, later):
    worker = lab.scripted()
    hostler = lab.hostler(max_queue=1, drain_timeout="50ms", models={"m": worker.variant(parallel=1)})
    running = later(hostler.chat, script={"gate": "never opened"})
    wait_until(hostler.in_flight)
    later(hostler.chat)
    wait_until(lambda: hostler.status()["queued"])
    assert_error(hostler.chat(), "queue_full")
    hostler.process.terminate()
    assert_error(running.result(), "shutting_down")


def test_an_error_in_a_stream_is_its_last_event(hostler):
    reply = hostler.chat(stream=True, script={"break_after": 1, "break_by": "error"})
    last_event = reply.text.strip().rpartition("data: ")[2]
    assert json.loads(last_event)["error"]["code"] == "worker_failed"


def test_the_other_dialects_have_their_own_error_shapes(hostler):
    body = {"model": "absent", "messages": HELLO, "max_tokens": 1}
    anthropic = hostler.http.post("/v1/messages", json=body)
    assert anthropic.status_code == 404
    assert anthropic.json()["type"] == "error"
    assert anthropic.json()["error"]["type"] == "not_found_error"
    assert "absent" in anthropic.json()["error"]["message"]
    ollama = hostler.http.post("/api/chat", json=body)
    assert ollama.status_code == 404
    assert "absent" in ollama.json()["error"]
