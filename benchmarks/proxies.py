"""Starts the proxies that `overhead.py` and `scaling.py` measure, and the engine behind them. All listen on loopback.

Hostler reaches an engine by one of two paths:

managed   It starts the engine itself, as it does for a model on the disk. The engine is a stand-in named
          `llama-server`. This path includes fingerprints, slots, saved caches and the rewriting of requests.
attached  It forwards to a server that is already running, as its peers do.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from free_engine import HOST, MODEL
from running import answers, client, free_port, running
from support import files

KEY = "benchmark"
PEERS = {"smg": ["smg", "launch"], "vllm-router": ["vllm-router"]}
THIS_CHECKOUT = Path(__file__).resolve().parents[1]

_FREE_ENGINE = Path(__file__).resolve().with_name("free_engine.py")
_AUTHORIZATION = {"authorization": f"Bearer {KEY}"}
_HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}

# The managed model has a usual trained context, so Hostler's defaults give it a context that holds the 200 KB chat.
_TRAINED_CONTEXT = 131_072
_LEAST_CONTEXT = 65_536
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Proxy:
    """A running proxy."""

    port: int
    pid: int

    def processes(self) -> list[psutil.Process]:
        """Returns the processes that count as the proxy's cost.

        That is all that it started, such as Hostler's lifeline shell, except for the stand-in engine.
        """
        top = psutil.Process(self.pid)
        children = [child for child in top.children(recursive=True) if str(_FREE_ENGINE) not in child.cmdline()]
        return [top, *children]

    def call(self, method: str, path: str, body: dict | None = None) -> dict:
        """Sends one request with the key, and returns the reply's JSON."""
        with client(self.port) as http:
            return http.request(method, path, json=body, headers=_AUTHORIZATION).raise_for_status().json()


@contextmanager
def engine() -> Iterator[int]:
    """Runs the scripted engine as a plain server, and yields its port."""
    port = free_port()
    with running([sys.executable, _FREE_ENGINE, "--port", port], answers(port, "/health")):
        yield port


@contextmanager
def peer(name: str, programs: Path, folder: Path, *engine_ports: int) -> Iterator[Proxy]:
    """Runs one of the `PEERS` in front of the engines. `programs` is the folder in which they are installed."""
    port = free_port()
    program, *subcommand = PEERS[name]
    command = [programs / program, *subcommand, "--host", HOST, "--port", port]
    command += ["--worker-urls", *(f"http://{HOST}:{each}" for each in engine_ports), "--policy", "cache_aware"]
    command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
    with _proxy(command, port, folder, os.environ) as proxy:
        yield proxy


class Hostler:
    """A Hostler with a home folder of its own, which keeps its saved caches from one run to the next.

    It runs as users run it: with a key, its guards, its metrics and its log.
    """

    def __init__(self, home: Path, checkout: Path = THIS_CHECKOUT) -> None:
        self._home = home
        self._programs = home / "bin"
        self._programs.mkdir(parents=True)
        self._environment = os.environ | {
            "HOME": str(home),
            "XDG_CACHE_HOME": str(home / "cache"),
            "XDG_CONFIG_HOME": str(home / "config"),
            "XDG_STATE_HOME": str(home / "state"),
            "PATH": f"{self._programs}:{os.environ['PATH']}",
            "PYTHONPATH": f"{checkout / 'proxy'}:{checkout / 'backends'}",
        }

    @contextmanager
    def serving(self, **config: object) -> Iterator[Proxy]:
        """Runs `hostler serve` with these settings, which must serve the model "bench"."""
        port = free_port()
        file = self._home / "config.yaml"
        file.write_text(json.dumps({"listen": f"{HOST}:{port}", "discover": False, "api_keys": [KEY], **config}))
        command = [sys.executable, "-m", "hostler", "serve", "--config", file]
        with _proxy(command, port, self._home, self._environment) as proxy:
            yield proxy

    @contextmanager
    def attached(self, engine_port: int) -> Iterator[Proxy]:
        """Runs Hostler in front of the engine that is already running."""
        with self.serving(servers={"engine": f"http://{HOST}:{engine_port}"}) as proxy:
            yield proxy

    @contextmanager
    def managed(self, slots: int) -> Iterator[Proxy]:
        """Runs Hostler on a GGUF file without weights, with default settings but for `parallel`.

        The stand-in engine has started by the time that this yields.
        """
        model_file = self._home / "bench.gguf"
        # Saved caches are good only for the same model file and program, so a later run must not write these again.
        if not model_file.exists():
            files.gguf(model_file, context_length=_TRAINED_CONTEXT, general={"tokenizer.chat_template": _CHAT_TEMPLATE})
            self._install_stand_in()
        with self.serving(models={MODEL: {"source": str(model_file), "parallel": slots}}) as proxy:
            _check_worker(proxy, slots)
            yield proxy

    def saved_caches(self) -> int:
        """Counts the saved caches with `hostler caches`, whose output begins with their number."""
        command = [sys.executable, "-m", "hostler", "caches"]
        output = subprocess.check_output(command, env=self._environment, cwd=self._home, text=True)
        return int(output.split()[0])

    def _install_stand_in(self) -> None:
        script = self._programs / "llama-server"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(_FREE_ENGINE)])} "$@"\n')
        script.chmod(0o755)


def _check_worker(proxy: Proxy, slots: int) -> None:
    """Stops the benchmark unless the managed worker is the one that it means to measure."""
    (worker,) = proxy.call("GET", "/hostler/status")["workers"]
    if worker["engine"] != "llama-server" or worker["parallel"] != slots or worker["context"] < _LEAST_CONTEXT:
        raise SystemExit(f"wanted a llama-server with {slots} slots and a context of {_LEAST_CONTEXT}, not {worker}")


@contextmanager
def _proxy(command: list, port: int, folder: Path, environment: Mapping[str, str]) -> Iterator[Proxy]:
    """Runs a proxy in `folder` with its log in a file there, and waits until it has answered a chat."""
    folder.mkdir(exist_ok=True)
    is_up = answers(port, "/v1/chat/completions", json=_HELLO, headers=_AUTHORIZATION)
    with (
        (folder / "log").open("w") as log,
        running(command, is_up, stdout=log, stderr=log, cwd=folder, env=environment) as process,
    ):
        yield Proxy(port, process.pid)
