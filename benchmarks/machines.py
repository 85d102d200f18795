"""Placement on two machines whose speeds differ threefold. Exits 1 if Hostler misses a target.

Each machine is a paced_engine.py, so that the two don't compete for this one's cores. Hostler runs as two paired
Hostlers with default settings, and the clients use the one on the slow machine. The other balancers are in front of
the bare engines. Each of them gets the same warm-up and the same seeded work. Run this with tests/ on PYTHONPATH.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from threading import Lock

import httpx

import proxies
from paced_engine import MODEL, SLOTS
from running import answers, client, conclude, free_port, running
from support import pairs
from support.harness import Lab

SLOWNESS = {"slow": 3, "fast": 1}
AGENT_COUNTS = (3, 6, 12)  # The fast machine has slots to spare, both are needed, and both are full.
TURNS = 6
LOAD_SECONDS = 12

Send = Callable[[list[dict], int], httpx.Response]
"""Sends a chat for so many tokens, and returns the whole reply."""


def engine_command(port: object, machine: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("paced_engine.py")), str(port), str(SLOWNESS[machine])]


def chat(http: httpx.Client, messages: list[dict], tokens: int) -> httpx.Response:
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
    reply = http.post("/v1/chat/completions", json=body).raise_for_status()
    assert reply.text.count(" word") == tokens, reply.text
    return reply


def message(role: str, tokens: int, chance: random.Random) -> dict:
    return {"role": role, "content": " ".join(f"{chance.randrange(16**3):03x}" for _ in range(tokens))}


@contextmanager
def bare_engines() -> Iterator[list[int]]:
    with ExitStack() as stack:
        ports = [free_port() for _ in SLOWNESS]
        for port, machine in zip(ports, SLOWNESS, strict=True):
            stack.enter_context(running(engine_command(port, machine), answers(port, "/health")))
        yield ports


@contextmanager
def paired_hostlers() -> Iterator[Send]:
    models = {name: {MODEL: {"command": engine_command("${PORT}", name), "parallel": SLOTS}} for name in SLOWNESS}
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), echo=False)
        with lab.stack:
            near = lab.hostler(models=models["slow"])
            pairs.pair(pairs.start_host(lab, models=models["fast"]), near, "fast")
            yield partial(chat, near.http)


@contextmanager
def fewest_connections() -> Iterator[Send]:
    """Balances in the client, so that it adds no hop. Ties take turns, as they do in nginx's `least_conn`."""
    with bare_engines() as ports, ExitStack() as stack:
        connections = {stack.enter_context(client(port, keep_alive=True)): 0 for port in ports}
        lock = Lock()

        def send(messages: list[dict], tokens: int) -> httpx.Response:
            with lock:
                http = min(connections, key=connections.get)
                connections[http] = connections.pop(http) + 1
            reply = chat(http, messages, tokens)
            with lock:
                connections[http] -= 1
            return reply

        yield send


@contextmanager
def router(name: str, programs: Path) -> Iterator[Send]:
    with (
        bare_engines() as ports,
        tempfile.TemporaryDirectory() as folder,
        proxies.peer(name, programs.resolve(), Path(folder), *ports) as proxy,
        client(proxy.port, keep_alive=True) as http,
    ):
        yield partial(chat, http)


def agent_mix(send: Send, agents: int, seed: str, turns: int = TURNS) -> float:
    """Runs agents that share a system prompt, read a tool's result each turn, and pause while the tool runs.

    It returns the mean seconds that a request took to finish.
    """
    system = message("system", 2000, random.Random(seed))

    def agent(number: int) -> list[float]:
        chance = random.Random(f"{seed} {number}")
        messages = [system]
        seconds = []
        for _ in range(turns):
            time.sleep(chance.uniform(0, 1.5))
            messages.append(message("user", chance.randint(50, 800), chance))
            tokens = chance.randint(20, 140)
            began = time.monotonic()
            send(messages, tokens)
            seconds.append(time.monotonic() - began)
            messages.append({"role": "assistant", "content": " word" * tokens})
        return seconds

    with ThreadPoolExecutor(agents) as clients:
        return mean(each for seconds in clients.map(agent, range(agents)) for each in seconds)


def tokens_per_second(send: Send) -> float:
    """Keeps twice as many requests open as there are slots, and counts those that end within a window of time."""
    begin = time.monotonic() + 3
    end = begin + LOAD_SECONDS

    def keep_asking(number: int) -> int:
        chance = random.Random(number)
        total = 0
        while time.monotonic() < end:
            tokens = chance.randint(20, 60)
            send([message("user", 100, chance)], tokens)
            total += tokens if begin <= time.monotonic() < end else 0
        return total

    count = 2 * SLOTS * len(SLOWNESS)
    with ThreadPoolExecutor(count) as clients:
        return sum(clients.map(keep_asking, range(count))) / LOAD_SECONDS


def lone_requests_on_fast(send: Send, count: int) -> int:
    chance = random.Random(0)
    replies = [send([message("user", 300, chance)], 30) for _ in range(count)]
    return sum(reply.headers["x-hostler-machine"] == "fast" for reply in replies)


def lone_and_loaded() -> dict[str, bool]:
    with bare_engines() as ports, ExitStack() as stack, ThreadPoolExecutor() as both:
        senders = [partial(chat, stack.enter_context(client(port, keep_alive=True))) for port in ports]
        slow, fast = both.map(tokens_per_second, senders)
    with paired_hostlers() as send:
        on_fast = lone_requests_on_fast(send, 20)
        ours = tokens_per_second(send)
    print(f"tokens/s under load: slow {slow:.0f}, fast {fast:.0f}, Hostler {ours:.0f}")
    share = ours / (slow + fast)
    # From cold, it takes a request to learn the slow machine's speed.
    return {
        f"{on_fast} of the first 20 lone requests go to the faster machine": on_fast >= 19,
        f"{share:.0%} >= 90% of the summed throughput": share >= 0.9,
    }


def agent_mixes(programs: Path, rounds: int) -> dict[str, bool]:
    balancers = {"hostler": paired_hostlers, "fewest connections": fewest_connections}
    balancers |= {name: partial(router, name, programs) for name in proxies.PEERS}
    print(f"mean seconds a request, with {', '.join(map(str, AGENT_COUNTS))} agents")
    seconds = {}
    for name, start in balancers.items():
        with start() as send:
            agent_mix(send, SLOTS * len(SLOWNESS), "warm-up", turns=1)
            seconds[name] = [
                mean(agent_mix(send, agents, f"{agents} {number}") for number in range(rounds))
                for agents in AGENT_COUNTS
            ]
        print(f"{name:20}", *(f"{each:6.2f}" for each in seconds[name]), flush=True)
    targets = {}
    for position, agents in enumerate(AGENT_COUNTS):
        ratios = {name: seconds["hostler"][position] / seconds[name][position] for name in balancers}
        ratio = ratios["fewest connections"]
        targets[f"{agents} agents: {ratio:.2f} <= 0.7 times fewest connections"] = ratio <= 0.7
        targets |= {f"{agents} agents: {ratios[name]:.2f} < 1 times {name}": ratios[name] < 1 for name in proxies.PEERS}
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that holds smg and vllm-router")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    conclude(lone_and_loaded() | agent_mixes(arguments.peers, arguments.rounds))


if __name__ == "__main__":
    main()
