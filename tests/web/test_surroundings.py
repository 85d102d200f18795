"""Hostler serves on when its log can't be written or its descriptors run out, and says how each worker ended."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from support.harness import HELLO, HOSTLER, alive, client, config_text, free_port, listening, stop, text_of, wait_until
from support.wire import connect

WHOLE = "one two three"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux changes a running process's limits")


def metric(http, name):
    return next(float(line.split()[-1]) for line in http.get("/metrics").text.split("\n") if line.startswith(name))


@pytest.mark.parametrize("stderr", ["unread", "unread and non-blocking", "broken", "closed", "full"])
def test_it_serves_whatever_standard_error_does(lab, stderr):
    if stderr == "full" and not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("there is no /dev/full")
    port = free_port()
    config = lab.folder / "config.yaml"
    config.write_text(config_text(listen=f"127.0.0.1:{port}", models={"m": lab.scripted().variant()}))
    reading, writing = os.pipe()
    os.set_blocking(writing, stderr != "unread and non-blocking")
    redirection = {"closed": "<&- >&- 2>&-", "full": ">/dev/full 2>&1"}.get(stderr, "")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *HOSTLER, "serve", "--config", config]
    process = subprocess.Popen(command, stdout=writing, stderr=writing, env=lab.env)
    os.close(writing)
    pipe = lab.stack.enter_context(os.fdopen(reading, "rb"))
    lab.stack.callback(stop, process)
    if stderr == "broken":
        pipe.close()
    wait_until(lambda: listening(port))
    http = lab.stack.enter_context(client(base_url=f"http://127.0.0.1:{port}"))

    # Each of these is refused, and logged. They are sent without waiting, so that the queue is soon full.
    refused = b"POST /v1/completions HTTP/1.1\r\ncontent-length: 0\r\n\r\n"
    while not metric(http, "hostler_log_lines_dropped_total"):
        with connect(type("Hostler", (), {"url": str(http.base_url)}), refused * 500) as connection:
            received = b""
            while received.count(b"HTTP/1.1 400") < 500:
                received += connection.recv(2**20)
    assert text_of(http.post("/v1/chat/completions", json={"model": "m", "messages": HELLO})) == WHOLE

    if stderr == "unread":
        assert any(b"lines were dropped" in line for line in pipe)
    process.terminate()
    assert process.wait(20) == 0


def without_descriptors(hostler):
    """Lets Hostler open nothing until the block ends. Its open connections go on."""
    process = psutil.Process(hostler.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    stack = ExitStack()
    process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    stack.callback(process.rlimit, resource.RLIMIT_NOFILE, limits)
    return stack


@on_linux
def test_workers_and_servers_keep_their_standing_while_descriptors_run_out(lab):
    worker = lab.scripted()
    server = lab.scripted(models=["far"]).run()
    hostler = lab.hostler(
        models={"m": worker.variant(preload=True, probe_interval="10ms")},
        servers={"box": {"url": server.url, "refresh": "10ms"}},
    )
    before = hostler.ready(2)
    with without_descriptors(hostler):
        hostler.process.send_signal(signal.SIGHUP)
        for _ in range(100):
            assert hostler.chat("far").json()["error"]["code"] == "overloaded"
            # The connection of its first probe may still be open.
            assert hostler.chat().status_code in (200, 503)
            assert hostler.model_names() == ["m", "far"]
        assert hostler.workers() == before
    assert [text_of(hostler.chat(model)) for model in ("m", "far")] == [WHOLE, WHOLE]
    assert len(worker.seen("start")) == 1
    hostler.logs("the config was reloaded")


@on_linux
def test_a_worker_is_stopped_with_its_children_while_descriptors_run_out(lab):
    worker = lab.scripted(child="daemon")
    hostler = lab.serving(worker, preload=True)
    hostler.ready()
    (start,) = worker.seen("start")
    with without_descriptors(hostler):
        assert hostler.http.post("/hostler/unload", json={"model": "m"}).status_code == 200
        assert not alive(start["pid"])
        wait_until(lambda: not alive(start["child"]))
    assert hostler.metric("worker_exits_total", reason="unloaded") == 1


@on_linux
def test_clients_cannot_take_the_descriptors_that_requests_need(lab):
    hostler = lab.serving(lab.scripted())
    hostler.status()
    psutil.Process(hostler.process.pid).rlimit(resource.RLIMIT_NOFILE, (100, 100))
    for _ in range(39):
        lab.stack.enter_context(connect(hostler))
    with client() as one_too_many:
        reply = one_too_many.post(f"{hostler.url}/v1/chat/completions", json={"model": "m", "messages": HELLO})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "overloaded")
    flood = [lab.stack.enter_context(connect(hostler)) for _ in range(200)]
    assert flood[-1].recv(1) == b""
    assert text_of(hostler.chat()) == WHOLE


def test_each_way_that_a_worker_ends_is_counted_and_logged_as_what_it_was(lab, later):
    worker = lab.scripted()
    sized = worker.variant(memory="1GiB", stall_timeout=0.4)
    models = {
        "m": sized,
        "other": sized,
        "idler": worker.variant(idle_unload="10ms"),
        "broken": lab.scripted(fail_at_start="no").variant(),
    }
    hostler = lab.hostler(models=models, memory="1GiB")

    def ended(model, reason, count=1):
        wait_until(lambda: hostler.metric("worker_exits_total", model=model, reason=reason) == count)

    hostler.chat("idler")
    ended("idler", "idle")
    hostler.chat("broken")
    ended("broken", "start_failed", 2)
    hostler.chat("other")
    hostler.chat(script={"break_after": 0, "once": "a"})
    ended("other", "evicted")
    ended("m", "crashed")
    hostler.chat(script={"break_after": 0, "break_by": "sleep", "once": "b"})
    ended("m", "hung")
    hostler.http.post("/hostler/unload", json={"model": "m"})
    ended("m", "unloaded")
    hostler.chat()
    worker.follow(status=503)
    reply = later(hostler.chat)
    ended("m", "unhealthy")
    worker.follow()
    reply.result()
    hostler.chat("other")
    hostler.reconfigure(models={"m": sized}, memory="1GiB")
    ended("other", "reconfigured")
    hostler.chat()
    log = hostler.whole_log()
    for reason in ("idle", "evicted", "crashed", "hung", "unloaded", "unhealthy", "reconfigured", "shutdown"):
        assert f"({reason})\n" in log


def test_a_worker_that_is_killed_while_it_loads_gets_one_more_try(lab, later):
    worker = lab.scripted(status=503)
    hostler = lab.serving(worker)
    replies = [later(hostler.chat) for _ in range(3)]
    wait_until(lambda: worker.seen("probe") and hostler.status()["queued"] == 3)
    os.kill(worker.seen("start")[0]["pid"], signal.SIGKILL)
    worker.follow()
    assert [text_of(reply.result()) for reply in replies] == [WHOLE] * 3
    assert len(worker.seen("start")) == 2


@pytest.mark.parametrize("route", ["/hostler/load", "/api/generate"])
def test_a_load_that_a_shutdown_ends_says_so(lab, later, route):
    hostler = lab.hostler(models={"m": lab.scripted(status=503).variant()}, drain_timeout=0)
    reply = later(hostler.http.post, route, json={"model": "m"})
    wait_until(lambda: hostler.workers("starting"))
    hostler.process.terminate()
    assert reply.result().status_code == 503
    assert "shut down" in reply.result().text


def test_a_program_that_has_been_deleted_is_unavailable(lab):
    program = lab.folder / "server"
    program.symlink_to(sys.executable)
    hostler = lab.hostler(models={"m": {"command": [str(program), "${PORT}"]}})
    program.unlink()
    assert hostler.chat().json()["error"]["code"] == "model_unavailable"


@pytest.mark.parametrize(
    "mistake",
    [
        "servers: {a: {url: 'http://127.0.0.1:9', hunter2}}",
        "servers: {a: 'http://127.0.0.1:9', hunter2}",
        "servers: {a: {url: 'http://127.0.0.1:9', sk-hunter2: true}}",
        "servers: {a: {url: 'http://127.0.0.1:9', format: sk-Hunter2}}",
        "servers:\n  a:\n    url: http://127.0.0.1:9\n    refresh: ${BOX_TOKEN}",
        "max_queue: hunter2hunter2hunter2hunter2",
        "max_queue: in-use-hunter2",
    ],
)
def test_a_misplaced_key_is_in_neither_the_log_nor_the_status(lab, mistake):
    hostler = lab.hostler(api_keys=["in-use-hunter2"], env={"BOX_TOKEN": "my hunter2"})
    hostler.config.write_text(f"{hostler.config.read_text()}{mistake}\n")
    hostler.process.send_signal(signal.SIGHUP)
    hostler.logs("was not reloaded")
    problem = hostler.status()["config_problem"]
    assert f"{hostler.config}:" in problem
    assert "hunter2" not in (hostler.whole_log() + problem).lower()
