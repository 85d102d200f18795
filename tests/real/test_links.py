"""Two machines with real engines, in network namespaces of their own, over a link that is slow or cut."""

import json
import shutil
import subprocess

import pytest

from support import pairs, parrot, real
from support.harness import events_of, listening, stop, text_of, wait_until
from support.network import Namespace, Wire

pytestmark = pytest.mark.engines

COUNTING = {"max_tokens": 1000, "logit_bias": parrot.take("count forever"), "temperature": 0}
COUNTING["stream_options"] = {"include_usage": True}


@pytest.fixture
def network(lab):
    """The near and the far namespace, and the wire between them. The test runs in the near one."""
    near, far = Namespace(lab.stack), Namespace(lab.stack)
    wire = Wire(lab.stack, near, far, delay=0.02)
    with near.entered():
        yield far, wire


def on_llama_server(**settings):
    return real.parrot_variant("llama-server", args=real.ON_ONE_THREAD["llama-server"], context=8192, **settings)


def stream_with_fault(hostler, fault, **fields):
    """Streams a reply, and causes the fault once it has begun. It returns the machine that began it, and its events."""
    with hostler.stream(**fields) as reply:
        lines = filter(lambda line: line.startswith("data: "), reply.iter_lines())
        events = [next(lines) for _ in range(10)]
        fault()
        events += lines
    assert events.pop() == "data: [DONE]", events[-1]
    return reply.headers["x-hostler-machine"], [json.loads(event.removeprefix("data: ")) for event in events]


def summary(events):
    deltas = [event["choices"][0]["delta"] for event in events if event["choices"]]
    return "".join(delta.get("content") or "" for delta in deltas), events[-1]["usage"]["completion_tokens"]


def test_a_paired_machine_over_a_cut_link_and_a_new_address(lab, network):
    far, wire = network
    spare = real.parrot_variant("mlx-lm", context=8192)
    guest = lab.hostler(models={"m": {"variants": [spare], "prefer": "gguf"}})
    with far.entered():
        host = lab.machine().hostler(models={"m": on_llama_server(speculate="off", parallel=2)})
        token = pairs.token_of(host)
    assert pairs.command(guest, "join", token, "--name", "box").returncode == 0
    secret = [{"role": "user", "content": "for your eyes only"}]
    assert text_of(guest.chat("m:llama-server", messages=secret)) == parrot.ANSWER
    assert guest.chat("m:q8_0", grammar='root ::= "a"').headers["x-hostler-machine"] == "box"
    assert wire.seen
    assert not any(words in wire.seen for words in (b"your eyes", b"Bearer", b"One two"))

    unbroken = summary(events_of(guest.chat("m:box", stream=True, **COUNTING))[:-1])
    began_on, events = stream_with_fault(guest, lambda: setattr(wire, "is_cut", True), **COUNTING)
    assert (began_on, summary(events)) == ("box", unbroken)
    assert guest.http.get("/hostler/requests").json()["requests"][-1]["machine"] == "local"

    far.move_to("10.77.0.99")
    wire.is_cut = False
    wait_until(lambda: pairs.problem_of(guest) is None)
    assert text_of(guest.chat("m:box")) == parrot.ANSWER
    guest = pairs.restart(guest)
    assert "10.77.0.99" in pairs.command(guest, "pair", "--list").stdout


def test_a_model_split_by_rpc_survives_its_node(lab, network):
    far, wire = network
    wire.delay = 0
    program = shutil.which("ggml-rpc-server") or real.lacking("ggml-rpc-server is not on PATH. .ci/run builds it")

    def start_node():
        with far.entered():
            command = [program, "--host", "10.77.0.2", "--port", "50052", "--threads", "1"]
            node = subprocess.Popen(command, env=lab.env, stdout=subprocess.DEVNULL)
        lab.stack.callback(stop, node)
        with far.entered():
            wait_until(lambda: listening(50052, "10.77.0.2"))
        return node

    def kill_node():
        node.kill()
        node.wait()

    def replace_node():
        """Holds the link meanwhile, so that the new node is there by the time that the engine misses the old one."""
        nonlocal node
        wire.is_cut = True
        kill_node()
        node = start_node()
        wire.is_cut = False

    node = start_node()
    variant = on_llama_server(memory="1GiB")
    careless = variant | {"args": ["--rpc", "10.77.0.2:50052"]}
    variant["args"] = [*variant["args"], "--rpc", "10.77.0.2:50052", "--device", "RPC0"]
    hostler = lab.hostler(models={"m": variant, "careless": careless})
    unbroken = summary(events_of(hostler.chat(stream=True, **COUNTING))[:-1])
    assert len(wire.seen) > 10**6
    _, events = stream_with_fault(hostler, replace_node, **COUNTING)
    assert summary(events) == unbroken
    assert hostler.metric("resumes_total") == 1

    with hostler.stream(**COUNTING) as reply:
        lines = filter(None, reply.iter_lines())
        next(lines)
        kill_node()
        assert "worker_failed" in list(lines)[-1]
    assert "Failed to connect to 10.77.0.2:50052" in hostler.chat().text
    assert not hostler.workers("ready")
    start_node()
    wait_until(lambda: hostler.chat().is_success)
    assert text_of(hostler.chat()) == parrot.ANSWER
    assert hostler.whole_log().count("name the devices after `--rpc`") == 1
