"""How well a server swaps between two models of which only one fits. Exits 1 if Hostler misses a target.

From cold, it sends 16 requests 0.1 s apart that alternate between the models, for 24 tokens each. The best that any
server could do, "the limit", is two llama-servers run by hand one after the other, with 8 requests each.
"""

import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from running import (
    answers,
    client,
    conclude,
    free_port,
    hostler,
    llama_server_command,
    llama_server_router,
    ollama,
    running,
)
from support import real

MODELS = ("a", "b")
REQUESTS = 16
TOKENS = 24
ROUNDS = 5
BUDGET_MIB = 700


@dataclass(frozen=True)
class Result:
    """How one server did on the requests."""

    completed: int
    seconds: float
    loads: int | None = None  # how often it loaded a model, if it says


def ask(http: httpx.Client, model: str, number: int) -> bool:
    """Sends one request, and returns whether it was answered with all its tokens."""
    messages = [{"role": "user", "content": f"Write a long story about a horse who was {number + 2} years old."}]
    body = {"model": model, "messages": messages, "max_tokens": TOKENS, "temperature": 0}
    try:
        reply = http.post("/v1/chat/completions", json=body, timeout=120).raise_for_status().json()
    except httpx.HTTPError:
        return False
    tokens = reply["usage"]["completion_tokens"]
    if tokens != TOKENS:
        print(f"{model}'s reply {number} ended after {tokens} tokens: {reply['choices'][0]}")
    return tokens == TOKENS


def model_for(number: int) -> str:
    return MODELS[number % len(MODELS)]


def alternate(http: httpx.Client) -> Result:
    """Sends all the requests to one server, which has to swap its models to answer them."""
    began = time.monotonic()
    with ThreadPoolExecutor(REQUESTS) as clients:
        replies = []
        for number in range(REQUESTS):
            replies.append(clients.submit(ask, http, model_for(number), number))
            time.sleep(0.1)
        outcomes = [reply.result() for reply in replies]
        return Result(outcomes.count(True), time.monotonic() - began)


def by_hand(folder: Path) -> Result:
    """Runs one llama-server for each model in turn, and sends it all of that model's requests at once."""
    outcomes = []
    began = time.monotonic()
    for model in MODELS:
        port = free_port()
        command = llama_server_command(port, "--model", folder / f"{model}.gguf")
        numbers = [number for number in range(REQUESTS) if model_for(number) == model]
        with running(command, answers(port, "/health")), client(port) as http, ThreadPoolExecutor(REQUESTS) as clients:
            replies = [clients.submit(ask, http, model, number) for number in numbers]
            outcomes += [reply.result() for reply in replies]
            seconds = time.monotonic() - began  # Taken here, so that stopping the last server doesn't count.
    return Result(outcomes.count(True), seconds, loads=len(MODELS))


def with_hostler(folder: Path) -> Result:
    sources = {model: str(folder / f"{model}.gguf") for model in MODELS}
    with hostler(memory=f"{BUDGET_MIB}MiB", models=sources) as http:
        models = http.get("/hostler/status").json()["models"]
        needed_bytes = sum(model["variants"][0]["memory_bytes"] for model in models)
        assert needed_bytes > BUDGET_MIB * 2**20, "both models fit, so nothing would be swapped"
        result = alternate(http)
        starts = re.findall(r"^hostler_worker_starts_total\S* (\S+)", http.get("/metrics").text, re.MULTILINE)
        return replace(result, loads=round(sum(float(count) for count in starts)))


def with_router(folder: Path) -> Result:
    with llama_server_router(folder) as http:
        return alternate(http)


def with_ollama(folder: Path) -> Result:
    with ollama(folder, OLLAMA_NUM_PARALLEL="4") as http:
        return alternate(http)


def summarise(name: str, results: list[Result]) -> Result:
    """Prints one server's rounds. Returns their fewest completed requests, median time and most loads."""
    completed = [result.completed for result in results]
    seconds = [result.seconds for result in results]
    loads = [result.loads for result in results if result.loads is not None]
    summary = Result(min(completed), statistics.median(seconds), max(loads, default=None))
    line = f"{name:20} completed {min(completed)} to {max(completed)}"
    line += f" in {summary.seconds:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    if summary.loads:
        line += f", at most {summary.loads} loads"
    print(line)
    return summary


def main() -> None:
    servers = {"by hand": by_hand, "hostler": with_hostler, "llama-server router": with_router, "ollama": with_ollama}
    results = {name: [] for name in servers}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "a.gguf").symlink_to(real.model(real.Q8))
        (folder / "b.gguf").symlink_to(real.model(real.Q4))
        for _ in range(ROUNDS):
            for name, run in servers.items():
                results[name].append(run(folder))
    summaries = {name: summarise(name, results[name]) for name in servers}
    ours = summaries["hostler"]
    ratio = ours.seconds / summaries["by hand"].seconds
    conclude(
        {
            "all completed": ours.completed == REQUESTS,
            "at most 4 loads": ours.loads <= 4,
            f"{ratio:.2f} <= 1.2 times the limit": ratio <= 1.2,
        }
    )


if __name__ == "__main__":
    main()
