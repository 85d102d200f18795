"""One Hostler attached to another by hand, with what the other's feed tells it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import pairs
from support.harness import events_of, text_of, wait_until

WHOLE = "one two three"
GATED = {"gate": "go", "gate_after": 1, "once": "x"}


def attached(lab, far, local=None, **model):
    """A Hostler whose model `m` is on `far`, and also here if there is a local worker."""
    variants = [{"server": "box"}, *([local.variant(continues=True)] if local else [])]
    return lab.hostler(servers={"box": far.url}, models={"m": {"variants": variants, "resume": "any_variant", **model}})


def machine_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers["x-hostler-machine"]


def test_a_request_goes_round_the_far_machines_other_client(lab):
    worker = lab.scripted()
    far = lab.serving(worker, parallel=1, format="gguf")
    near = attached(lab, far, lab.scripted(), prefer="gguf")
    assert machine_of(near.chat()) == "box"
    with far.stream(script=GATED):
        wait_until(lambda: near.status()["machines"][1]["other_clients"] == 1)
        assert machine_of(near.chat()) == "local"
        worker.open("go")
    wait_until(lambda: near.status()["machines"][1]["other_clients"] == 0)
    # Neither that nor a request for the local variant by name draws the traffic away.
    assert machine_of(near.chat("m:local")) == "local"
    assert machine_of(near.chat()) == "box"
    record = near.http.get("/hostler/requests").json()["requests"][-1]
    assert (record["machine"], list(record["predicted_seconds"])) == ("box", list(record["seconds"]))


def test_a_burst_is_shared_between_the_machines(lab, later):
    far = lab.serving(lab.scripted(gap=0.05), format="gguf", parallel=2)
    near = attached(lab, far, lab.scripted(gap=0.05), prefer="gguf")
    replies = [later(near.chat) for _ in range(12)]
    assert {machine_of(reply.result()) for reply in replies} == {"box", "local"}


def test_a_far_load_or_prefill_is_no_silence_and_needs_no_setting(lab, later):
    worker = lab.scripted(status=503)
    near = attached(lab, lab.serving(worker), stall_timeout="3s")
    reply = later(near.chat, script={"silence": 4})
    wait_until(lambda: len(worker.seen("probe")) > 10)
    worker.follow()
    assert text_of(reply.result()) == WHOLE
    assert not near.metric("retries_total")
    seconds = near.http.get("/hostler/requests").json()["requests"][-1]["seconds"]
    assert seconds["load"] > 0
    assert seconds["prefill"] > 0


def test_a_silent_machine_loses_the_requests_that_can_move_and_keeps_the_others(lab):
    worker = lab.scripted()
    far = lab.serving(worker, format="gguf", continues=True)
    near = attached(lab, far, lab.scripted(), prefer="gguf")
    gated = {"gate": "go", "gate_after": 1}
    with near.stream(script=GATED) as movable, near.stream("m:box", script=gated) as pinned:
        far.process.send_signal(signal.SIGSTOP)
        lab.stack.callback(far.process.send_signal, signal.SIGCONT)
        movable.read()
        assert (text_of(movable), events_of(movable)[-1]) == (WHOLE, "[DONE]")
        assert machine_of(near.chat()) == "local"
        assert "gone silent" in near.chat("m:box").json()["error"]["message"]
        worker.open("go")
        far.process.send_signal(signal.SIGCONT)
        pinned.read()
    assert (text_of(pinned), near.metric("resumes_total")) == (WHOLE, 1)
    wait_until(lambda: pairs.problem_of(near) is None)
    assert machine_of(near.chat()) == "box"


def test_the_far_machine_finishes_a_local_reply_without_being_said_to_continue(lab):
    far = lab.serving(lab.scripted(), continues=True)
    variants = [lab.scripted(break_after=1, break_by="close").variant(format="mlx"), {"server": "box"}]
    model = {"variants": variants, "prefer": "mlx", "resume": "any_variant"}
    near = lab.hostler(servers={"box": far.url}, models={"m": model})
    assert text_of(near.chat(stream=True)) == WHOLE
    assert near.http.get("/hostler/requests").json()["requests"][-1]["machine"] == "box"


def test_a_request_is_forwarded_once_at_most(lab):
    third = lab.hostler(models={"m": lab.scripted().variant(), "furthest": lab.scripted().variant()})
    second = attached(lab, third, lab.scripted())
    first = lab.hostler(servers={"middle": second.url})
    assert (second.model_names(), first.model_names()) == (["m", "furthest"], ["m"])
    assert text_of(first.chat()) == WHOLE
    assert not third.metric("requests_total")
    forwarded = second.http.post(
        "/v1/completions", json={"model": "furthest", "prompt": "a"}, headers={"via": f"1.1 hostler-{'0' * 16}"}
    )
    assert "forwarded only once" in forwarded.text


def test_the_far_disk_is_searched_only_when_a_client_asks(lab):
    folder = lab.folder / "models"
    folder.mkdir()
    far = lab.hostler(models={"m": lab.scripted().variant()})
    near = lab.hostler(servers={"box": {"url": far.url, "refresh": "10ms"}})
    lists = lab.scripted(owned_by="other").run()
    near.reconfigure(
        servers={"box": {"url": far.url, "refresh": "10ms"}, "clock": {"url": lists.url, "refresh": "10ms"}}
    )
    program = folder / "late"
    far.reconfigure(models={"late": {"command": [str(program), *lab.scripted().command()[1:]]}})
    program.symlink_to(sys.executable)
    polls = len(lists.seen("get"))
    wait_until(lambda: len(lists.seen("get")) > polls + 30)
    assert far.status()["models"][0]["variants"][0]["problem"]
    assert text_of(near.chat("late")) == WHOLE


@pytest.fixture
def released(lab):
    """A Lab whose Hostler is the first release."""
    other = lab.machine()
    archive = subprocess.run(["git", "archive", "97d343e"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the project doesn't have its history")
    subprocess.run(["tar", "x"], cwd=other.folder, input=archive.stdout, check=True)
    other.env["PYTHONPATH"] = os.pathsep.join(str(other.folder / name) for name in ("proxy", "backends"))
    return other


def test_the_first_release_works_on_either_side(lab, released):
    models = {"m": [lab.scripted().variant(format=kind) for kind in ("gguf", "mlx")]}
    old = released.hostler(models=models)
    assert "machines" not in old.status()
    new = lab.hostler(models=models)
    for near in (lab.hostler(servers={"box": old.url}), released.hostler(servers={"box": new.url})):
        for kind in ("gguf", "mlx"):
            reply = near.chat(f"m:{kind}", stream=True)
            assert (text_of(reply), reply.headers["x-hostler-format"]) == (WHOLE, kind)
