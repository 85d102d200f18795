"""Each engine behind Hostler, beside the same engine used directly. Exits 1 if a target is missed."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import httpx

from running import Reply, answers, client, conclude, free_port, hostler, running, stream_reply, words
from support import real

RUNS_PER_ROUND = {"llama-server": 3, "mlx-lm": 1}
TOKENS = {"llama-server": 24, "mlx-lm": 6}  # MLX on a CPU writes about six tokens a second.

# MLX's prefill steps, in tokens. They have the ratio of the real 2,048 and 512, and are small enough for a CPU.
PREFILL_STEP = 64
SHARED_STEP = 16

DIRECT = "direct"
BEHIND_HOSTLER = "behind Hostler"

Figures = dict[str, dict[str, list[float]]]
"""Each run's figure, by what was measured and then by DIRECT or BEHIND_HOSTLER."""


@dataclass(frozen=True)
class Endpoint:
    """A running engine, reached directly or through Hostler."""

    http: httpx.Client
    model: str
    cold_start_seconds: float  # from the engine's launch to its first token


@contextmanager
def direct(engine: str) -> Iterator[Endpoint]:
    port = free_port()
    if engine == "mlx-lm":
        command = [sys.executable, "-m", "mlx_lm", "server", "--prefill-step-size", PREFILL_STEP]
    else:
        command = ["llama-server", "--offline", "-c", 4096, "-np", 8, "-kvu"]
    command += ["--model", real.chat_variant(engine)["source"], "--host", "127.0.0.1", "--port", port]
    began = time.monotonic()
    with running(command, answers(port, "/health")), client(port) as http:
        ask(http, "default_model", prompt_tokens=1, output_tokens=1)
        yield Endpoint(http, "default_model", time.monotonic() - began)


@contextmanager
def behind_hostler(engine: str) -> Iterator[Endpoint]:
    if engine == "mlx-lm":
        args = ["--prefill-step-size", PREFILL_STEP, "--shared-step-size", SHARED_STEP]
        variant = real.chat_variant(engine, context=512, parallel=8, args=args)
    else:
        variant = real.chat_variant(engine, context=4096, parallel=8)
    with hostler(models={"m": variant}, saved_caches=0) as http:
        http.get("/v1/models")  # This waits for the catalog, so that reading it is no part of the cold start.
        began = time.monotonic()
        ask(http, "m", prompt_tokens=1, output_tokens=1)
        yield Endpoint(http, "m", time.monotonic() - began)


def ask(http: httpx.Client, model: str, prompt_tokens: int, output_tokens: int) -> Reply:
    """Asks for exactly that many tokens, by banning the token that ends a reply."""
    return stream_reply(http, model, words(prompt_tokens), output_tokens, logit_bias={real.END_OF_REPLY: -100})


def throughput(endpoint: Endpoint, concurrency: int, output_tokens: int) -> float:
    """Measures the total tokens a second of some simultaneous requests."""
    began = time.monotonic()
    with ThreadPoolExecutor(concurrency) as threads:
        replies = [threads.submit(ask, endpoint.http, endpoint.model, 2, output_tokens) for _ in range(concurrency)]
    seconds = time.monotonic() - began
    return sum(reply.result().usage["completion_tokens"] for reply in replies) / seconds


def worst_gap(endpoint: Endpoint) -> float:
    """Measures the longest pause between one reply's tokens while another request's prompt is being read."""
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(ask, endpoint.http, endpoint.model, prompt_tokens=2, output_tokens=14)
        time.sleep(0.8)
        ask(endpoint.http, endpoint.model, prompt_tokens=PREFILL_STEP, output_tokens=1)
        return max(later - earlier for earlier, later in pairwise(decoding.result().arrivals))


def measure(engine: str, rounds: int) -> Figures:
    """Measures an engine both ways. For throughput both stay up and take turns, because the machine's speed drifts."""
    figures: Figures = defaultdict(lambda: {DIRECT: [], BEHIND_HOSTLER: []})
    # The last round's cold starts are those of the endpoints that stay up.
    for _ in range(rounds - 1):
        for way, start in ((DIRECT, direct), (BEHIND_HOSTLER, behind_hostler)):
            with start(engine) as endpoint:
                figures["cold start"][way].append(endpoint.cold_start_seconds)
    with direct(engine) as bare, behind_hostler(engine) as proxied:
        endpoints = {DIRECT: bare, BEHIND_HOSTLER: proxied}
        order = list(endpoints)
        for _ in range(rounds * RUNS_PER_ROUND[engine]):
            for way in order:
                figures["1 at once"][way].append(throughput(endpoints[way], 1, TOKENS[engine] * 2))
                figures["8 at once"][way].append(throughput(endpoints[way], 8, TOKENS[engine]))
            order.reverse()
        for way, endpoint in endpoints.items():
            figures["cold start"][way].append(endpoint.cold_start_seconds)
            if engine == "mlx-lm":
                figures["worst gap"][way].append(worst_gap(endpoint))
    return figures


def median_and_range(runs: list[float]) -> str:
    return f"{median(runs):6.2f} ({min(runs):.2f} to {max(runs):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    targets = {}
    for engine in TOKENS:
        for what, runs in measure(engine, arguments.rounds).items():
            print(
                f"{engine:14}{what:12} direct {median_and_range(runs[DIRECT]):28} "
                f"behind Hostler {median_and_range(runs[BEHIND_HOSTLER])}",
                flush=True,
            )
            theirs = median(runs[DIRECT])
            ours = median(runs[BEHIND_HOSTLER])
            if what == "cold start":
                targets[f"{engine}: a cold start at most 0.3 s longer"] = ours <= theirs + 0.3
            elif what == "worst gap":
                targets[f"{engine}: a smaller worst gap"] = ours < theirs
            else:
                targets[f"{engine}, {what}: 97% of the tokens/s ({ours / theirs:.0%})"] = ours >= 0.97 * theirs
    conclude(targets)


if __name__ == "__main__":
    main()
