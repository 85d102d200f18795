"""Sends mixed requests while scripted workers are killed, frozen and slowed, clients leave and the config changes.

Exits 1 unless every resumable reply is exact, every other one is exact or a clear error, and nothing is left over.
Run it with tests/ on PYTHONPATH. The seed fixes the requests and the order of faults, but not how they interleave.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from running import conclude
from support.harness import HELLO, Lab, config_text, events_of, wait_until

MODELS = ("a", "b")
REPLICAS = 2

# What the scripted workers answer.
WORDS = [f" w{number}" for number in range(40)]
PROMPT_TOKENS = 7
EMBEDDING = [0.5, 0.25]

# The kinds of request, with their shares in percent. A constrained reply is the only kind that can't be resumed.
KINDS = {"stream": 40, "whole": 25, "constrained": 10, "embedding": 10, "leaves": 15}
FAULTS = ("kill", "kill", "freeze", "slow", "reload")

STALL_SECONDS = 2
HANG_SECONDS = 60
MAX_MEMORY_GROWTH = 1.05  # resident memory at the end, against that after the first quarter of the requests


@dataclass(frozen=True)
class Request:
    """One planned request."""

    kind: str
    model: str
    max_tokens: int
    leave_after_seconds: float  # used only by the kind "leaves"

    @property
    def streams(self) -> bool:
        if self.kind == "leaves":
            return self.max_tokens % 2 == 0  # Half of the clients that leave are streaming.
        return self.kind != "whole"


class Chaos:
    """A Hostler with scripted workers, the requests to send it, and the tally of what happened."""

    def __init__(self, lab: Lab, seed: int, requests: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.wrong_replies: list[str] = []
        self.rss_after_a_quarter = 0
        self._random = random.Random(seed)
        self._total = requests
        self._unsent = iter([self._random_request() for _ in range(requests)])
        # The requests in flight, counted by the number of faults that had happened when they were sent.
        self._in_flight: Counter[int] = Counter()
        self.workers = {model: lab.scripted(words=WORDS, quiet=True, gap=0.002) for model in MODELS}
        self.hostler = lab.hostler(**self._config(0))
        self.process = psutil.Process(self.hostler.process.pid)

    async def run(self, clients: int) -> None:
        """Sends all the requests, and injects faults until the last one has ended."""
        faults = asyncio.create_task(self._inject_faults())
        await asyncio.gather(*(self._run_client() for _ in range(clients)))
        if faults.done():
            faults.result()  # It ends only by failing, so this raises its exception.
        faults.cancel()

    def resources(self) -> dict:
        """Counts what Hostler holds, all of which must be the same after the run as before it."""
        status = self.hostler.status()
        states = [worker["state"] for worker in status["workers"]]
        return {
            "in flight": sum(worker["in_flight"] for worker in status["workers"]) + status["queued"],
            "ready workers": states.count("ready"),
            "reserved bytes": status["memory"]["reserved_bytes"],
            "tasks": status["tasks"],
            "descriptors": self.process.num_fds(),
            "children": len(self.process.children(recursive=True)),
        }

    def replace_workers(self, version: int) -> None:
        """Has Hostler replace every worker, and waits for the new ones.

        Resources are counted with new workers, because Hostler keeps idle connections open to those that it has used.
        """
        config = self._config(0)
        config["defaults"]["args"] = [str(version)]
        self.hostler.reconfigure(**config)
        all_ready = ["ready"] * len(MODELS) * REPLICAS
        wait_until(lambda: [worker["state"] for worker in self.hostler.workers()] == all_ready, HANG_SECONDS)

    def _config(self, version: int) -> dict:
        """Makes the config. A new version replaces the workers of model "a", and keeps those of "b"."""
        defaults = {
            "replicas": REPLICAS,
            "parallel": 8,
            "preload": True,
            "pinned": True,
            "continues": True,
            "memory": "100MiB",
            "stall_timeout": STALL_SECONDS,
        }
        models = {
            "a": self.workers["a"].variant(env={"VERSION": str(version)}),
            "b": self.workers["b"].variant(env={"VERSION": "0"}),
        }
        return {"memory": "1GiB", "defaults": defaults, "models": models}

    def _random_request(self) -> Request:
        (kind,) = self._random.choices(list(KINDS), weights=list(KINDS.values()))
        return Request(
            kind=kind,
            model=self._random.choice(MODELS),
            max_tokens=self._random.randint(1, 50),
            leave_after_seconds=self._random.uniform(0, 0.3),
        )

    async def _run_client(self) -> None:
        """Sends one request after another, until none is left."""
        async with httpx.AsyncClient(base_url=self.hostler.url, timeout=None, trust_env=False, verify=False) as http:
            for request in self._unsent:
                faults_so_far = self.faults.total()
                self._in_flight[faults_so_far] += 1
                outcome = await self._send(http, request)
                self._in_flight[faults_so_far] -= 1
                self.outcomes[outcome] += 1
                if self.outcomes.total() == self._total // 4:
                    self.rss_after_a_quarter = self.process.memory_info().rss

    async def _send(self, http: httpx.AsyncClient, request: Request) -> str:
        """Sends a request, and returns its outcome. Those that fail the run are in capitals."""
        leaves = request.kind == "leaves"
        try:
            async with asyncio.timeout(request.leave_after_seconds if leaves else HANG_SECONDS):
                reply = await post(http, request)
        except TimeoutError:
            return "left" if leaves else "HUNG"
        outcome = judge(request, reply)
        if outcome == "WRONG":
            self.wrong_replies.append(f"{reply.status_code} {reply.text[-400:]}")
        return outcome

    async def _inject_faults(self) -> None:
        """Injects faults for ever.

        A request has three tries, so it may meet at most two faults. A fault therefore waits for every request that
        was sent before the previous fault.
        """
        while True:
            for fault in self._random.sample(FAULTS, len(FAULTS)):
                await asyncio.sleep(self._random.uniform(0.1, 0.5))
                while self._has_requests_from_before_the_last_fault():
                    await asyncio.sleep(0.01)
                await self._inject(fault)

    def _has_requests_from_before_the_last_fault(self) -> bool:
        return any(self._in_flight[faults_so_far] for faults_so_far in range(self.faults.total()))

    async def _inject(self, fault: str) -> None:
        # Every fault draws exactly one number, so that the seed fixes the later faults however many workers are ready.
        draw = self._random.random()
        pids = await self._wait_for_ready_workers()
        if fault == "reload":
            self.hostler.config.write_text(config_text(**self._config(self.faults.total() + 1)))
            self.hostler.process.send_signal(signal.SIGHUP)
        elif fault == "slow":
            model = "b" if draw < 0.5 else "a"
            self.workers[model].follow(words=WORDS, quiet=True, gap=draw / 100)
        else:
            victim = pids[int(draw * len(pids))]
            with suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        self.faults[fault] += 1

    async def _wait_for_ready_workers(self) -> list[int]:
        """Waits until at least one worker is ready, and returns the process ids of those that are."""
        while True:
            workers = await asyncio.to_thread(self.hostler.workers, "ready")
            if workers:
                return [worker["pid"] for worker in workers]
            await asyncio.sleep(0.05)


async def post(http: httpx.AsyncClient, request: Request) -> httpx.Response:
    if request.kind == "embedding":
        return await http.post("/v1/embeddings", json={"model": request.model, "input": "x"})
    body = {
        "model": request.model,
        "messages": HELLO,
        "max_tokens": request.max_tokens,
        "stream": request.streams,
        "stream_options": {"include_usage": True},
    }
    if request.kind == "constrained":
        body["response_format"] = {"type": "json_object"}
    return await http.post("/v1/chat/completions", json=body)


def judge(request: Request, reply: httpx.Response) -> str:
    """Returns "exact", "clear error" for a constrained reply that broke off and says why, or "WRONG"."""
    if not reply.is_success:
        return "WRONG"
    if request.kind == "embedding":
        return "exact" if reply.json()["data"][0]["embedding"] == EMBEDDING else "WRONG"
    if not request.streams:
        return "exact" if is_exact(request, [reply.json()]) else "WRONG"
    *events, last = events_of(reply)
    if last == "[DONE]":
        return "exact" if is_exact(request, events) else "WRONG"
    says_why = "constrained" in last.get("error", {}).get("message", "")
    right_so_far = "".join(WORDS[: request.max_tokens]).startswith(text_of(events))
    return "clear error" if request.kind == "constrained" and says_why and right_so_far else "WRONG"


def is_exact(request: Request, events: list[dict]) -> bool:
    """Whether a reply is what one worker would have sent if nothing had gone wrong."""
    expected_words = WORDS[: request.max_tokens]
    expected_finish = "length" if request.max_tokens <= len(WORDS) else "stop"
    usage = events[-1]["usage"]
    ids = {event["id"] for event in events}
    return (
        text_of(events) == "".join(expected_words)
        and choices_of(events)[-1]["finish_reason"] == expected_finish
        and usage["prompt_tokens"] == PROMPT_TOKENS
        and usage["completion_tokens"] == len(expected_words)
        and len(ids) == 1
    )


def choices_of(events: list[dict]) -> list[dict]:
    return [choice for event in events for choice in event["choices"]]


def text_of(events: list[dict]) -> str:
    text = ""
    for choice in choices_of(events):
        message = choice["delta"] if "delta" in choice else choice["message"]
        text += message.get("content", "")
    return text


def measure(chaos: Chaos, arguments: argparse.Namespace) -> dict[str, bool]:
    """Runs the chaos, prints what happened, and returns whether each target was met."""
    chaos.replace_workers(version=1)
    time.sleep(0.5)
    before = chaos.resources()

    began = time.monotonic()
    asyncio.run(chaos.run(arguments.clients))
    seconds = time.monotonic() - began
    early_mb = chaos.rss_after_a_quarter / 2**20
    final_mb = chaos.process.memory_info().rss / 2**20

    chaos.replace_workers(version=2)
    with suppress(AssertionError):  # What is still left over after the wait fails a target below.
        wait_until(lambda: chaos.resources() == before, 10)
    after = chaos.resources()
    resumes = chaos.hostler.metric("resumes_total")
    retries = chaos.hostler.metric("retries_total")

    print(f"{arguments.requests} requests in {seconds:.0f} s: {json.dumps(chaos.outcomes)}")
    print(f"faults: {json.dumps(chaos.faults)}; {resumes:.0f} resumes, {retries:.0f} retries")
    print(f"before: {before}\nafter:  {after}")
    for reply in chaos.wrong_replies[:5]:
        print(reply)
    print(f"resident memory: {early_mb:.1f} MB after a quarter, {final_mb:.1f} MB at the end")
    targets = {
        "every reply is exact, or a clear error where it can't be resumed": not chaos.wrong_replies,
        "nothing hangs": chaos.outcomes["HUNG"] == 0,
        "replies were resumed": resumes > 0,
        "everything is back where it began": after == before,
    }
    if not arguments.no_memory:
        targets[f"resident memory grew under {MAX_MEMORY_GROWTH}x"] = final_mb < early_mb * MAX_MEMORY_GROWTH
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-memory", action="store_true", help="for a run too short to show a trend")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), echo=False)
        with lab.stack:
            targets = measure(Chaos(lab, arguments.seed, arguments.requests), arguments)
    conclude(targets)


if __name__ == "__main__":
    main()
