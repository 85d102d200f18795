"""What keeping the prompt cache gains: after a swap, and across two replicas. Exits 1 if a target is missed."""

import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx

from running import answers, client, conclude, first_token, free_port, hostler, running, words
from support import real

Chat = list[dict]
ROUNDS = 3


def turn(http: httpx.Client, model: str, chat: Chat, said: str) -> tuple[float, int, int, str]:
    """Seconds to the first token, prompt tokens, cached ones, and the worker."""
    chat.append({"role": "user", "content": said})
    reply = first_token(http, model, chat, 4)
    chat.append({"role": "assistant", "content": reply.text})
    return (
        reply.seconds,
        reply.usage["prompt_tokens"],
        reply.usage["prompt_tokens_details"]["cached_tokens"],
        reply.worker,
    )


def after_a_swap(name: str, http: httpx.Client, tokens: int, conversations: int) -> list[tuple]:
    """`a` answers each conversation, `b` takes its place, and the conversations return. The first pays for the load."""
    chats = [[{"role": "system", "content": "Be brief."}] for _ in range(conversations)]
    for chat in chats:
        turn(http, "a", chat, words(tokens))
    turn(http, "b", [], "Hi")
    returns = [turn(http, "a", chat, "And then?")[:3] for chat in chats]
    print(f"{name:34}" + "; ".join(f"{seconds:.2f} s, {cached} of {read} cached" for seconds, read, cached in returns))
    return returns


def swaps(folder: Path) -> dict[str, bool]:
    for name, source in (("a", real.Q8), ("b", real.Q4)):
        (folder / f"{name}.gguf").symlink_to(real.model(source))
    port, env = free_port(), {**os.environ, "HOME": str(folder), "LLAMA_CACHE": str(folder / "cache")}
    router = [
        "llama-server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--offline",
        "--models-dir",
        folder,
        "--models-max",
        1,
    ]
    with running(router, answers(port, "/health"), env=env), client(port) as http:
        peer = statistics.median(after_a_swap("llama-server's router", http, 1180, 1)[0][0] for _ in range(ROUNDS))
    other = {"source": str(folder / "b.gguf"), "memory": "1GiB", "context": 512}

    def ours(name: str, engine: str, tokens: int, conversations: int, **config: object) -> list[tuple]:
        models = {"a": real.chat_variant(engine, memory="1GiB", context=4096), "b": other}
        with hostler(memory="1GiB", models=models, **config) as http:
            return after_a_swap(name, http, tokens, conversations)

    one = sorted(ours("Hostler", "llama-server", 1180, 1)[0] for _ in range(ROUNDS))
    several, ratio = ours("Hostler, 3 conversations", "llama-server", 400, 3), one[ROUNDS // 2][0] / peer
    cold, warm = (
        ours("Hostler on MLX, saved_caches: 0", "mlx-lm", 120, 1, saved_caches=0),
        ours("Hostler on MLX", "mlx-lm", 120, 1),
    )
    return {
        f"at most a third of the router's time ({ratio:.2f})": ratio <= 1 / 3,
        f"on MLX, at most a third of the time without ({warm[0][0] / cold[0][0]:.2f})": warm[0][0] <= cold[0][0] / 3,
        "every conversation comes back cached": all(cached > 0.8 * read for _, read, cached in (*one, *several, *warm)),
    }


def converse(name: str, pick) -> list[list[tuple]]:
    """8 conversations of six turns at once. `pick(conversation, turn)` gives the client for a turn."""
    system = {"role": "system", "content": words(40)}

    def one(number: int) -> list[tuple]:
        chat, pauses, turns = [system], random.Random(number), []
        for count in range(6):
            time.sleep(pauses.uniform(0, 0.2))
            turns.append(turn(pick(number, count), "m", chat, words(30)))
        return turns

    began = time.monotonic()
    with ThreadPoolExecutor(8) as threads:
        chats = list(threads.map(one, range(8)))
    later = [each for turns in chats for each in turns[1:]]
    waits, share = [each[0] for each in later], sum(each[2] for each in later) / sum(each[1] for each in later)
    ttft = f"median {statistics.median(waits):.2f} s, mean {statistics.mean(waits):.2f} s"
    print(f"{name:36}{time.monotonic() - began:.1f} s; later turns: TTFT {ttft}, {share:.0%} of their tokens cached")
    return chats


def replicas() -> dict[str, bool]:
    with ExitStack() as stack:
        servers = []
        for port in (free_port(), free_port()):
            options = f"--host 127.0.0.1 --port {port} --offline -c 8192 -np 8 -kvu -t 1".split()
            stack.enter_context(
                running(["llama-server", "-m", real.model(real.Q8), *options], answers(port, "/health"))
            )
            servers.append(stack.enter_context(client(port)))
        order = iter(range(48))
        converse("round-robin over two llama-servers", lambda *_: servers[next(order) % 2])
    variant = real.chat_variant("llama-server", context=8192, replicas=2, parallel=8, preload=True, args=["-t", 1])
    with hostler(models={"m": variant}) as http:
        while json.dumps(http.get("/hostler/status").json()["workers"]).count('"ready"') < 2:
            time.sleep(0.1)
        chats = converse("Hostler", lambda *_: http)
    stays = statistics.mean(turns[n][3] == turns[n - 1][3] for turns in chats for n in range(1, 6))
    return {
        f"95% of later turns stay ({stays:.0%})": stays >= 0.95,
        "both replicas work": len({turns[-1][3] for turns in chats}) == 2,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        conclude(swaps(Path(scratch)) | replicas())
