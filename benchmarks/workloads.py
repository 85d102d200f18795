"""The load that `overhead.py` puts on a proxy. Every reply is checked for its status and its tokens."""

import asyncio
import statistics
import time

import httptools
import psutil

from free_engine import HOST, WORD, compact

KEY = b"benchmark"


class Client(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.parser, self.done = transport, httptools.HttpResponseParser(self), None

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        if self.done and not self.done.done():
            self.done.set_exception(ConnectionError("the proxy closed the connection mid-reply"))

    def on_body(self, part):
        self.parts.append(part)
        if self.first is None and WORD in part:
            self.first = time.perf_counter()

    def on_message_complete(self):
        self.done.set_result(self.parser.get_status_code())

    async def ask(self, request: bytes, tokens: int) -> float:
        """Seconds to the first token."""
        self.parts, self.first, self.done = [], None, asyncio.get_running_loop().create_future()
        start = time.perf_counter()
        self.transport.write(request)
        status = await asyncio.wait_for(self.done, 120)
        reply = b"".join(self.parts)
        if status != 200 or reply.count(WORD) != tokens:
            raise SystemExit(f"wrong reply ({status}, {reply.count(WORD)} of {tokens} tokens): {reply[:300]!r}")
        return (self.first or time.perf_counter()) - start


def chat(port: int, tokens: int, gap_ms: int, stream: bool, messages: int, nonce: int) -> bytes:
    filler = 'The build failed on line 12 of "main.py".\n' * 23
    history = [{"role": ("user", "assistant")[i % 2], "content": f"{i} {filler}"} for i in range(messages - 1)]
    last = {"role": "user", "content": f"{nonce} {filler} tokens={tokens} gap_ms={gap_ms}"}
    body = compact({"model": "bench", "messages": [*history, last], "stream": stream})
    head = (
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: %b:%d\r\nauthorization: Bearer %b\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
    )
    return head % (HOST.encode(), port, KEY, len(body)) + body


async def run(port, clients, each, tokens, gap_ms=0, stream=True, messages=1) -> list[float]:
    async def one(index: int) -> list[float]:
        requests = [chat(port, tokens, gap_ms, stream, messages, index * each + n) for n in range(each)]
        await asyncio.sleep(index * gap_ms / 1000 / clients)
        transport, client = await asyncio.get_running_loop().create_connection(Client, HOST, port)
        try:
            return [await client.ask(request, tokens) for request in requests]
        finally:
            transport.close()

    return [t for times in await asyncio.gather(*map(one, range(clients))) for t in times]


def family(pid: int) -> list[psutil.Process]:
    top = psutil.Process(pid)
    return [top, *top.children(recursive=True)]


async def cpu_us(pid: int, work) -> float:
    def spent() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family(pid))

    before = spent()
    await work
    return (spent() - before) * 1e6


async def one_round(direct: int, port: int, pid: int) -> dict[str, float]:
    async def added(each: int, messages: int) -> float:
        through, straight = [statistics.median(await run(p, 1, each, 4, messages=messages)) for p in (port, direct)]
        return (through - straight) * 1e6

    await run(port, 16, 5, 4)
    return {
        "ttft_us": await added(200, 1),
        "agent_us": await added(50, 201),
        "request_us": await cpu_us(pid, run(port, 16, 100, 16, stream=False)) / 1600,
        "token_us": await cpu_us(pid, run(port, 64, 1, 300, gap_ms=10)) / (64 * 300),
        "rss_mb": sum(process.memory_info().rss for process in family(pid)) / 2**20,
    }
