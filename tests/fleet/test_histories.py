"""The real fleet and scheduler on random histories, with pretend processes and a clock that jumps."""

import asyncio
import selectors
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock, patch

from hypothesis import given, settings
from hypothesis import strategies as st

from hostler.config import Settings, VariantSettings
from hostler.errors import HostlerError, worker_failed
from hostler.fleet import Fleet, State, Ticket, roster
from hostler.fleet import fleet as fleet_module
from hostler.variants import Variant
from hostler_backends.engines.command import Command
from hostler_backends.models.info import Format
from hostler_backends.models.memory import Footprint
from hostler_backends.process import LogTail

BUDGET, SWAP_AFTER, LOAD, EXIT, LONGEST_REQUEST = 10, 5, 2, 1, 4


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 1000.0
        selector = selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return []

    def time(self):
        return self.now


class World:
    """Knows which processes exist without asking the fleet, and checks each promise where it could be broken."""

    def __init__(self, variants):
        self.variants, self.processes, self.leases = variants, {}, []
        self.starts, self.doomed_starts, self.unloaded = 0, 0, set()
        self.fleet = Fleet(Mock(), Settings(swap_after=SWAP_AFTER, max_queue=1000), BUDGET)

    def used(self):
        return sum(v.footprint.of(sum(w.variant is v for w in self.processes)) for v in self.variants)

    def keeper(self, worker, program, fleet):
        """Stands in for Keeper."""
        stop, crash = asyncio.Event(), asyncio.Event()
        self.processes[worker] = crash
        self.starts += 1
        assert self.used() == fleet.reserved_bytes <= BUDGET
        assert sum(each.variant is worker.variant for each in self.processes) <= worker.variant.settings.replicas

        def asked_to_stop():
            assert worker not in self.leases
            assert not worker.variant.settings.pinned or worker.variant in self.unloaded
            stop.set()

        def check():
            asyncio.get_running_loop().call_later(0.5, fleet.checked, worker, True)

        return SimpleNamespace(
            stop=asked_to_stop, check=check, task=asyncio.create_task(self._live(worker, stop, crash))
        )

    async def _live(self, worker, stop, crash):
        self.doomed_starts, doomed = max(self.doomed_starts - 1, 0), self.doomed_starts > 0
        loop = asyncio.get_running_loop()
        loading = loop.call_later(LOAD, crash.set) if doomed else loop.call_later(LOAD, self.fleet.became_ready, worker)
        waits = [asyncio.create_task(event.wait()) for event in (stop, crash)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in (loading, *waits):
            each.cancel()
        self.fleet.ending(worker)
        await asyncio.sleep(EXIT)
        assert self.used() == self.fleet.reserved_bytes
        del self.processes[worker]
        self.fleet.ended(worker, "crashed" if crash.is_set() else None, LogTail())

    async def request(self, variants, seconds, fails=False, patience=None):
        """Returns how long it waited, or its error's code."""
        began = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(patience), self.fleet.lease(Ticket(began, variants)) as worker:
                waited = asyncio.get_running_loop().time() - began
                self.leases.append(worker)
                try:
                    assert worker.variant in variants
                    assert self.leases.count(worker) <= worker.variant.parallel
                    await asyncio.sleep(seconds)
                finally:
                    self.leases.remove(worker)
                if fails:
                    raise worker_failed("")
        except HostlerError as error:
            return error.code
        except TimeoutError:
            return "left"
        return waited


def variant(number, each, shared=0, parallel=2, **settings):
    return Variant(
        model=f"m{number}",
        settings=VariantSettings(**settings),
        format=Format.OTHER,
        adapter=Command(model=str(number)),
        parallel=parallel,
        footprint=Footprint(each, shared),
        rank=number,
    )


def play(variants, story):
    loop, errors = JumpingLoop(), []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    world = World(variants)

    async def main():
        world.fleet.sync(variants)
        result = await asyncio.wait_for(story(world), 100_000)
        assert (world.fleet.waiters, world.fleet.reserved_bytes) == ([], world.used())
        assert not any(worker.in_flight for worker in world.fleet.workers.values())
        world.unloaded.update(variants)
        await world.fleet.close()
        assert (world.processes, world.fleet.reserved_bytes) == ({}, 0)
        return result

    clock = SimpleNamespace(monotonic=loop.time)
    with (
        patch.multiple(fleet_module, Keeper=world.keeper, time=clock, log=Mock()),
        patch.multiple(roster, Watchdog=Mock(), time=clock),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        result = runner.run(main())
    assert errors == []
    return result


VARIANT = st.fixed_dictionaries(
    {
        "each": st.integers(0, 7),
        "shared": st.integers(0, 3),
        "parallel": st.integers(1, 3),
        "replicas": st.integers(1, 3),
        "pinned": st.sampled_from([False] * 4 + [True]),
        "preload": st.sampled_from([False] * 3 + [True]),
        "idle_unload": st.sampled_from([3, 900]),
    }
)
EVENT = st.tuples(
    st.sampled_from([0, 0, 0.5, 1, 3, 7]),
    st.sampled_from(["request"] * 8 + ["failing", "impatient", "either", "crash", "bad start", "load", "unload"]),
    st.integers(0, 3),
    st.sampled_from([0, 1, LONGEST_REQUEST]),
)


@settings(max_examples=300)
@given(st.lists(VARIANT, min_size=2, max_size=4), st.lists(EVENT, min_size=10, max_size=50))
def test_every_promise_holds_on_random_histories(shapes, events):
    variants = [variant(number, **shape) for number, shape in enumerate(shapes)]

    async def load(world, one):
        with suppress(HostlerError):
            await world.fleet.load([one])

    async def story(world):
        requests, others = [], []
        for pause, kind, number, seconds in events:
            await asyncio.sleep(pause)
            one = variants[number % len(variants)]
            if kind == "crash":
                for crash in list(world.processes.values())[number : number + 1]:
                    crash.set()
            elif kind == "bad start":
                world.doomed_starts += 1
            elif kind == "load":
                others.append(asyncio.create_task(load(world, one)))
            elif kind == "unload":
                world.unloaded.add(one)
                others.append(asyncio.create_task(world.fleet.unload([one])))
            else:
                wanted = variants[:2] if kind == "either" else [one]
                request = world.request(wanted, seconds, kind == "failing", 2 if kind == "impatient" else None)
                requests.append(asyncio.create_task(request))
        await asyncio.gather(*others)
        return await asyncio.gather(*requests)

    for outcome in play(variants, story):
        if isinstance(outcome, str):
            assert outcome in ("left", "worker_failed", "worker_start_failed", "memory_pinned")
        else:  # at worst, each event ahead of it costs one whole swap
            assert outcome <= len(events) * (LONGEST_REQUEST + EXIT + LOAD) + SWAP_AFTER


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, BUDGET), st.integers(1, 4)), min_size=2, max_size=4))
def test_under_endless_traffic_nobody_starves(shapes):
    variants = [variant(number, size, parallel=4) for number, (size, _) in enumerate(shapes)]

    async def client(world, one, number):
        end, waits = asyncio.get_running_loop().time() + 300, []
        while asyncio.get_running_loop().time() < end:
            waits.append(await world.request([one], LONGEST_REQUEST - number / 3))
        return max(waits)

    async def story(world):
        clients = [
            client(world, one, n) for one, (_, count) in zip(variants, shapes, strict=True) for n in range(count)
        ]
        return await asyncio.gather(*clients)

    one_turn = LOAD + SWAP_AFTER + LONGEST_REQUEST + EXIT + 0.1
    assert max(play(variants, story)) <= len(variants) * one_turn


def test_alternating_requests_are_grouped_by_model():
    variants = [variant(0, 8, parallel=4), variant(1, 8, parallel=4)]

    async def story(world):
        requests = []
        for number in range(16):
            requests.append(asyncio.create_task(world.request([variants[number % 2]], 1)))
            await asyncio.sleep(0.1)
        await asyncio.gather(*requests)
        assert {worker.state for worker in world.fleet.workers.values()} == {State.READY}
        return world.starts

    assert play(variants, story) == 2


def test_two_clients_that_each_send_one_request_after_another_do_not_swap_for_each():
    variants = [variant(0, 8), variant(1, 8)]

    async def client(world, one):
        for _ in range(8):
            await world.request([one], 0.5)
            await asyncio.sleep(0.05)

    async def story(world):
        await asyncio.gather(*(client(world, one) for one in variants))
        return world.starts

    assert play(variants, story) == 2
