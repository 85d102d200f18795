"""Mixed requests, while scripted workers are killed, frozen and slowed, clients leave and the config changes.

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
from pathlib import Path

import httpx
import psutil

from running import conclude
from support.harness import HELLO, Lab, config_text, events_of, wait_until

WORDS = [f" w{number}" for number in range(40)]
KINDS = {"stream": 40, "whole": 25, "constrained": 10, "embedding": 10, "leaves": 15}
FAULTS = ("kill", "kill", "freeze", "slow", "reload")
STALL_SECONDS = 2
HANG_SECONDS = 60
FLAT = 1.05  # resident memory at the end, against that after the first quarter


class Chaos:
    def __init__(self, lab: Lab, seed: int, requests: int) -> None:
        self.outcomes, self.faults, self.wrong = Counter(), Counter(), []
        self.warm_rss = 0
        self._random, self._total = random.Random(seed), requests
        self._plans = iter([self._plan() for _ in range(requests)])
        self._open: Counter[int] = Counter()  # requests, by how many faults had come when they began
        self.workers = {name: lab.scripted(words=WORDS, quiet=True, gap=0.002) for name in "ab"}
        self.hostler = lab.hostler(**self._config(0))
        self.process = psutil.Process(self.hostler.process.pid)

    def _config(self, version: int) -> dict:
        defaults = {
            "replicas": 2,
            "parallel": 8,
            "preload": True,
            "pinned": True,
            "continues": True,
            "memory": "100MiB",
        }
        models = {
            name: each.variant(env={"VERSION": str(version * (name == "a"))}) for name, each in self.workers.items()
        }
        return {"memory": "1GiB", "defaults": {**defaults, "stall_timeout": STALL_SECONDS}, "models": models}

    def _plan(self) -> tuple[str, str, int, float]:
        (kind,) = self._random.choices(list(KINDS), list(KINDS.values()))
        return kind, self._random.choice("ab"), self._random.randint(1, 50), self._random.uniform(0, 0.3)

    async def run(self, clients: int) -> None:
        faults = asyncio.create_task(self._make_faults())
        await asyncio.gather(*(self._client() for _ in range(clients)))
        if faults.done():
            faults.result()
        faults.cancel()

    async def _client(self) -> None:
        async with httpx.AsyncClient(base_url=self.hostler.url, timeout=None, trust_env=False, verify=False) as http:
            for kind, model, limit, patience in self._plans:
                self._open[era := self.faults.total()] += 1
                try:
                    async with asyncio.timeout(patience if kind == "leaves" else HANG_SECONDS):
                        outcome = await self._ask(http, kind, model, limit)
                except TimeoutError:
                    outcome = "left" if kind == "leaves" else "HUNG"
                self._open[era] -= 1
                self.outcomes[outcome] += 1
                if self.outcomes.total() == self._total // 4:
                    self.warm_rss = self.process.memory_info().rss

    async def _ask(self, http: httpx.AsyncClient, kind: str, model: str, limit: int) -> str:
        body = {"model": model, "messages": HELLO, "max_tokens": limit, "stream_options": {"include_usage": True}}
        if kind == "embedding":
            reply = await http.post("/v1/embeddings", json={"model": model, "input": "x"})
            return (
                "exact"
                if reply.is_success and reply.json()["data"][0]["embedding"] == [0.5, 0.25]
                else self._bad(reply)
            )
        body["stream"] = kind != "whole" and (kind != "leaves" or limit % 2 == 0)
        if kind == "constrained":
            body["response_format"] = {"type": "json_object"}
        reply = await http.post("/v1/chat/completions", json=body)
        if not reply.is_success:
            return self._bad(reply)
        *events, last = events_of(reply) if body["stream"] else (reply.json(), "[DONE]")
        choices = [choice for event in events for choice in event["choices"]]
        text = "".join(choice.get("delta", choice.get("message")).get("content", "") for choice in choices)
        expected = WORDS[:limit]
        if last != "[DONE]":
            clear = "constrained" in last.get("error", {}).get("message", "") and "".join(expected).startswith(text)
            return "clear error" if kind == "constrained" and clear else self._bad(reply)
        usage, finish = events[-1]["usage"], "length" if limit <= len(WORDS) else "stop"
        got = (text, choices[-1]["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])
        one_stream = len({event["id"] for event in events}) == 1
        return "exact" if one_stream and got == ("".join(expected), finish, 7, len(expected)) else self._bad(reply)

    def _bad(self, reply: httpx.Response) -> str:
        self.wrong.append(f"{reply.status_code} {reply.text[-400:]}")
        return "WRONG"

    async def _make_faults(self) -> None:
        """A request has three tries, so a fault waits until no request can have met two already."""
        while True:
            for fault in self._random.sample(FAULTS, len(FAULTS)):
                await asyncio.sleep(self._random.uniform(0.1, 0.5))
                while any(count for era, count in self._open.items() if era < self.faults.total()):
                    await asyncio.sleep(0.01)
                await self._make(fault)

    async def _make(self, fault: str) -> None:
        draw = self._random.random()
        while not (ready := [each["pid"] for each in await asyncio.to_thread(self.hostler.workers, "ready")]):
            await asyncio.sleep(0.05)
        if fault == "reload":
            self.hostler.config.write_text(config_text(**self._config(self.faults.total() + 1)))
            self.hostler.process.send_signal(signal.SIGHUP)
        elif fault == "slow":
            self.workers["ab"[draw < 0.5]].follow(words=WORDS, quiet=True, gap=draw / 100)
        else:
            with suppress(ProcessLookupError):
                os.kill(ready[int(draw * len(ready))], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        self.faults[fault] += 1

    def holdings(self) -> dict:
        status = self.hostler.status()
        return {
            "in flight": sum(worker["in_flight"] for worker in status["workers"]) + status["queued"],
            "ready workers": sum(worker["state"] == "ready" for worker in status["workers"]),
            "reserved bytes": status["memory"]["reserved_bytes"],
            "tasks": status["tasks"],
            "descriptors": self.process.num_fds(),
            "children": len(self.process.children(recursive=True)),
        }

    def at_rest(self, version: int) -> None:
        """With new workers, because old ones keep pooled connections open."""
        config = self._config(0)
        config["defaults"]["args"] = [str(version)]
        self.hostler.reconfigure(**config)
        wait_until(lambda: [worker["state"] for worker in self.hostler.workers()] == ["ready"] * 4, HANG_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--requests", 10_000), ("--clients", 64), ("--seed", 1)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--no-memory", action="store_true", help="for a run too short to show a trend")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, (lab := Lab(Path(folder), echo=False)).stack:
        chaos = Chaos(lab, arguments.seed, arguments.requests)
        chaos.at_rest(1)
        time.sleep(0.5)
        before, began = chaos.holdings(), time.monotonic()
        asyncio.run(chaos.run(arguments.clients))
        seconds, rss = time.monotonic() - began, chaos.process.memory_info().rss
        chaos.at_rest(2)
        with suppress(AssertionError):
            wait_until(lambda: chaos.holdings() == before, 10)
        after, (resumes, retries) = chaos.holdings(), map(chaos.hostler.metric, ("resumes_total", "retries_total"))
        print(f"{arguments.requests} requests in {seconds:.0f} s: {json.dumps(chaos.outcomes)}")
        print(f"faults: {json.dumps(chaos.faults)}; {resumes:.0f} resumes, {retries:.0f} retries")
        print(f"before: {before}\nafter:  {after}", *chaos.wrong[:5], sep="\n")
        print(f"resident memory: {chaos.warm_rss / 2**20:.1f} MB after a quarter, {rss / 2**20:.1f} MB at the end")
    targets = {
        "every reply is exact, or a clear error where it can't be resumed": not chaos.wrong,
        "nothing hangs": not chaos.outcomes["HUNG"],
        "replies were resumed": resumes > 0,
        "everything is back where it began": after == before,
    }
    conclude(
        targets | ({} if arguments.no_memory else {f"resident memory grew under {FLAT}x": rss < chaos.warm_rss * FLAT})
    )


if __name__ == "__main__":
    main()
