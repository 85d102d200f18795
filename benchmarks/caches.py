"""What keeping the prompt cache gains: after a swap, and across two replicas. Exits 1 if a target is missed."""

import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, pairwise, repeat
from pathlib import Path
from statistics import mean, median

import httpx

from running import (
    answers,
    client,
    conclude,
    free_port,
    hostler,
    llama_server_command,
    llama_server_router,
    running,
    stream_reply,
    words,
)
from support import real

ROUNDS = 3
LONG_PROMPT_TOKENS = 1180
CONVERSATIONS = 8
TURNS = 6

Chat = list[dict]


@dataclass(frozen=True)
class Turn:
    """What one turn of a conversation cost, and which worker answered it."""

    ttft_seconds: float
    prompt_tokens: int
    cached_tokens: int
    worker: str | None


def take_turn(http: httpx.Client, model: str, chat: Chat, message: str) -> Turn:
    """Adds the user's message to a chat, and then the model's reply."""
    chat.append({"role": "user", "content": message})
    reply = stream_reply(http, model, chat, 4)
    chat.append({"role": "assistant", "content": reply.text})
    cached_tokens = reply.usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(reply.ttft_seconds, reply.usage["prompt_tokens"], cached_tokens, reply.worker)


def turns_after_swap(label: str, http: httpx.Client, tokens: int, conversations: int) -> list[Turn]:
    """Starts some conversations with model `a`, swaps it out for `b`, and returns each conversation's next turn.

    The first of those turns includes loading `a` again.
    """
    chats = [[{"role": "system", "content": "Be brief."}] for _ in range(conversations)]
    for chat in chats:
        take_turn(http, "a", chat, words(tokens))
    take_turn(http, "b", [], "Hi")
    turns = [take_turn(http, "a", chat, "And then?") for chat in chats]
    figures = [f"{turn.ttft_seconds:.2f} s, {turn.cached_tokens} of {turn.prompt_tokens} cached" for turn in turns]
    print(f"{label:34}{'; '.join(figures)}")
    return turns


def measure_swaps(folder: Path) -> dict[str, bool]:
    """Compares the turn after a swap on Hostler with that on llama-server's router, and on MLX with no saved caches."""
    (folder / "a.gguf").symlink_to(real.model(real.Q8))
    (folder / "b.gguf").symlink_to(real.model(real.Q4))

    def on_hostler(label: str, engine: str, tokens: int, conversations: int = 1, **config: object) -> list[Turn]:
        # Each model claims the whole memory budget, so loading one evicts the other.
        models = {
            "a": real.chat_variant(engine, memory="1GiB", context=4096),
            "b": {"source": str(folder / "b.gguf"), "memory": "1GiB", "context": 512},
        }
        with hostler(memory="1GiB", models=models, **config) as http:
            return turns_after_swap(label, http, tokens, conversations)

    router_turns = []
    with llama_server_router(folder) as http:
        for _ in range(ROUNDS):
            router_turns += turns_after_swap("llama-server's router", http, LONG_PROMPT_TOKENS, conversations=1)
    hostler_turns = []
    for _ in range(ROUNDS):
        hostler_turns += on_hostler("Hostler", "llama-server", LONG_PROMPT_TOKENS)
    shared_worker_turns = on_hostler("Hostler, 3 conversations", "llama-server", 400, conversations=3)
    (mlx_cold,) = on_hostler("Hostler on MLX, saved_caches: 0", "mlx-lm", 120, saved_caches=0)
    (mlx_warm,) = on_hostler("Hostler on MLX", "mlx-lm", 120)

    ratio = median(turn.ttft_seconds for turn in hostler_turns) / median(turn.ttft_seconds for turn in router_turns)
    mlx_ratio = mlx_warm.ttft_seconds / mlx_cold.ttft_seconds
    restored = [*hostler_turns, *shared_worker_turns, mlx_warm]
    return {
        f"at most a third of the router's time ({ratio:.2f})": ratio <= 1 / 3,
        f"on MLX, at most a third of the time without ({mlx_ratio:.2f})": mlx_ratio <= 1 / 3,
        "every conversation comes back cached": all(turn.cached_tokens > 0.8 * turn.prompt_tokens for turn in restored),
    }


def converse(label: str, clients: Iterator[httpx.Client]) -> list[list[Turn]]:
    """Holds several conversations at once, and returns the turns of each. Every turn takes the next of `clients`."""
    system_message = {"role": "system", "content": words(40)}

    def hold_conversation(number: int) -> list[Turn]:
        chat = [system_message]
        pauses = random.Random(number)
        turns = []
        for _ in range(TURNS):
            time.sleep(pauses.uniform(0, 0.2))
            turns.append(take_turn(next(clients), "m", chat, words(30)))
        return turns

    began = time.monotonic()
    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        conversations = list(threads.map(hold_conversation, range(CONVERSATIONS)))
    seconds = time.monotonic() - began

    later_turns = [turn for turns in conversations for turn in turns[1:]]
    ttfts = [turn.ttft_seconds for turn in later_turns]
    cached_share = sum(turn.cached_tokens for turn in later_turns) / sum(turn.prompt_tokens for turn in later_turns)
    print(
        f"{label:36}{seconds:.1f} s; later turns: TTFT median {median(ttfts):.2f} s, mean {mean(ttfts):.2f} s, "
        f"{cached_share:.0%} of their tokens cached"
    )
    return conversations


def measure_replicas() -> dict[str, bool]:
    """Compares Hostler's cache affinity over two replicas with round-robin over two llama-servers."""
    with ExitStack() as stack:
        clients = []
        for _ in range(2):
            port = free_port()
            command = llama_server_command(port, "-m", real.model(real.Q8), "-c", 8192, "-np", 8, "-kvu", "-t", 1)
            stack.enter_context(running(command, answers(port, "/health")))
            clients.append(stack.enter_context(client(port)))
        converse("round-robin over two llama-servers", cycle(clients))

    variant = real.chat_variant("llama-server", context=8192, replicas=2, parallel=8, preload=True, args=["-t", 1])
    with hostler(models={"m": variant}) as http:
        while ready_workers(http) < 2:
            time.sleep(0.1)
        conversations = converse("Hostler", repeat(http))
    stayed = [earlier.worker == later.worker for turns in conversations for earlier, later in pairwise(turns)]
    stayed_share = stayed.count(True) / len(stayed)
    last_workers = {turns[-1].worker for turns in conversations}
    return {
        f"95% of later turns stay ({stayed_share:.0%})": stayed_share >= 0.95,
        "both replicas work": len(last_workers) == 2,
    }


def ready_workers(http: httpx.Client) -> int:
    states = [worker["state"] for worker in http.get("/hostler/status").json()["workers"]]
    return states.count("ready")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        conclude(measure_swaps(Path(folder)) | measure_replicas())


if __name__ == "__main__":
    main()
