"""Workers that are slow to start, crash, hang or fail."""

import os
import signal
import sys

from support.harness import alive, text_of, wait_until

QUICK = {"probe_interval": "20ms", "probe_timeout": "200ms"}


def pid_of(hostler):
    return next((worker["pid"] for worker in hostler.workers("ready")), None)


def test_a_worker_is_ready_only_after_a_token_and_cold_requests_share_its_load(lab, later):
    worker = lab.scripted(status=503)  # its health route says yes all along
    hostler = lab.serving(worker, replicas=2)
    assert hostler.workers() == []
    replies = [later(hostler.chat) for _ in range(4)]
    wait_until(lambda: hostler.status()["queued"] == 4 and len(worker.seen("probe")) > 2)
    assert [each["state"] for each in hostler.workers()] == ["starting"]
    assert worker.seen("request") == []
    worker.follow()
    assert [text_of(reply.result()) for reply in replies] == ["one two three"] * 4
    assert len(worker.seen("start")) == 1


def test_a_command_that_only_embeds_gets_ready(lab):
    hostler = lab.serving(lab.scripted(only="/embeddings"), replicas=3)
    assert hostler.http.post("/v1/embeddings", json={"model": "m", "input": "x"}).status_code == 200
    assert hostler.chat().json()["error"]["code"] == "unsupported"
    assert len(hostler.workers()) == 1  # its replicas would say the same


def test_a_worker_that_never_produces_a_token_is_given_up(lab):
    worker = lab.scripted(words=[])
    reply = lab.serving(worker, start_timeout="500ms").chat()
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "worker_start_failed")
    assert worker.seen("probe")
    assert not alive(worker.seen("start")[0]["pid"])


def test_a_failed_start_fails_its_waiters_with_its_last_lines_and_is_tried_again_later(lab, later):
    worker = lab.scripted(fail_at_start="tensor 'x' has the wrong shape")
    hostler = lab.serving(worker)
    for reply in [later(hostler.chat) for _ in range(3)]:
        assert reply.result().status_code == 503
        assert "retry-after" in reply.result().headers
        assert "exited with status 1" in reply.result().text
        assert "tensor 'x' has the wrong shape" in reply.result().text
    assert hostler.metric("worker_up", model="m") == 0
    worker.follow()
    wait_until(lambda: hostler.chat().status_code == 200)
    assert hostler.metric("worker_up", model="m") == 1


def test_a_variant_that_will_not_start_yields_to_the_next_unless_it_is_pinned(lab):
    broken, sound = lab.scripted(fail_at_start="no"), lab.scripted()
    variants = [broken.variant(format="mlx"), sound.variant(format="gguf")]
    hostler = lab.hostler(models={"m": {"prefer": ["mlx"], "variants": variants}})
    assert hostler.chat().headers["x-hostler-format"] == "gguf"
    assert broken.seen("start")
    assert hostler.chat("m:mlx").status_code == 503
    assert hostler.chat(script={"status": 429}).status_code == 429  # the other's start error doesn't hide it


def test_a_crashed_worker_restarts_by_itself(lab):
    hostler = lab.serving(lab.scripted(), preload=True)
    first = wait_until(lambda: pid_of(hostler))
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: pid_of(hostler) not in (None, first))
    assert hostler.metric("worker_starts_total") == 2


def test_a_request_whose_worker_dies_is_served_by_the_restarted_one(lab):
    hostler = lab.serving(lab.scripted())
    assert text_of(hostler.chat(stream=True, script={"break_after": 0, "once": "a"})) == "one two three"
    assert hostler.metric("retries_total", model="m") == 1


def test_a_request_that_keeps_killing_workers_is_given_up_and_restarts_back_off(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker)
    assert hostler.chat(script={"break_after": 1}).status_code == 502
    assert len(worker.seen("request")) == 3
    assert hostler.metric("queue_seconds_sum") > 1  # the second restart had to wait


def test_an_idle_worker_that_hangs_is_replaced(lab):
    hostler = lab.serving(lab.scripted(), preload=True, **QUICK)
    first = wait_until(lambda: pid_of(hostler))
    os.kill(first, signal.SIGSTOP)
    wait_until(lambda: pid_of(hostler) not in (None, first))
    assert not alive(first)


def test_a_busy_worker_is_not_killed_for_a_slow_probe(lab):
    worker, idle = lab.scripted(), lab.scripted()
    hostler = lab.hostler(defaults=QUICK, models={"m": worker.variant(), "clock": idle.variant(preload=True)})
    with hostler.stream(script={"gate": "go", "gate_after": 1}) as reply:
        worker.follow(health="hang", gate="never")
        # Another request fails, so the worker is asked for a token while it is busy, and doesn't give one.
        probes = len(worker.seen("probe"))
        assert hostler.chat(script={"status": 503}).status_code == 502
        assert len(worker.seen("probe")) == probes + 1
        ticks = len(idle.seen("get"))
        wait_until(lambda: len(idle.seen("get")) > ticks + 20)
        worker.open("go")
        assert reply.read().endswith(b"[DONE]\n\n")
        assert len(worker.seen("start")) == 1


def test_a_worker_whose_health_route_lies_is_replaced_when_a_request_fails(lab, later):
    worker = lab.scripted()
    hostler = lab.serving(worker, preload=True)
    first = wait_until(lambda: pid_of(hostler))
    worker.follow(status=500)
    reply = later(hostler.chat)
    wait_until(lambda: not alive(first))
    worker.follow()
    assert text_of(reply.result()) == "one two three"


def test_a_failing_worker_leaves_the_rotation_and_is_let_back_by_trial(lab):
    bad, good = lab.scripted(status=500).run(), lab.scripted().run()
    hostler = lab.hostler(servers={"bad": bad.url, "good": good.url})
    while not hostler.workers("failing"):
        assert hostler.chat().headers["x-hostler-worker"] == "m@good"
    assert len(bad.seen("request")) == 3
    assert hostler.metric("worker_up", worker="m@bad") == 0
    bad.follow()
    wait_until(lambda: hostler.chat().headers["x-hostler-worker"] == "m@bad")
    assert len(hostler.workers("ready")) == 2


def test_bad_requests_cannot_lock_everyone_out_of_the_only_worker(lab):
    worker = lab.scripted()
    hostler = lab.serving(worker)
    assert [hostler.chat(script={"status": 503}).status_code for _ in range(4)] == [502] * 4
    assert hostler.workers("failing")
    assert hostler.chat().status_code == 200
    assert hostler.workers("ready")
    assert len(worker.seen("start")) == 1


def test_an_idle_worker_is_unloaded_and_a_pinned_one_is_not(lab):
    worker = lab.scripted()
    models = {"m": worker.variant(), "kept": worker.variant(pinned=True)}
    hostler = lab.hostler(defaults={"idle_unload": "100ms"}, models=models)
    assert hostler.chat("kept").status_code == hostler.chat().status_code == 200
    wait_until(lambda: [each["model"] for each in hostler.workers()] == ["kept"])


def test_a_running_worker_outlives_its_programs_file(lab):
    program = lab.folder / "python"
    program.symlink_to(sys.executable)
    hostler = lab.hostler(models={"m": {"command": [str(program), *lab.scripted().command()[1:]]}})
    assert hostler.chat().status_code == 200
    program.unlink()
    assert [hostler.chat(name).status_code for name in ("typo", "m")] == [404, 200]
