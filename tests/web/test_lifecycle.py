"""Starting, draining and stopping."""

import os
import signal
import socket
from urllib.parse import urlsplit

import pytest

from support import files
from support.harness import alive, events_of, free_port, listening, text_of, wait_until

HOLD = {"gate": "go", "gate_after": 1}


def family(worker):
    """The pids of a scripted worker and of its child."""
    (start,) = worker.seen("start")
    return start["pid"], start["child"]


def test_sigterm_drains_and_leaves_no_child(lab, later):
    worker = lab.scripted(child="leaves")
    hostler = lab.serving(worker, parallel=1)
    running = later(hostler.chat, stream=True, script=HOLD)
    wait_until(hostler.in_flight)
    queued = later(hostler.chat)
    wait_until(lambda: hostler.status()["queued"])
    hostler.process.terminate()
    wait_until(lambda: not listening(urlsplit(hostler.url).port))
    worker.open("go")
    assert text_of(running.result()) == text_of(queued.result()) == "one two three"
    assert hostler.process.wait(20) == 0
    assert not any(map(alive, family(worker)))


def test_a_reply_that_outlasts_the_drain_ends_in_an_error_and_a_stubborn_worker_is_killed(lab):
    worker = lab.scripted(stubborn=True, child="stays")
    hostler = lab.hostler(drain_timeout="50ms", models={"m": worker.variant()})
    with hostler.stream(script=HOLD) as reply:
        hostler.process.terminate()
        reply.read()
    assert events_of(reply)[-1]["error"]["code"] == "shutting_down"
    assert hostler.process.wait(20) == 0
    assert not any(map(alive, family(worker)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_worker_that_is_still_loading_does_not_outlive_hostler(lab, number):
    worker = lab.scripted(status=503, child="stays")
    hostler = lab.serving(worker, preload=True)
    wait_until(lambda: worker.seen("probe"))
    hostler.process.send_signal(number)
    wait_until(lambda: not any(map(alive, family(worker))))


@pytest.mark.parametrize("child", ["stays", "leaves", "daemon"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_killed_hostler_leaves_no_orphans_and_harms_no_other(lab, child, frozen):
    worker = lab.scripted(child=child, stubborn=True)
    others = lab.scripted(child=child)
    hostler = lab.serving(worker)
    other = lab.serving(others)
    assert text_of(hostler.chat()) == text_of(other.chat())
    if frozen:
        os.kill(family(worker)[0], signal.SIGSTOP)
    hostler.process.kill()
    wait_until(lambda: not any(map(alive, family(worker))))
    assert all(map(alive, family(others)))


def test_a_crashed_workers_children_go_with_it(lab):
    worker = lab.scripted(child="daemon")
    lab.serving(worker).chat(script={"break_after": 1, "once": "crash"})
    assert not alive(worker.seen("start")[0]["child"])


def test_a_command_gets_its_port_arguments_and_environment_and_no_shell(lab):
    worker = lab.scripted()
    variant = worker.variant(args=["$(id); *", "${WORD}"], env={"MINE": "on"})
    hostler = lab.hostler(models={"m": variant}, env={"WORD": "two words", "HOSTLER_API_KEY": "k"})
    hostler.chat()
    (start,) = worker.seen("start")
    assert start["argv"][2:] == [start["env"]["PORT"], "$(id); *", "two words"]
    assert start["env"]["MINE"] == "on"
    assert "HOSTLER_API_KEY" not in start["env"]


def test_localhost_is_both_loopback_addresses(lab):
    port = urlsplit(lab.hostler(listen="localhost:0").url).port
    assert listening(port)
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    socket.create_connection(("::1", port)).close()


def test_what_stops_a_launch_is_said_plainly(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another program is using it" in lab.command("serve", "--listen", taken.getsockname()[1]).stderr
    result = lab.command("serve", "missing.gguf", "--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert "missing.gguf doesn't exist" in result.stderr
    assert "No Hostler answers" in lab.command("status", "--url", f"127.0.0.1:{free_port()}").stderr


def test_a_missing_engine_or_file_costs_only_its_own_model(lab):
    source = files.gguf(lab.folder / "model.bin")
    models = {"m": lab.scripted().variant(), "g": {"source": str(source), "engine": "llama-server"}, "gone": "/no/such"}
    hostler = lab.hostler(models=models, env={"PATH": ""})
    assert hostler.chat().status_code == 200
    assert "/no/such doesn't exist" in hostler.chat("gone").json()["error"]["message"]
    refused = hostler.chat("g")
    assert refused.status_code == 503
    assert refused.json()["error"]["message"].endswith(
        ("conda install -c conda-forge llama.cpp", "brew install llama.cpp")
    )
