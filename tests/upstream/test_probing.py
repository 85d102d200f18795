"""When an attached llama-server's chat template is probed, and that a warm request never waits for that."""

import asyncio

import pytest

from hostler.errors import HostlerError
from hostler.upstream.client import Client
from hostler.upstream.exchange import Exchange
from hostler.upstream.upstream import Sender, Upstream
from hostler_backends.engines.adapter import Adapter
from hostler_backends.engines.llama_server_adapter import LlamaServerAdapter
from hostler_backends.protocol.request import Kind, Request
from support.histories import said

TWO_QUESTIONS = [said("user", "a"), said("user", "b")]
JOINED = [said("user", "a\n\nb")]


@pytest.fixture
def server(lab):
    return lab.scripted(template="alternating").run()


@pytest.fixture
async def upstream(server):
    upstream = Upstream("box", Client(f"{server.url}/v1"), LlamaServerAdapter(model="m"))
    yield upstream
    upstream.client.close()


async def chat(upstream):
    with Exchange(upstream, Request(kind=Kind.CHAT, messages=TWO_QUESTIONS), Sender("id")) as exchange:
        while await exchange.read():
            pass


def histories_sent(server):
    return [request["body"]["messages"] for request in server.seen("request")]


async def test_the_first_chats_share_one_run_of_the_probes_and_later_ones_ask_nothing(server, upstream):
    await asyncio.gather(*(chat(upstream) for _ in range(4)))
    renders = len(server.seen("render"))
    await chat(upstream)
    assert len(server.seen("render")) == renders
    assert histories_sent(server) == [JOINED] * 5
    await upstream.probe_template()
    assert len(server.seen("render")) == 2 * renders


async def test_a_chat_that_is_cancelled_doesnt_end_the_probes_for_another(server, upstream):
    first = asyncio.create_task(chat(upstream))
    second = asyncio.create_task(chat(upstream))
    await asyncio.sleep(0)
    first.cancel()
    await second
    assert histories_sent(server) == [JOINED]


async def test_a_chat_that_a_stricter_template_refuses_is_rewritten_and_sent_again(server, upstream):
    server.follow(template="lax")
    await chat(upstream)
    server.follow(template="alternating")
    await chat(upstream)
    assert histories_sent(server) == [TWO_QUESTIONS, TWO_QUESTIONS, JOINED]


async def test_a_chat_that_is_refused_for_another_reason_is_sent_once(server, upstream):
    await chat(upstream)
    server.follow(template="alternating", status=400)
    with pytest.raises(HostlerError, match="scripted failure"):
        await chat(upstream)
    assert histories_sent(server) == [JOINED, JOINED]


async def test_a_server_that_failed_is_probed_again(server, upstream):
    await chat(upstream)
    server.follow(template="lax", status=500)
    with pytest.raises(HostlerError):
        await chat(upstream)
    server.follow(template="lax")
    await chat(upstream)
    assert histories_sent(server)[-1] == TWO_QUESTIONS


@pytest.mark.parametrize(("status", "renders"), [(404, 1), (503, 2)])
async def test_a_server_without_the_route_is_asked_once_and_a_busy_one_again(server, upstream, status, renders):
    server.follow(template=status)
    await chat(upstream)
    await chat(upstream)
    assert len(server.seen("render")) == renders
    assert histories_sent(server) == [TWO_QUESTIONS] * 2


async def test_a_server_that_is_no_llama_server_is_not_probed(server, upstream):
    server.follow(template="lax")
    upstream.adapter = Adapter(model="m")
    await chat(upstream)
    assert server.seen("render") == []
