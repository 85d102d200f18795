"""The load that `overhead.py` and `scaling.py` put on a proxy. Every reply is checked for its status and its tokens."""

import asyncio
import statistics
import time
from dataclasses import dataclass

import httptools

from free_engine import HOST, MODEL, WORD, compact
from proxies import KEY, Proxy

_FILLER = 'The build failed on line 12 of "main.py".\n' * 23  # about 1 KB
_REPLY_TIMEOUT_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Some clients that run at once, each of which sends its chats one after another on one connection.

    The chats all share their history, and differ from the start of their last message, which holds their number. So
    chats of one message are separate conversations.
    """

    clients: int
    requests_each: int
    tokens: int  # in each reply
    gap_ms: int = 0  # between tokens
    stream: bool = True
    messages: int = 1  # of 1 KB each
    first_number: int = 0

    @property
    def requests(self) -> int:
        return self.clients * self.requests_each


class _Client(asyncio.Protocol):
    """A minimal HTTP client, which takes little CPU from the proxy. httptools calls the `on_` methods."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._status: asyncio.Future[int] | None = None
        self._body_parts: list[bytes] = []
        self._first_token_at: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self._status and not self._status.done():
            self._status.set_exception(ConnectionError("the proxy closed the connection mid-reply"))

    def on_body(self, part: bytes) -> None:
        self._body_parts.append(part)
        if self._first_token_at is None and WORD in part:
            self._first_token_at = time.perf_counter()

    def on_message_complete(self) -> None:
        self._status.set_result(self._parser.get_status_code())

    async def ask(self, request: bytes, tokens: int) -> float:
        """Sends a request, checks that its reply has that many tokens, and returns the seconds to the first."""
        self._body_parts = []
        self._first_token_at = None
        self._status = asyncio.get_running_loop().create_future()
        sent_at = time.perf_counter()
        self._transport.write(request)
        status = await asyncio.wait_for(self._status, _REPLY_TIMEOUT_SECONDS)
        reply = b"".join(self._body_parts)
        if status != 200 or reply.count(WORD) != tokens:
            raise SystemExit(f"wrong reply ({status}, {reply.count(WORD)} of {tokens} tokens): {reply[:300]!r}")
        return (self._first_token_at or time.perf_counter()) - sent_at


def _chat_request(port: int, workload: Workload, number: int) -> bytes:
    """Encodes one chat as a whole HTTP request."""
    messages = []
    for index in range(workload.messages - 1):
        role = "assistant" if index % 2 else "user"
        messages.append({"role": role, "content": f"{index} {_FILLER}"})
    script = f"tokens={workload.tokens} gap_ms={workload.gap_ms}"
    messages.append({"role": "user", "content": f"{number} {_FILLER} {script}"})
    body = compact({"model": MODEL, "messages": messages, "stream": workload.stream})
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\n"
        f"host: {HOST}:{port}\r\n"
        f"authorization: Bearer {KEY}\r\n"
        "content-type: application/json\r\n"
        f"content-length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


async def send(port: int, workload: Workload) -> list[float]:
    """Sends a workload to a port, and returns each request's seconds to its first token."""

    async def run_client(index: int) -> list[float]:
        first = workload.first_number + index * workload.requests_each
        requests = [_chat_request(port, workload, first + offset) for offset in range(workload.requests_each)]
        # The clients start at even steps through one gap, so that their tokens do not all arrive together.
        await asyncio.sleep(workload.gap_ms / 1000 * index / workload.clients)
        transport, client = await asyncio.get_running_loop().create_connection(_Client, HOST, port)
        try:
            return [await client.ask(request, workload.tokens) for request in requests]
        finally:
            transport.close()

    by_client = await asyncio.gather(*(run_client(index) for index in range(workload.clients)))
    return [seconds for ttfts in by_client for seconds in ttfts]


async def warm_up(proxy: Proxy) -> None:
    """Opens the proxy's connections to its engine, and fills a managed worker's slots."""
    await send(proxy.port, Workload(clients=16, requests_each=5, tokens=4))


async def added_ttft_us(proxy: Proxy, engine_port: int, workload: Workload) -> float:
    """Measures how much later the median first token comes through the proxy than straight from the engine."""
    through_proxy = statistics.median(await send(proxy.port, workload))
    direct = statistics.median(await send(engine_port, workload))
    return (through_proxy - direct) * 1e6


async def cpu_per_request_us(proxy: Proxy, workload: Workload) -> float:
    before = _cpu_seconds(proxy)
    await send(proxy.port, workload)
    return (_cpu_seconds(proxy) - before) * 1e6 / workload.requests


async def cpu_per_token_us(proxy: Proxy, workload: Workload) -> float:
    return await cpu_per_request_us(proxy, workload) / workload.tokens


def resident_mb(proxy: Proxy) -> float:
    return sum(process.memory_info().rss for process in proxy.processes()) / 2**20


def _cpu_seconds(proxy: Proxy) -> float:
    times = [process.cpu_times() for process in proxy.processes()]
    return sum(each.user + each.system for each in times)
