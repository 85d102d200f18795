"""What the benchmarks share: running servers on loopback, asking them for tokens, and reporting on targets."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx

_START_SECONDS = 120
_STOP_SECONDS = 10
_ONE_TOKEN_WORDS = ["horse", "river", "stone", "light", "night", "house", "water", "field"]
_HTTP = httpx.Client(trust_env=False)

# SIGTERM raises KeyboardInterrupt, so that it stops a benchmark's servers too.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command: list, is_up: Callable[[], bool], **options) -> Iterator[subprocess.Popen]:
    """Runs a server for the length of a `with` block, which begins once `is_up()`. `options` go to `Popen`."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    process = subprocess.Popen([str(word) for word in command], start_new_session=True, **options)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not come up")
            time.sleep(0.02)
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(port: int, path: str, **request) -> Callable[[], bool]:
    """Makes a test of whether a server is up. It sends a GET, or a POST if `request` has a `json` body."""
    method = "POST" if "json" in request else "GET"

    def is_up() -> bool:
        try:
            return _HTTP.request(method, f"http://127.0.0.1:{port}{path}", **request).is_success
        except httpx.TransportError:
            return False

    return is_up


@contextmanager
def hostler(state: Path | None = None, **config) -> Iterator[httpx.Client]:
    """Runs Hostler with these settings and no saved caches, and yields an HTTP client for it."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(json.dumps({"listen": f"127.0.0.1:{port}", "discover": False, **config}))
        command = [sys.executable, "-m", "hostler", "serve", "--config", file]
        env = os.environ | {"XDG_CACHE_HOME": folder, "XDG_STATE_HOME": str(state or folder)}
        with running(command, answers(port, "/health"), env=env), client(port, keep_alive=True) as http:
            yield http


def llama_server_command(port: int, *options: object) -> list:
    """Returns the command for a llama-server that listens on loopback and downloads nothing."""
    return ["llama-server", "--host", "127.0.0.1", "--port", port, "--offline", *options]


@contextmanager
def llama_server_router(models: Path, *options: object) -> Iterator[httpx.Client]:
    """Runs llama-server as a router that loads one of a folder's models at a time, and yields an HTTP client for it."""
    port = free_port()
    command = llama_server_command(port, "--models-dir", models, "--models-max", 1, *options)
    env = os.environ | {"HOME": str(models), "LLAMA_CACHE": str(models / "cache")}
    with running(command, answers(port, "/health"), env=env), client(port) as http:
        yield http


@contextmanager
def ollama(models: Path, modelfile: str = "", log: IO[str] | None = None, **settings: str) -> Iterator[httpx.Client]:
    """Runs Ollama with a folder's GGUF files as its models, one loaded at a time, and yields an HTTP client for it."""
    port = free_port()
    env = os.environ | settings
    env |= {
        "HOME": str(models),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MODELS": str(models / "ollama"),
        "OLLAMA_MAX_LOADED_MODELS": "1",
    }
    stderr = log or subprocess.DEVNULL
    with running(["ollama", "serve"], answers(port, "/"), env=env, stderr=stderr), client(port) as http:
        for file in models.glob("*.gguf"):
            (models / "Modelfile").write_text(f"FROM ./{file.name}\n{modelfile}")
            subprocess.run(["ollama", "create", file.stem], cwd=models, env=env, check=True, capture_output=True)
        yield http


def client(port: int, keep_alive: bool = False) -> httpx.Client:
    """Makes an HTTP client for a port on loopback.

    By default it reuses no connection, because llama-server closes one after a stream though it says that it keeps it.
    """
    limits = httpx.Limits(max_keepalive_connections=20 if keep_alive else 0)
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False, verify=False, limits=limits)


def words(count: int) -> str:
    """Makes a prompt of that many tokens. Their order is random, so that no cache has seen it."""
    return " ".join(random.choices(_ONE_TOKEN_WORDS, k=count))


@dataclass(frozen=True)
class Reply:
    """A streamed reply, with its timing."""

    ttft_seconds: float
    arrivals: list[float]  # the monotonic time of each token, and of the finish reason
    text: str
    usage: dict
    worker: str | None  # the worker that Hostler chose


def stream_reply(http: httpx.Client, model: str, prompt: str | list, tokens: int, **fields) -> Reply:
    """Streams a text completion for a string, or a chat for a list of messages."""
    body = {"model": model, "max_tokens": tokens, "temperature": 0, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    if isinstance(prompt, str):
        route = "/v1/completions"
        body["prompt"] = prompt
    else:
        route = "/v1/chat/completions"
        body["messages"] = prompt

    arrivals = []
    text = ""
    usage = {}
    sent_at = time.monotonic()
    with http.stream("POST", route, json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                piece = choice.get("text") or choice.get("delta", {}).get("content") or ""
                text += piece
                if piece or choice.get("finish_reason"):
                    arrivals.append(time.monotonic())
    return Reply(arrivals[0] - sent_at, arrivals, text, usage, response.headers.get("x-hostler-worker"))


def conclude(targets: dict[str, bool]) -> None:
    """Prints whether each target was met, and exits with 1 if any was missed."""
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(0 if all(targets.values()) else 1)
