"""Two models of which one fits: 16 requests 0.1 s apart, alternating, 24 tokens each, from cold.

The limit is two llama-servers run by hand, one after the other, with 8 requests each.
"""

import os
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

from running import answers, client, conclude, free_port, hostler, running
from support import real

REQUESTS, TOKENS, ROUNDS = 16, 24, 5


def ask(http: httpx.Client, model: str, number: int) -> bool:
    messages = [{"role": "user", "content": f"Write a long story about a horse who was {number + 2} years old."}]
    body = {"model": model, "messages": messages, "max_tokens": TOKENS, "temperature": 0}
    with suppress(httpx.HTTPError):
        reply = http.post("/v1/chat/completions", json=body, timeout=120)
        if reply.is_success and (tokens := reply.json()["usage"]["completion_tokens"]) != TOKENS:
            print(f"{model}'s reply {number} ended after {tokens} tokens: {reply.json()['choices'][0]}")
        return reply.is_success and tokens == TOKENS
    return False


def alternate(http: httpx.Client) -> tuple[int, float]:
    began = time.monotonic()
    with ThreadPoolExecutor(REQUESTS) as clients:
        replies = []
        for number in range(REQUESTS):
            replies.append(clients.submit(ask, http, "ab"[number % 2], number))
            time.sleep(0.1)
        return sum(reply.result() for reply in replies), time.monotonic() - began


def llama_server(port: int, *options: object) -> list[object]:
    return ["llama-server", "--host", "127.0.0.1", "--port", port, "--offline", *options]


def by_hand(folder: Path):
    began, done = time.monotonic(), 0
    for first, name in enumerate("ab"):
        port = free_port()
        server = running(llama_server(port, "--model", folder / f"{name}.gguf"), answers(port, "/health"))
        with server, client(port) as http, ThreadPoolExecutor(REQUESTS) as clients:
            done += sum(clients.map(ask, [http] * REQUESTS, name * REQUESTS, range(first, REQUESTS, 2)))
            seconds = time.monotonic() - began
    return done, seconds, 2


def with_hostler(folder: Path):
    with hostler(memory="700MiB", models={name: str(folder / f"{name}.gguf") for name in "ab"}) as http:
        models = http.get("/hostler/status").json()["models"]
        assert sum(model["variants"][0]["memory_bytes"] for model in models) > 700 * 2**20, "both models fit"
        result = alternate(http)
        starts = re.findall(r"^hostler_worker_starts_total\S* (\S+)", http.get("/metrics").text, re.MULTILINE)
        return *result, sum(map(float, starts))


def with_router(folder: Path):
    port, env = free_port(), {**os.environ, "HOME": str(folder), "LLAMA_CACHE": str(folder / "cache")}
    with (
        running(llama_server(port, "--models-dir", folder, "--models-max", 1), answers(port, "/health"), env=env),
        client(port) as http,
    ):
        return *alternate(http), None


def with_ollama(folder: Path):
    port = free_port()
    env = {**os.environ, "HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MODELS": str(folder / "ollama"), "OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NUM_PARALLEL": "4"}
    with running(["ollama", "serve"], answers(port, "/"), env=env), client(port) as http:
        for name in "ab":
            (folder / "Modelfile").write_text(f"FROM ./{name}.gguf")
            subprocess.run(["ollama", "create", name], cwd=folder, env=env, check=True, capture_output=True)
        return *alternate(http), None


def main() -> None:
    ways = {"by hand": by_hand, "hostler": with_hostler, "llama-server router": with_router, "ollama": with_ollama}
    with tempfile.TemporaryDirectory() as name:
        for link, model in (("a.gguf", real.Q8), ("b.gguf", real.Q4)):
            Path(name, link).symlink_to(real.model(model))
        rounds = [{way: run(Path(name)) for way, run in ways.items()} for _ in range(ROUNDS)]
    table = {}
    for way in ways:
        done, seconds, loads = zip(*(each[way] for each in rounds), strict=True)
        table[way] = min(done), statistics.median(seconds), loads[0] and max(loads)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        counted = f", at most {table[way][2]:.0f} loads" if table[way][2] else ""
        print(f"{way:20} completed {min(done)} to {max(done)} in {table[way][1]:.1f} s ({spread}){counted}")
    done, seconds, loads = table["hostler"]
    ratio = seconds / table["by hand"][1]
    conclude(
        {
            "all completed": done == REQUESTS,
            "at most 4 loads": loads <= 4,
            f"{ratio:.2f} <= 1.2 times the limit": ratio <= 1.2,
        }
    )


if __name__ == "__main__":
    main()
