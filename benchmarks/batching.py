"""Each engine behind Hostler, beside the same engine used directly. Exits 1 if a target is missed."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import httpx

from running import answers, client, conclude, first_token, free_port, hostler, running, words
from support import real

REPEATS = {"llama-server": 3, "mlx-lm": 1}
TOKENS = {"llama-server": 24, "mlx-lm": 6}  # MLX on a CPU writes about six a second
STEPS = 64, 16  # in the ratio of the real 2,048 and 512, and small enough for a CPU


@contextmanager
def direct(engine: str):
    """Gives a client, the model's name, and the seconds from the launch to the first token."""
    port, source = free_port(), real.chat_variant(engine)["source"]
    command = ["llama-server", "--offline", "-c", 4096, "-np", 8, "-kvu"]
    if engine == "mlx-lm":
        command = [sys.executable, "-m", "mlx_lm", "server", "--prefill-step-size", STEPS[0]]
    began = time.monotonic()
    with (
        running([*command, "--model", source, "--host", "127.0.0.1", "--port", port], answers(port, "/health")),
        client(port) as http,
    ):
        ask(http, "default_model", 1, 1)
        yield http, "default_model", time.monotonic() - began


@contextmanager
def behind_hostler(engine: str):
    args = ["--prefill-step-size", STEPS[0], "--shared-step-size", STEPS[1]] if engine == "mlx-lm" else []
    variant = real.chat_variant(engine, context=4096 if engine == "llama-server" else 512, parallel=8, args=args)
    with hostler(models={"m": variant}, saved_caches=0) as http:
        http.get("/v1/models")
        began = time.monotonic()
        ask(http, "m", 1, 1)
        yield http, "m", time.monotonic() - began


def ask(http: httpx.Client, model: str, prompt: int, tokens: int):
    return first_token(http, model, words(prompt), tokens, logit_bias={"2": -100})


def throughput(http: httpx.Client, model: str, at_once: int, tokens: int) -> float:
    began = time.monotonic()
    with ThreadPoolExecutor(at_once) as threads:
        replies = list(threads.map(lambda _: ask(http, model, 2, tokens), range(at_once)))
    return sum(reply.usage["completion_tokens"] for reply in replies) / (time.monotonic() - began)


def worst_gap(http: httpx.Client, model: str) -> float:
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(ask, http, model, 2, 14)
        time.sleep(0.8)
        ask(http, model, STEPS[0], 1)
        return max(later - earlier for earlier, later in pairwise(decoding.result().times))


def compare(engine: str, rounds: int) -> dict[str, tuple[float, float]]:
    """Medians, direct and behind Hostler. Both stay up and take turns, because the machine's speed drifts."""
    runs: defaultdict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
    for _ in range(rounds - 1):
        for side, way in enumerate((direct, behind_hostler)):
            with way(engine) as (_, _, cold):
                runs["cold start"][side].append(cold)
    with direct(engine) as theirs, behind_hostler(engine) as ours:
        for number in range(rounds * REPEATS[engine]):
            for side in (number % 2, 1 - number % 2):
                http, model, _ = (theirs, ours)[side]
                runs["1 at once"][side].append(throughput(http, model, 1, TOKENS[engine] * 2))
                runs["8 at once"][side].append(throughput(http, model, 8, TOKENS[engine]))
        for side, (http, model, cold) in enumerate((theirs, ours)):
            runs["cold start"][side].append(cold)
            if engine == "mlx-lm":
                runs["worst gap"][side].append(worst_gap(http, model))
    for key, sides in runs.items():
        figures = (f"{statistics.median(each):6.2f} ({min(each):.2f} to {max(each):.2f})" for each in sides)
        print(f"{engine:14}{key:12} direct {next(figures):28} behind Hostler {next(figures)}", flush=True)
    return {key: (statistics.median(sides[0]), statistics.median(sides[1])) for key, sides in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, targets = parser.parse_args().rounds, {}
    for engine in TOKENS:
        for key, (theirs, ours) in compare(engine, rounds).items():
            if key == "cold start":
                targets[f"{engine}: a cold start at most 0.3 s longer"] = ours <= theirs + 0.3
            elif key == "worst gap":
                targets[f"{engine}: a smaller worst gap"] = ours < theirs
            else:
                targets[f"{engine}, {key}: 97% of the tokens/s ({ours / theirs:.0%})"] = ours >= 0.97 * theirs
    conclude(targets)


if __name__ == "__main__":
    main()
