"""The event loop's timers, and a whole Hostler across a Mac's sleep. The sleeps here are the ones under test."""

import asyncio
import contextvars
import gc
import math
import time
import weakref
from contextlib import closing

import pytest
import uvloop

from hostler.loop import AwakeLoop
from hostler.upstream.client import Client
from support.harness import text_of, wait_until
from support.mac import Mac

WHOLE = "one two three"
PATIENCE = 3
NIGHT = PATIENCE + 1


@pytest.fixture
def clock(monkeypatch):
    """A monotonic clock that stands still, as in a sleep, until the test moves it."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


async def let_libuv_run():
    """Waits for several times as long as the timers below, by libuv's own clock."""
    passed = asyncio.Event()
    uvloop.Loop.call_later(asyncio.get_running_loop(), 0.05, passed.set)
    await passed.wait()


async def time_out():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await asyncio.Future()


@pytest.mark.parametrize(
    "wait", [time_out, lambda: asyncio.sleep(0.01), lambda: asyncio.wait([asyncio.Future()], timeout=0.01)]
)
def test_a_wait_ends_only_when_the_machine_has_been_awake_for_it(clock, wait):
    async def scenario():
        waiting = asyncio.create_task(wait())
        await let_libuv_run()
        assert not waiting.done()
        clock[0] += 0.01
        await waiting

    uvloop.run(scenario(), loop_factory=AwakeLoop)


def test_a_timer_that_outlasts_a_sleep_keeps_its_arguments_and_context_and_can_be_cancelled(clock):
    variable = contextvars.ContextVar("variable")
    calls = []

    async def scenario():
        loop = asyncio.get_running_loop()
        timers = {}
        for name, delay in {"kept": 0.01, "cancelled": 0.01, "never": math.inf}.items():
            variable.set(name)
            timers[name] = loop.call_later(delay, lambda word: calls.append((word, variable.get())), name)
        await let_libuv_run()
        timers["cancelled"].cancel()
        assert (timers["cancelled"].cancelled(), timers["kept"].when()) == (True, 0.01)
        clock[0] += 1
        await let_libuv_run()

    uvloop.run(scenario(), loop_factory=AwakeLoop)
    assert calls == [("kept", "kept")]


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_spent_timer_keeps_nothing_alive(cancelled):
    async def scenario():
        owner = asyncio.Event()
        owner.timer = asyncio.get_running_loop().call_later(0.01, owner.set)
        if cancelled:
            owner.timer.cancel()
        else:
            await owner.wait()
        return weakref.ref(owner)

    gc.disable()
    try:
        assert uvloop.run(scenario(), loop_factory=AwakeLoop)() is None
    finally:
        gc.enable()


async def test_a_connection_that_was_idle_through_a_sleep_is_not_reused(monkeypatch):
    async def answer(reader, writer):
        with closing(writer):
            while await reader.read(1000):
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    async def connection_used():
        connection = await client.get("/")
        await connection.read_all(1)
        client.release(connection)
        return connection

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        with closing(Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")) as client:
            first = await connection_used()
            assert await connection_used() is first
            morning = time.time() + 8 * 3600
            monkeypatch.setattr(time, "time", lambda: morning)
            assert await connection_used() is not first


@pytest.mark.slow
def test_a_sleep_fails_no_start_no_reply_and_no_queued_request_and_counts_as_no_time(lab, later):
    mac = Mac(lab)
    busy = lab.scripted()
    starting = lab.scripted(gate="loaded", gate_after=0)
    models = {
        "busy": busy.variant(parallel=1, preload=True, stall_timeout=PATIENCE),
        "starting": starting.variant(start_timeout=PATIENCE),
    }
    hostler = lab.hostler(models=models)
    hostler.ready()
    began = time.monotonic()
    replies = [later(hostler.chat, "busy", stream=True, script={"gate": "go", "gate_after": 1})]
    wait_until(hostler.in_flight)
    replies.append(later(hostler.chat, "busy"))
    wait_until(lambda: hostler.metric("requests_queued", model="busy"))
    replies.append(later(hostler.chat, "starting"))
    wait_until(lambda: starting.seen("start"))
    pids = [worker["pid"] for worker in hostler.workers()]

    mac.sleep(NIGHT, hostler.process.pid, *pids)
    assert [worker["pid"] for worker in hostler.workers()] == pids
    starting.open("loaded")
    busy.open("go")
    assert [text_of(reply.result()) for reply in replies] == [WHOLE] * 3
    awake = time.monotonic() - began - NIGHT
    assert hostler.metric("worker_starts_total") == 2
    assert hostler.metric("request_duration_seconds_sum") < 3 * awake
    assert hostler.metric("worker_load_seconds_sum", model="starting") < awake


@pytest.mark.slow
def test_a_sleep_does_not_use_up_the_time_for_draining(lab, later):
    mac = Mac(lab)
    worker = lab.scripted()
    hostler = lab.hostler(models={"m": worker.variant()}, drain_timeout=PATIENCE)
    reply = later(hostler.chat, script={"gate": "go", "gate_after": 1})
    wait_until(hostler.in_flight)
    pid = hostler.workers()[0]["pid"]
    hostler.process.terminate()
    hostler.logs("stopping")
    mac.sleep(NIGHT, hostler.process.pid, pid)
    time.sleep(0.3)  # Hostler would end the request at its next tick.
    worker.open("go")
    assert text_of(reply.result()) == WHOLE
