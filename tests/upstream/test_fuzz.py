"""Whatever bytes a worker sends, the outcome is its true reply or one clear error."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler.dialects import ROUTES
from hostler.errors import HostlerError
from hostler.upstream.client import Client
from hostler.upstream.connection import Connection
from hostler.upstream.exchange import Exchange
from hostler.upstream.upstream import Sender, Upstream
from hostler_backends.engines.llama_server_adapter import LlamaServerAdapter
from support.harness import HELLO
from support.wire import cut

pytestmark = pytest.mark.slow

NAMES = "choices delta content text index finish_reason usage prompt_tokens tool_calls function name arguments id"
NAMES += " error message code timings logprobs reasoning reasoning_content prompt_tokens_details"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=3),
    max_leaves=8,
)
PARTS = st.dictionaries(st.sampled_from(NAMES.split()), JSON, max_size=2)
ODD_EVENT = JSON | st.builds(lambda top, choice, delta: {**top, "choices": [{**choice, "delta": delta}]}, *[PARTS] * 3)
FINISH = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


class Playback(asyncio.Transport):
    """Answers a request with the given pieces, one a turn of the loop, and then closes."""

    def __init__(self, pieces):
        self.pieces, self.closed, self.connection = list(pieces), False, Connection()
        self.connection.connection_made(self)

    def writelines(self, request):
        asyncio.get_running_loop().call_soon(self.play)

    def play(self):
        if self.closed or not self.pieces:
            self.closed = True
            return self.connection.connection_lost(None)
        self.connection.data_received(self.pieces.pop(0))
        return self.writelines(())

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True


def outcome(pieces, stream=False):
    """The client's reply, or the error."""

    async def connect():
        return Playback(pieces).connection

    async def run():
        client = Client("http://localhost/v1")
        client._connect = connect
        body = json.dumps({"model": "m", "messages": HELLO, "stream": stream}).encode()
        request, new_writer = ROUTES["/v1/chat/completions"].read(body)
        writer, written = new_writer(), b""
        upstream = Upstream("w", client, LlamaServerAdapter(model="m"), template_is_probed=True)
        with Exchange(upstream, request, Sender("id")) as exchange:
            while chunks := await exchange.read():
                written += writer.feed(chunks)
        return written + writer.finish(None)

    try:
        return asyncio.run(asyncio.wait_for(run(), 10))
    except HostlerError as error:
        return error


def http(events, framing):
    body = b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events) + b"data: [DONE]\n\n"
    if framing == "chunked":
        return b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    return b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (b"content-length: %d\r\n" % len(body) * (framing == "length"), body)


@st.composite
def replies(draw):
    words = draw(st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=4))
    events = [{"choices": [{"index": 0, "delta": {"content": word}}]} for word in words]
    return "".join(words), http([*events, FINISH], draw(st.sampled_from(["chunked", "length", "close"])))


def content(reply):
    return json.loads(reply)["choices"][0]["message"]["content"]


@given(replies(), st.data())
def test_a_reply_is_the_same_however_it_is_framed_and_cut(reply, data):
    assert content(outcome(cut(reply[1], data.draw))) == reply[0]


@given(replies(), st.data())
def test_a_reply_that_is_cut_short_is_never_taken_for_a_shorter_one(reply, data):
    result = outcome(cut(reply[1][: data.draw(st.integers(0, len(reply[1])))], data.draw))
    assert result.status == 502 if isinstance(result, HostlerError) else content(result) == reply[0]


@settings(max_examples=300)
@given(replies(), st.binary(max_size=6), st.integers(0, 6), st.data())
def test_damaged_bytes_give_json_or_an_error(reply, junk, lost, data):
    at = data.draw(st.integers(0, len(reply[1])))
    result = outcome(cut(reply[1][:at] + junk + reply[1][at + lost :], data.draw))
    assert result.message if isinstance(result, HostlerError) else json.loads(result)["model"] == "m"


@settings(max_examples=400)
@given(st.lists(ODD_EVENT, max_size=3), st.booleans())
def test_events_of_any_shape_give_a_reply_or_an_error(events, stream):
    result = outcome([http([*events, FINISH], "close")], stream)
    assert result.message if isinstance(result, HostlerError) else result.endswith(b"[DONE]\n\n" if stream else b"}")
