"""Measures how long one heavy request holds up another client's stream, under a cap on Hostler's memory.

A stream gets a token every 2 ms from a scripted server, and its longest gap is taken while each request is sent. Every
shape of request is sent at a usual size, at ten times that, and at the limit of docs/security.md. With `--engine`, the
stream and the request share one real worker instead. Run it with tests/ on PYTHONPATH.
"""

import argparse
import base64
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from multiprocessing import Event, Process, Queue
from pathlib import Path

from running import conclude
from support import parrot, real, wire
from support.harness import HOSTLER, Hostler, Lab

TARGET_MS = 100
MEMORY_CAP = 2 * 2**30  # Of the address space, which counts each thread's stack and arena too.
MIB = 2**20
CHAT = "/v1/chat/completions"


def encode(**body: object) -> bytes:
    return json.dumps({"model": "heavy", **body}, ensure_ascii=False, separators=(",", ":")).encode()


def user(content: object) -> list:
    return [{"role": "user", "content": content}]


def text(size: int, words: str = 'a line of "code"\n') -> str:
    return words * (size // len(json.dumps(words, ensure_ascii=False)[1:-1].encode()) - 20)


def image(size: int) -> str:
    return base64.b64encode(b"\x89PNG\r\n" + os.urandom(size * 3 // 4 - 999)).decode()


def steps(count: int) -> list:
    """Makes an agent's history in Anthropic's terms."""
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": "b"}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "done " * 100}
    return [*user([result]), call] * count + user("Go")


def image_part(size: int) -> dict:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image(size)}"}}


# Each shape has its route, a function from a size to a body, the usual size, and the size at the limit.
SHAPES: dict[str, tuple[str, Callable[[int], bytes], int, int]] = {
    "text": (CHAT, lambda n: encode(messages=user(text(n))), 100_000, 8 * MIB),
    "text beyond ASCII": ("/v1/messages", lambda n: encode(messages=user(text(n, "日本語 é 😀\n"))), 100_000, 8 * MIB),
    "half a surrogate": (
        CHAT,
        lambda n: encode(messages=user(text(n) + "HALF")).replace(b"HALF", rb"\ud83d"),
        100_000,
        8 * MIB,
    ),
    "an image": (CHAT, lambda n: encode(messages=user([image_part(n)])), MIB, 64 * MIB),
    "an image, Ollama": (
        "/api/chat",
        lambda n: encode(messages=[{"role": "user", "images": [image(n)]}]),
        MIB,
        64 * MIB,
    ),
    "an agent's steps": ("/v1/messages", lambda n: encode(messages=steps(n)), 100, 8000),
    "system messages": (
        "/v1/responses",
        lambda n: encode(input=[{"role": "user", "content": "a" * 100}, {"role": "system", "content": "b" * 100}] * n),
        100,
        24_000,
    ),
    "fields": (CHAT, lambda n: encode(messages=user("Hi"), **dict.fromkeys(map(str, range(n)), 1)), 20, 249_000),
    "token ids": ("/v1/completions", lambda n: encode(prompt=[12345] * n), 10_000, 999_000),
    "vectors": ("/v1/embeddings", lambda n: encode(input=["some words"] * n, script={"echo": 5000}), 100, 20_000),
    "brackets": (CHAT, lambda n: b"[" * n, MIB, 64 * MIB),
    "empty lists": (CHAT, lambda n: b'{"a":[' + b"[]," * (n // 3 - 9) + b"1]}", MIB, 64 * MIB),
}


def listen(port: int, request: bytes, started, stop, result: Queue) -> None:
    """Reads a stream until it is told to stop, and reports its longest gap. It runs in a process of its own."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(request)
        connection.recv(MIB)
        arrivals = [time.monotonic()]
        started.set()
        while not stop.is_set():
            data = connection.recv(MIB)
            assert data, "the stream ended early"
            assert b"[DONE]" not in data, "the stream ended early"
            arrivals.append(time.monotonic())
    result.put(max((later - earlier for earlier, later in pairwise(arrivals)), default=0))


@contextmanager
def longest_gap(hostler: Hostler, **fields: object) -> Iterator[list[float]]:
    """Runs a stream during the block, and then puts its longest gap, in milliseconds, into the list."""
    started, stop, result = Event(), Event(), Queue()
    port = int(hostler.url.rpartition(":")[2])
    listener = Process(target=listen, args=(port, wire.request(stream=True, **fields), started, stop, result))
    listener.start()
    gap: list[float] = []
    try:
        assert started.wait(60)
        time.sleep(0.1)
        yield gap
        time.sleep(0.1)
        stop.set()
        gap.append(result.get(timeout=60) * 1000)
    finally:
        listener.kill()
        listener.join()


def send(hostler: Hostler, path: str, body: bytes) -> int:
    with hostler.http.stream("POST", path, content=body) as reply:
        for _ in reply.iter_raw():
            pass
    return reply.status_code


def peak_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def through_the_proxy(lab: Lab) -> dict[str, bool]:
    lab.program = ["prlimit", f"--as={MEMORY_CAP}", *HOSTLER]
    light = lab.scripted(quiet=True, gap=0.002, words=["a"], times=50_000).run()
    heavy = lab.scripted(quiet=True, models=["heavy"], owned_by="llamacpp").run()
    hostler = lab.hostler(servers={"light": light.url, "heavy": heavy.url})
    ticks = {"messages": user("Hi")}
    worst = 0.0
    statuses = set()
    print(f"{'longest gap (status, whole request)':36}{'usual':>24}{'ten times':>24}{'at the limit':>24}")
    for name, (path, make, usual, limit) in SHAPES.items():
        row = f"{name:36}"
        for size in (usual, 10 * usual, limit):
            body = make(size)
            with longest_gap(hostler, **ticks) as gap:
                began = time.monotonic()
                status = send(hostler, path, body)
                seconds = time.monotonic() - began
            row += f"{f'{gap[0]:.0f} ms ({status}, {seconds:.2f} s)':>24}"
            worst = max(worst, gap[0])
            statuses.add(status)
        print(row, flush=True)

    body = encode(messages=user([image_part(60 * 10**6)]), script={"silence": 3})
    with longest_gap(hostler, **ticks) as gap, ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda _: send(hostler, CHAT, body), range(40)))
    print(f"forty 60 MB bodies at once: {gap[0]:.0f} ms; {answers.count(200)} served, {answers.count(429)} got 429")
    print(f"Hostler's peak resident memory: {peak_mib(hostler.process.pid)} MiB")
    return {
        f"no stream waits over {TARGET_MS} ms": max(worst, gap[0]) <= TARGET_MS,
        "no request gets a server's error": max(*statuses, *answers) < 500,
    }


def on_an_engine(lab: Lab, engine: str) -> dict[str, bool]:
    """Sends prompts that are too long: the longest that the proxy lets through, and one that it refuses."""
    context = 32_768
    variant = real.parrot_variant(engine, context=context, args=real.ON_ONE_THREAD[engine], preload=True)
    hostler = lab.hostler(models={"m": variant | {"aliases": ["heavy"], "speculate": "off"}})
    pid = hostler.ready()[0]["pid"]
    worst = 0.0
    for characters in (2 * context, 32 * context, 6 * 10**6):
        body = encode(messages=user("word " * (characters // 5)))
        before = peak_mib(pid)
        with longest_gap(hostler, logit_bias=parrot.take("count forever")) as gap:
            status = send(hostler, CHAT, body)
        print(f"{engine}, {characters:,} characters: {gap[0]:.0f} ms, {status}, grew by {peak_mib(pid) - before} MiB")
        worst = max(worst, gap[0])
    return {f"no stream on {engine} waits over {TARGET_MS} ms": worst <= TARGET_MS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", choices=["llama-server", "mlx-lm"])
    arguments = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This needs Linux, for its cap on memory.")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), echo=False)
        with lab.stack:
            targets = on_an_engine(lab, arguments.engine) if arguments.engine else through_the_proxy(lab)
    conclude(targets)


if __name__ == "__main__":
    main()
