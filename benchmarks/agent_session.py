"""How many prompt tokens each server reads in an agent's session, over the fewest possible. Exits 1 on a miss.

support/agent_session.py has the session. The models are miniatures, and the figures are counts, not timings.
`agent_session.py WORD...` runs only the servers whose names hold all of those words.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx
import psutil

from running import conclude, hostler, llama_server_router, ollama
from support import agent_session, real
from support.agent_session import CONTEXT, FAMILIES, Count

TARGET = 1.15
IDLE_SECONDS = 3  # Before the crash.
REPLY_TOKENS = 4
OTHER_CHAT = [{"role": "user", "content": "Hello"}]
# The miniatures' template, in the language that Ollama takes.
OLLAMA_TEMPLATE = (
    '{{ $last := 0 }}{{ range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}'
    "{{ if .Tools }}<|im_start|>system\n{{ json .Tools }}<|im_end|>\n{{ end }}"
    "{{ range $i, $m := .Messages }}<|im_start|>{{ .Role }}\n"
    '{{ if and (eq .Role "assistant") (gt $i $last) }}<think>\n</think>\n{{ end }}{{ .Content }}'
    "{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>{{ end }}'
    "<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n<think>\n</think>\n"
)


def ask(http: httpx.Client, model: str, messages: list[dict], tools: list[dict] | None) -> int:
    body = {"model": model, "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    reply = http.post("/v1/chat/completions", json=body | ({"tools": tools} if tools else {}))
    return agent_session.tokens_read(reply.raise_for_status().json()["usage"])


def crash(is_engine: Callable[[list[str]], bool]) -> None:
    """Kills the engine, among this benchmark's own processes, after an idle moment. The server gets time to notice."""
    time.sleep(IDLE_SECONDS)
    children = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    (engine,) = [child for child in children if is_engine(child.cmdline())]
    engine.kill()
    time.sleep(IDLE_SECONDS)


def with_hostler(engine: str, family: str, build: str | None = None) -> dict[str, Count]:
    env = real.older_llama_server(build) if build else {}
    with hostler(models={"a": real.miniature_variant(family, engine, context=CONTEXT, env=env)}) as http:

        def kill() -> None:
            (worker,) = http.get("/hostler/status").json()["workers"]
            command = psutil.Process(worker["pid"]).cmdline()
            crash(command.__eq__)

        return agent_session.play(
            partial(ask, http, "a"), partial(http.post, "/hostler/unload", json={"model": "a"}), kill
        )


def two_copies(family: str, folder: str) -> Path:
    """Puts a miniature into a folder as the model `a`, and another as `b`, which is there to swap it out."""
    Path(folder, "a.gguf").symlink_to(real.miniature(family, "llama-server"))
    Path(folder, "b.gguf").symlink_to(real.miniature("Devstral-Small-2-24B", "llama-server"))
    return Path(folder)


def with_router(family: str) -> dict[str, Count]:
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server_router(two_copies(family, folder), "-c", CONTEXT) as http,
    ):
        swap = partial(ask, http, "b", OTHER_CHAT, None)
        return agent_session.play(partial(ask, http, "a"), swap, partial(crash, lambda command: "--model" in command))


def with_ollama(family: str) -> dict[str, Count]:
    """Ollama's usage doesn't say what was cached, so the count comes from its debug log."""
    settings = {"OLLAMA_DEBUG": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("w") as log,
        ollama(two_copies(family, folder), f'TEMPLATE """{OLLAMA_TEMPLATE}"""', log, **settings) as http,
    ):

        def ask_and_count(messages: list[dict], tools: list[dict] | None) -> int:
            ask(http, "a", messages, tools)
            return int(re.findall(r"loading cache slot.* remaining=(\d+)", Path(log.name).read_text())[-1])

        swap = partial(ask, http, "b", OTHER_CHAT, None)
        return agent_session.play(ask_and_count, swap, partial(crash, lambda command: "runner" in command))


def main() -> None:
    servers = {
        "llama-server's router": with_router,
        "Ollama": with_ollama,
        "Hostler, llama-server": partial(with_hostler, "llama-server"),
        "Hostler, MLX": partial(with_hostler, "mlx-lm"),
        "Hostler, llama-server b9222": partial(with_hostler, "llama-server", build="llama-server-9222"),
        "Hostler, llama-server b6441": partial(with_hostler, "llama-server", build="llama-server-6441"),
        "Hostler, llama-cpp-python": partial(with_hostler, "llama-cpp-python"),
    }
    targets = {}
    for name, play in servers.items():
        for kind, family in FAMILIES.items():
            if not all(word in f"{name} {kind}" for word in sys.argv[1:]):
                continue
            try:
                counts = play(family)
            except httpx.HTTPStatusError as error:
                print(f"{name:30}{kind:16}can't run it: {error.response.text[:150]!r}", flush=True)
                counts = None
            ratio = agent_session.ratio(counts) if counts else float("inf")
            if counts:
                excess = {step: count.read - count.fewest for step, count in counts.items()}
                print(f"{name:30}{kind:16}{ratio:.2f}  tokens over the fewest: {json.dumps(excess)}", flush=True)
            if name in ("Hostler, llama-server", "Hostler, MLX"):
                targets[f"{name}, {kind}: {ratio:.2f} <= {TARGET}"] = ratio <= TARGET
    conclude(targets)


if __name__ == "__main__":
    main()
