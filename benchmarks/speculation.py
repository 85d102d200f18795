"""Hostler with no settings, beside a bare llama-server with none, on an edit and on prose. Exits 1 on a miss.

Both stay up and take turns with the same prompts, because the machine's speed drifts. No prompt is sent twice, since a
worker would draft the second reply from the first.
"""

import argparse
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

import httpx

from hostler.cli import prompts
from running import Reply, answers, client, conclude, free_port, hostler, llama_server_command, running, stream_reply
from support import real

PROMPT_TOKENS = 360


@dataclass(frozen=True)
class Case:
    prompt: prompts.Prompt
    at_once: int
    output_tokens: int
    target: float


CASES = {
    "an edit": Case(prompts.edit, 1, 256, 1.5),
    "prose": Case(prompts.prose, 1, 256, 0.97),
    "prose, 8 at once": Case(prompts.prose, 8, 96, 0.97),
}


def tokens_per_second(http: httpx.Client, case: Case, requests: list[dict]) -> float:
    """Measures all the replies' tokens a second, from the first token of any to the last."""

    def send(request: dict) -> Reply:
        fields = {"temperature": request["temperature"], "seed": 1, "logit_bias": {real.END_OF_REPLY: -100}}
        return stream_reply(http, "m", request["messages"], case.output_tokens, **fields)

    with ThreadPoolExecutor(len(requests)) as threads:
        replies = list(threads.map(send, requests))
    seconds = time.monotonic() - min(reply.arrivals[0] for reply in replies)
    return sum(reply.usage["completion_tokens"] - 1 for reply in replies) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    random.seed(0)
    port = free_port()
    model = real.model(real.Q8)
    rates = defaultdict(list)
    with (
        running(llama_server_command(port, "--model", model), answers(port, "/health")),
        client(port) as bare,
        hostler(models={"m": model}) as proxied,
    ):
        ways = [("bare", bare), ("Hostler", proxied)]
        for _, http in ways:
            stream_reply(http, "m", "Hello", 8)
        for _ in range(rounds):
            for name, case in CASES.items():
                requests = [case.prompt(PROMPT_TOKENS) for _ in range(case.at_once)]
                for way, http in ways:
                    rates[name, way].append(tokens_per_second(http, case, requests))
            ways.reverse()

    targets = {}
    for name, case in CASES.items():
        theirs = rates[name, "bare"]
        ours = rates[name, "Hostler"]
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:18}bare {median(theirs):6.1f}  Hostler {median(ours):6.1f}  {median(ratios):.2f} ({spread})")
        targets[f"{name}: {median(ratios):.2f} >= {case.target}"] = median(ratios) >= case.target
    conclude(targets)


if __name__ == "__main__":
    main()
