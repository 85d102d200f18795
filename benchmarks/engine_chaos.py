"""Runs growing conversations on real engines while workers are killed, frozen and unloaded, and the config changes.

There are three miniatures, of which two fit in the budget. Two write letters that depend on all that came before, one
in each format, and the third calls a tool. The clients use all four APIs. A quiet run gives the right replies, and the
same requests are then sent under faults that come at random moments, whatever the state of the workers or the requests.
Run it with tests/ on PYTHONPATH.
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
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from running import conclude
from support import real
from support.apis import APIS, Reply, ask
from support.harness import Lab, config_text

MODELS = {
    "hybrid": ("Qwen3.5-27B", "llama-server", "miniatures"),
    "sliding": ("gemma-3-4b", "mlx-lm", "miniatures"),
    "caller": ("Qwen3.5-35B-A3B", "llama-server", "callers"),
}
FAULTS = ("kill", "kill", "kill", "freeze", "unload", "reload")
TURNS = 8
STALL_SECONDS = 4
HANG_SECONDS = 180
MAX_ERROR_SHARE = 0.005
# Two letters that are this close in log-probability may swap places when a batch is added up in another order.
TIE = 0.001


@dataclass
class Conversation:
    model: str
    api: str
    streams: bool
    questions: list[str]
    limits: list[int]
    right_replies: list[Reply] = field(default_factory=list)

    def history(self, turn: int) -> list[str | Reply]:
        """Returns the user's texts and the right replies, in turn, up to this turn's question."""
        history: list[str | Reply] = []
        for question, reply in zip(self.questions[:turn], self.right_replies, strict=False):
            history += [question, reply]
        return [*history, self.questions[turn]]

    async def ask(self, http: httpx.AsyncClient, turn: int) -> Reply:
        with_tools = self.model == "caller"
        return await ask(http, self.api, self.model, self.history(turn), self.limits[turn], self.streams, with_tools)


def plan(requests: int, seed: int) -> list[Conversation]:
    draw = random.Random(seed)

    def question() -> str:
        return " ".join(str(draw.getrandbits(20)) for _ in range(draw.randint(2, 12)))

    return [
        Conversation(
            model=list(MODELS)[number % len(MODELS)],
            api=draw.choice(APIS),
            streams=draw.random() < 0.8,
            questions=[question() for _ in range(TURNS)],
            limits=[draw.randint(20, 120) for _ in range(TURNS)],
        )
        for number in range(requests // TURNS)
    ]


def config(version: int) -> dict:
    """Makes the config. A new version replaces every worker."""
    models = {}
    for name, (family, engine, kind) in MODELS.items():
        args = [*real.ON_ONE_THREAD[engine], *real.IN_FLOAT32[engine]]
        models[name] = {"source": real.miniature(family, engine, kind), "engine": engine, "args": args}
    defaults = {"context": 8192, "memory": "1GiB", "stall_timeout": STALL_SECONDS, "env": {"VERSION": str(version)}}
    return {"memory": "2GiB", "swap_after": "3s", "defaults": defaults, "models": models}


class Run:
    """One Hostler with an empty disk, and what became of the requests that it was sent."""

    def __init__(self, lab: Lab, conversations: list[Conversation]) -> None:
        self.hostler = lab.hostler(**config(version=0))
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.errors: list[str] = []
        self.differences: list[tuple[Conversation, int, Reply]] = []
        self._unbegun = iter(conversations)

    async def run(self, clients: int, mean_gap: float | None, seed: int) -> None:
        """Has the clients work through the conversations. Without a `mean_gap` there are no faults."""
        began = time.monotonic()
        async with httpx.AsyncClient(base_url=self.hostler.url, timeout=None, trust_env=False, verify=False) as http:
            async with asyncio.TaskGroup() as tasks:
                faults = tasks.create_task(self._inject_faults(http, mean_gap, seed))
                await asyncio.gather(*(self._converse(http) for _ in range(clients)))
                faults.cancel()
            for conversation, turn, reply in self.differences:
                self.outcomes["tie" if await is_tie(http, conversation, turn, reply) else "WRONG"] += 1
        print(f"{self.outcomes.total()} requests in {time.monotonic() - began:.0f} s: {json.dumps(self.outcomes)}")

    async def _converse(self, http: httpx.AsyncClient) -> None:
        for conversation in self._unbegun:
            for turn in range(TURNS):
                try:
                    async with asyncio.timeout(HANG_SECONDS):
                        self._judge(conversation, turn, await conversation.ask(http, turn))
                except TimeoutError:
                    self.outcomes["HUNG"] += 1

    def _judge(self, conversation: Conversation, turn: int, reply: Reply) -> None:
        if len(conversation.right_replies) == turn:
            assert reply.error is None, reply.error
            conversation.right_replies.append(reply)
        right = conversation.right_replies[turn]
        if reply == right:
            self.outcomes["exact"] += 1
        elif reply.error and right.text.startswith(reply.text) and not reply.calls:
            # A clear error names the model or its worker.
            self.outcomes["error" if conversation.model in reply.error else "UNCLEAR"] += 1
            self.errors.append(reply.error)
        else:
            self.differences.append((conversation, turn, reply))

    async def _inject_faults(self, http: httpx.AsyncClient, mean_gap: float | None, seed: int) -> None:
        draw = random.Random(seed)
        async with asyncio.TaskGroup() as unloads:
            while mean_gap:
                await asyncio.sleep(draw.expovariate(1 / mean_gap))
                fault = draw.choice(FAULTS)
                chance = draw.random()
                workers = [each for each in (await http.get("/hostler/status")).json()["workers"] if each["pid"]]
                if not workers:
                    continue
                victim = workers[int(chance * len(workers))]
                self.faults[fault] += 1
                if fault == "reload":
                    self.hostler.config.write_text(config_text(**config(version=self.faults.total())))
                    self.hostler.process.send_signal(signal.SIGHUP)
                elif fault == "unload":
                    unloads.create_task(http.post("/hostler/unload", json={"model": victim["model"]}))
                else:
                    with suppress(ProcessLookupError):
                        os.kill(victim["pid"], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


async def is_tie(http: httpx.AsyncClient, conversation: Conversation, turn: int, reply: Reply) -> bool:
    """Says whether a reply left the right one at a place where the model likes two letters equally."""
    right = conversation.right_replies[turn]
    common = os.path.commonprefix([right.text, reply.text])  # noqa: RUF071 - These are no paths.
    if reply.error or reply.calls or len(reply.text) != len(right.text) or common == right.text:
        print(f"wanted {right}\n   got {reply}")
        return False
    texts = [each if isinstance(each, str) else each.text for each in conversation.history(turn)]
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": each} for number, each in enumerate([*texts, common])
    ]
    body = {"model": conversation.model, "messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
    (step,) = (await http.post("/v1/chat/completions", json=body)).json()["choices"][0]["logprobs"]["content"]
    logprobs = {each["token"]: each["logprob"] for each in step["top_logprobs"]}
    gap = abs(logprobs[right.text[len(common)]] - logprobs.get(reply.text[len(common)], -100))
    print(f"{conversation.model} differs at letter {len(common)}, where the two are {gap:.6f} apart")
    return gap < TIE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--mean-gap", type=float, default=3, help="the mean seconds between two faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="for a run too short to show the share of errors")
    arguments = parser.parse_args()
    conversations = plan(arguments.requests, arguments.seed)
    for mean_gap in (None, arguments.mean_gap):
        with tempfile.TemporaryDirectory() as folder:
            lab = Lab(Path(folder), echo=False)
            with lab.stack:
                run = Run(lab, conversations)
                print("Under faults:" if mean_gap else "Quiet:", end=" ")
                asyncio.run(run.run(arguments.clients, mean_gap, arguments.seed))
                counts = {name: run.hostler.metric(f"{name}_total") for name in ("resumes", "retries", "worker_starts")}
                print(f"  faults: {json.dumps(run.faults)}; {json.dumps(counts)}", flush=True)
    for error, count in Counter(run.errors).most_common():
        print(f"{count} times: {error[:200]}")
    targets = {
        "there were faults": run.faults.total() > 0,
        "no reply is wrong": not run.outcomes["WRONG"],
        "nothing hangs": not run.outcomes["HUNG"],
        "each error is a clear one": not run.outcomes["UNCLEAR"],
    }
    if not arguments.short:
        targets[f"under {MAX_ERROR_SHARE:.1%} end in an error"] = len(run.errors) < MAX_ERROR_SHARE * arguments.requests
    conclude(targets)


if __name__ == "__main__":
    main()
