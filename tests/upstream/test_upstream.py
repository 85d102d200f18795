"""The HTTP client and the event parser, against bytes that the test writes itself."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.upstream.client import Client
from hostler.upstream.connection import Broken
from hostler.upstream.sse import MAX_EVENT_BYTES, EventParser
from hostler_backends.splitter import Stops
from support.wire import cut

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
LINE = st.text(st.characters(exclude_characters="\r\n", codec="utf-8"), max_size=8).map(str.encode)


@given(
    st.lists(st.lists(LINE, min_size=1, max_size=3), max_size=4), st.sampled_from([b"\n", b"\r", b"\r\n"]), st.data()
)
def test_events_survive_any_framing_and_any_cuts(events, newline, data):
    stream = data.draw(st.sampled_from([b"", b"\xef\xbb\xbf"]))
    for lines in events:
        for line in lines:
            space = b" " if line.startswith(b" ") or data.draw(st.booleans()) else b""
            stream += b"data:" + space + line + newline
            stream += data.draw(st.sampled_from([b"", b": note" + newline, b"id: 7" + newline]))
        stream += newline * data.draw(st.integers(1, 2))
    parser = EventParser()
    parsed = [event for piece in cut(stream, data.draw) for event in parser.feed(piece)]
    assert parsed == [(b"", b"\n".join(lines)) for lines in events]


def test_an_endless_event_is_refused():
    with pytest.raises(Broken):
        EventParser().feed(b"data: " + b"x" * MAX_EVENT_BYTES)


@given(
    st.text("ab\u00e9\U0001f600", max_size=12),
    st.lists(st.text("ab\u00e9", min_size=2, max_size=2), max_size=2),
    st.data(),
)
def test_text_ends_before_the_first_stop_string_however_tokens_cut_it(text, stops, data):
    splitter = Stops(stops)
    out = "".join(map(splitter.before, cut(text, data.draw))) + splitter.flush()
    assert out == text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


@asynccontextmanager
async def serving(*conversations):
    """Each new connection gives the next conversation's replies, one a request, and then closes."""
    scripts, writers = iter(conversations), []

    async def handle(reader, writer):
        writers.append(writer)
        for reply in next(scripts):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(reply)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        client = Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield client, writers
        client.close()


async def fetch(client):
    connection = await client.get("/")
    body = await connection.read_all(2**30)
    client.release(connection)
    return body


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.0 200 OK\r\n\r\nhi",
        b"HTTP/1.1 103 Early Hints\r\ncontent-length: 0\r\n\r\nHTTP/1.1 200 OK\r\nconnection: close\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\nh\r\n1\r\ni\r\n0\r\nafter: 1\r\n\r\n",
        OK + OK,
    ],
)
async def test_every_way_of_ending_a_body(reply):
    async with serving([reply]) as (client, _):
        assert await fetch(client) == b"hi"


@pytest.mark.parametrize(
    "reply",
    [b"", b"SSH-2.0\r\n", OK[:20], OK[:-1], b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n"],
)
async def test_a_reply_that_is_cut_short_is_no_reply(reply):
    async with serving([reply]) as (client, _):
        with pytest.raises(Broken):
            await fetch(client)


async def test_a_connection_is_reused_and_a_stale_one_is_replaced():
    async with serving([OK, OK, b""], [OK]) as (client, writers):
        assert [await fetch(client), await fetch(client), len(writers)] == [b"hi", b"hi", 1]
        assert [await fetch(client), len(writers)] == [b"hi", 2]


async def test_a_reader_that_lags_holds_the_worker_back():
    size = 64 * 2**20
    async with serving([b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * size]) as (client, _):
        connection = await client.get("/")
        for _ in range(1000):  # turns of the loop, in each of which it could have read more
            await asyncio.sleep(0)
        assert connection.received < 2**20
        assert len(await connection.read_all(size)) == size
