"""A stand-in for an engine on a machine of its own. It sleeps for as long as an engine would compute.

It has 4 slots, queues further requests, and keeps the last 8 conversations as a prefix cache. As on a real engine, one
step decodes a token for every slot and reads a batch of one prompt, so a prefill slows its neighbours down.
"""

import argparse
import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import uvicorn

MODEL = "bench"
SLOTS = 4

_CACHED_CONVERSATIONS = 8
_BATCH_TOKENS = 512
_PREFILL_SECONDS = 0.0004  # For each token, at a slowness of 1.
_DECODE_SECONDS = 0.008
_COST_OF_NEIGHBOUR = 0.15  # What each further slot adds to a step, as a share of it.
_LIFETIME_SECONDS = 3600  # It exits by itself, in case whoever started it is gone.


@dataclass
class Job:
    """One request. Each word of its messages is a token."""

    prompt: list[str]
    unwritten: int
    cached: int = 0
    unread: int = 0
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)


def common_length(one: list[str], other: list[str]) -> int:
    differences = (position for position, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


class Engine:
    def __init__(self, slowness: float) -> None:
        self._slowness = slowness
        self._queue: deque[Job] = deque()
        self._running: list[Job] = []
        self._cache: deque[list[str]] = deque(maxlen=_CACHED_CONVERSATIONS)
        self._has_work = asyncio.Event()

    async def generate(self, job: Job) -> AsyncIterator[str]:
        count = job.unwritten
        self._queue.append(job)
        self._has_work.set()
        for _ in range(count):
            yield await job.tokens.get()

    async def run(self) -> None:
        clock = asyncio.get_running_loop().time
        while await self._has_work.wait():
            # Steps keep to a timetable, so that late wake-ups don't add up.
            due = clock()
            while self._queue or self._running:
                while self._queue and len(self._running) < SLOTS:
                    self._admit(self._queue.popleft())
                due += self._begin_step() * self._slowness
                await asyncio.sleep(due - clock())
                self._write_tokens()
            self._has_work.clear()

    def _admit(self, job: Job) -> None:
        job.cached = max((common_length(job.prompt, each) for each in self._cache), default=0)
        job.unread = len(job.prompt) - job.cached
        self._running.append(job)

    def _begin_step(self) -> float:
        decoding = sum(1 for job in self._running if not job.unread)
        seconds = _DECODE_SECONDS * (1 + _COST_OF_NEIGHBOUR * (decoding - 1)) if decoding else 0
        if reading := next((job for job in self._running if job.unread), None):
            batch = min(reading.unread, _BATCH_TOKENS)
            reading.unread -= batch
            seconds += batch * _PREFILL_SECONDS
        return seconds

    def _write_tokens(self) -> None:
        for job in [job for job in self._running if not job.unread]:
            job.tokens.put_nowait(" word")
            job.unwritten -= 1
            if not job.unwritten:
                self._running.remove(job)
                self._remember(job.prompt)

    def _remember(self, prompt: list[str]) -> None:
        for earlier_turn in [each for each in self._cache if prompt[: len(each)] == each]:
            self._cache.remove(earlier_turn)
        self._cache.append(prompt)


async def answer_chat(engine: Engine, request: dict, send) -> None:
    prompt = [word for message in request["messages"] for word in message["content"].split()]
    count = request.get("max_tokens") or request.get("max_completion_tokens") or 1
    job = Job(prompt, count)
    head = {"id": "chatcmpl-0", "created": 1, "model": MODEL, "object": "chat.completion.chunk"}

    def usage() -> dict:
        counts = {"prompt_tokens": len(prompt), "completion_tokens": count, "total_tokens": len(prompt) + count}
        return counts | {"prompt_tokens_details": {"cached_tokens": job.cached}}

    async def send_event(**fields: object) -> None:
        body = f"data: {json.dumps(head | fields)}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})

    if not request.get("stream"):
        message = {"role": "assistant", "content": "".join([token async for token in engine.generate(job)])}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        await send_json(send, head | {"object": "chat.completion", "choices": [choice], "usage": usage()})
        return
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    async for token in engine.generate(job):
        await send_event(choices=[{"index": 0, "delta": {"content": token}, "finish_reason": None}])
    await send_event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
    await send_event(choices=[], usage=usage())
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def send_json(send, value: object, status: int = 200) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": json.dumps(value).encode()})


async def serve(port: int, slowness: float) -> None:
    engine = Engine(slowness)

    async def app(scope: dict, receive, send) -> None:
        if scope["path"] == "/v1/chat/completions":
            parts = [await receive()]
            while parts[-1].get("more_body"):
                parts.append(await receive())
            await answer_chat(engine, json.loads(b"".join(part.get("body", b"") for part in parts)), send)
        elif scope["path"] == "/v1/models":
            await send_json(send, {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": MODEL}]})
        else:
            await send_json(send, {}, 200 if scope["path"].startswith("/health") else 404)

    config = uvicorn.Config(app, "127.0.0.1", port, lifespan="off", log_level="warning", timeout_keep_alive=600)
    tasks = [asyncio.create_task(engine.run()), asyncio.create_task(uvicorn.Server(config).serve())]
    await asyncio.wait(tasks, timeout=_LIFETIME_SECONDS, return_when=asyncio.FIRST_COMPLETED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("slowness", type=float, help="how many times as long everything takes")
    asyncio.run(serve(**vars(parser.parse_args())))
