"""Hangs, and the silences that are none. The sleeps here are the silences under test."""

import os
import signal
import time

import pytest

from support.harness import alive, events_of, text_of, wait_until

pytestmark = pytest.mark.slow

PATIENCE = 0.4
WHOLE = "one two three"
LONG_PROMPT = [{"role": "user", "content": "word " * 200}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def serving(lab, **script):
    worker = lab.scripted(**script)
    hostler = lab.serving(worker, continues=True, stall_timeout=PATIENCE, preload=True)
    return hostler, worker, hostler.ready()[0]["pid"]


@pytest.mark.parametrize("how", ["sleep", "spin", "ping"])
def test_a_hung_worker_is_killed_and_its_reply_resumed(lab, how):
    hostler, _, pid = serving(lab)
    assert text_of(hostler.chat(stream=True, script={"break_after": 1, "break_by": how, "once": "x"})) == WHOLE
    assert not alive(pid)
    hostler.logs("`stall_timeout`")


def test_a_frozen_worker_is_found_out_even_under_a_long_prompt(lab, later):
    hostler, _, pid = serving(lab)
    os.kill(pid, signal.SIGSTOP)
    replies = [later(hostler.chat, messages=LONG_PROMPT, tools=TOOLS, stream=stream) for stream in (True, False)]
    assert [text_of(reply.result()) for reply in replies] == [WHOLE, WHOLE]
    assert not alive(pid)


@pytest.mark.parametrize(
    ("fields", "how"), [({"messages": LONG_PROMPT}, "spin"), ({"tools": TOOLS}, "spin"), ({}, "report")], ids=str
)
def test_a_worker_that_works_in_silence_is_left_alone(lab, fields, how):
    hostler, _, pid = serving(lab)
    assert text_of(hostler.chat(script={"silence": PATIENCE * 4, "silence_by": how}, **fields)) == WHOLE
    assert alive(pid)


def test_a_client_that_does_not_read_is_no_hang(lab):
    hostler, _, pid = serving(lab, words=["x" * 100_000] * 300)
    with hostler.stream() as reply:
        time.sleep(PATIENCE * 4)
        assert hostler.in_flight() == 1
        reply.read()
    assert events_of(reply)[-1] == "[DONE]"
    assert alive(pid)


def test_time_asleep_is_no_hang(lab):
    hostler, worker, pid = serving(lab)
    with hostler.stream(script={"gate": "go", "gate_after": 1}) as reply:
        for each in (hostler.process.pid, pid):
            os.kill(each, signal.SIGSTOP)
        time.sleep(PATIENCE * 4)
        worker.open("go")
        for each in (hostler.process.pid, pid):
            os.kill(each, signal.SIGCONT)
        reply.read()
    assert (text_of(reply), len(worker.seen("request"))) == (WHOLE, 1)


def test_a_frozen_server_loses_its_requests_to_another(lab):
    servers = {name: lab.scripted().run() for name in "ab"}
    variants = [{"server": "a"}, {"server": "b", "model": "other"}]
    servers["b"].follow(models=["other"])
    model = {"variants": variants, "stall_timeout": PATIENCE, "continues": True, "resume": "any_variant"}
    hostler = lab.hostler(models={"m": model}, servers={name: each.url for name, each in servers.items()})
    with hostler.stream(script={"gate": "never", "gate_after": 1, "once": "x"}) as reply:
        servers["a"].process.send_signal(signal.SIGSTOP)
        lab.stack.callback(servers["a"].process.send_signal, signal.SIGCONT)
        reply.read()
    assert text_of(reply) == WHOLE
    assert len(servers["b"].seen("request")) == 1


def test_new_requests_avoid_a_busy_server_that_is_silent_and_gives_no_list(lab):
    box, local = lab.scripted().run(), lab.scripted()
    model = {"variants": [{"server": "box"}, local.variant()], "probe_timeout": PATIENCE}
    hostler = lab.hostler(models={"m": model}, servers={"box": {"url": box.url, "refresh": "20ms"}})
    with hostler.stream(script={"gate": "go", "gate_after": 1}) as reply:
        box.follow(key="so that it gives no list")
        wait_until(lambda: hostler.workers("failing"))
        assert hostler.chat().headers["x-hostler-worker"] == "m-other-0"
        assert not hostler.metric("retries_total")
        box.open("go")
        reply.read()
    assert text_of(reply) == WHOLE


def test_a_server_that_still_answers_may_read_a_long_prompt_in_silence(lab):
    server = lab.scripted().run()
    hostler = lab.hostler(defaults={"stall_timeout": PATIENCE}, servers={"box": server.url})
    assert text_of(hostler.chat(messages=LONG_PROMPT, script={"silence": PATIENCE * 4})) == WHOLE
    wait_until(lambda: len(server.seen("request")) == 1)


@pytest.mark.parametrize("after", [0, 1])
def test_one_stuck_request_goes_on_elsewhere_and_its_neighbour_is_left_alone(lab, after):
    hostler, worker, pid = serving(lab)
    with hostler.stream(script={"words": ["x"], "times": 10_000, "gap": 0.01}) as neighbour:
        script = {"break_after": after, "break_by": "sleep", "once": "x"}
        assert text_of(hostler.chat(stream=True, script=script)) == WHOLE
        hostler.logs("on one request")
        assert (alive(pid), hostler.in_flight(), len(worker.seen("request"))) == (True, 1, 3)
        assert neighbour.status_code == 200


def test_a_client_that_does_not_read_hides_no_hang_of_a_request_that_has_begun(lab):
    hostler, _, pid = serving(lab)
    with hostler.stream(script={"words": ["x" * 100_000], "times": 300}):
        assert text_of(hostler.chat(script={"break_after": 1, "break_by": "sleep", "once": "x"})) == WHOLE
    assert not alive(pid)
