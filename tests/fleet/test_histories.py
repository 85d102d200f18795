"""The real fleet and scheduler on random histories of requests, crashes, reloads and servers that come and go."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from hostler.errors import HostlerError
from hostler.fleet import State, Ticket
from hostler.variants import Variant
from support import prompts
from support.scheduling import variant
from support.world import BUDGET, EXIT_SECONDS, LOAD_SECONDS, SWAP_AFTER, play

LONGEST_REQUEST = 4

PROCESS = st.fixed_dictionaries(
    {
        "size": st.integers(0, 7),
        "shared": st.integers(0, 3),
        "parallel": st.integers(1, 3),
        "replicas": st.integers(1, 3),
        "pinned": st.sampled_from([False] * 4 + [True]),
        "preload": st.sampled_from([False] * 3 + [True]),
        "idle_unload": st.sampled_from([3, 900]),
    }
)
SERVER = st.fixed_dictionaries({"attached": st.just(True), "parallel": st.integers(1, 3)})
REQUESTS = ["request"] * 4 + ["conversation"] * 4 + ["alone"] * 2 + ["failing", "impatient", "either", "either"]
UPSETS = ["crash", "bad start", "load", "unload", "same config", "other args", "other replicas", "budget", "outage"]
EVENT = st.tuples(
    st.sampled_from([0, 0, 0.5, 1, 3, 7]),
    st.sampled_from(REQUESTS + UPSETS),
    st.integers(0, 3),
    st.sampled_from([0, 1, LONGEST_REQUEST]),
)

turn = cache(prompts.turn)


def catalog(shapes, budget, down=()):
    """The variants of these shapes, as the inventory gives them for this budget and with these servers down."""
    variants = []
    for number, shape in enumerate(shapes):
        each = variant(f"m{number}", rank=number, **shape)
        if each.footprint.of(1) > budget:
            each = each.unservable("It is too large.", too_large=True)
        elif number in down and not each.managed:
            each = each.unservable("Its server is down.")
        variants.append(each)
    return variants


class Story:
    """Plays one history's events in a world."""

    def __init__(self, world, shapes):
        self.world = world
        self.shapes = [dict(shape) for shape in shapes]
        self.requests = []
        self.others = []
        self.down = set()
        self.turns = Counter()

    def request(self, kind, number, seconds):
        options = {"fails": kind == "failing", "alone": kind == "alone"}
        if kind == "impatient":
            options["patience"] = 2
        if kind in ("conversation", "either"):
            self.turns[number] += 1
            options["fingerprint"] = turn(str(number), self.turns[number])
        numbers = [0, 1] if kind == "either" else [number]
        self.requests.append(asyncio.create_task(self.world.request(numbers, seconds, **options)))

    def upset(self, kind, number, amount):
        world = self.world
        if kind == "crash":
            for process in list(world.processes.values())[number : number + 1]:
                process.crash.set()
        elif kind == "bad start":
            world.doomed_starts += 1
        elif kind == "load":
            self.others.append(asyncio.create_task(self.load(number)))
        elif kind == "unload":
            self.others.append(asyncio.create_task(world.unload(number)))
        else:
            self.reload(kind, number, amount)

    def reload(self, kind, number, amount):
        budget = self.world.budget
        if kind == "other args":
            self.shapes[number]["args"] = (str(amount),)
        elif kind == "other replicas":
            self.shapes[number]["replicas"] = amount % 3 + 1
        elif kind == "budget":
            budget = BUDGET - amount
        elif kind == "outage":
            self.down ^= {number}
        self.world.reload(catalog(self.shapes, budget, self.down), budget)

    async def load(self, number):
        wanted = self.world.variants[number]
        if isinstance(wanted, Variant):
            with suppress(HostlerError):
                await self.world.fleet.load(Ticket(asyncio.get_running_loop().time(), [wanted]))


@settings(max_examples=3 * settings.default.max_examples)
@given(st.lists(st.one_of(PROCESS, PROCESS, SERVER), min_size=2, max_size=4), st.lists(EVENT, min_size=10, max_size=50))
def test_every_promise_holds_on_random_histories(shapes, events):
    async def tell(world):
        story = Story(world, shapes)
        for pause, kind, number, amount in events:
            await asyncio.sleep(pause)
            happen = story.request if kind in REQUESTS else story.upset
            happen(kind, number % len(shapes), amount)
        await asyncio.gather(*story.others)
        return await asyncio.gather(*story.requests)

    endings = ["left", "worker_failed", "worker_start_failed", "memory_pinned"]
    kinds = {kind for _, kind, _, _ in events}
    if kinds & {"budget", "outage"}:
        endings.append("unservable")
    if "outage" in kinds:
        endings.append("no_worker")
    for outcome in play(catalog(shapes, BUDGET), tell):
        if isinstance(outcome, str):
            assert outcome in endings
        else:
            # At worst, each event ahead of it costs one whole swap.
            assert outcome <= len(events) * (LONGEST_REQUEST + EXIT_SECONDS + LOAD_SECONDS) + SWAP_AFTER


@settings(max_examples=settings.default.max_examples // 5)
@given(st.lists(st.tuples(st.integers(1, BUDGET), st.integers(1, 4)), min_size=2, max_size=4))
def test_under_endless_traffic_nobody_starves(shapes):
    variants = catalog([{"size": size, "parallel": 4} for size, _ in shapes], BUDGET)

    async def client(world, number, seconds):
        loop = asyncio.get_running_loop()
        end = loop.time() + 300
        waits = []
        while loop.time() < end:
            waits.append(await world.request([number], seconds))
        return max(waits)

    async def story(world):
        clients = []
        for number, (_, count) in enumerate(shapes):
            clients += [client(world, number, LONGEST_REQUEST - each / 3) for each in range(count)]
        return await asyncio.gather(*clients)

    one_turn = LOAD_SECONDS + SWAP_AFTER + LONGEST_REQUEST + EXIT_SECONDS + 0.1
    assert max(play(variants, story)) <= len(variants) * one_turn


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=20), st.booleans())
def test_conversations_that_take_turns_always_return_to_their_workers(speakers, on_servers):
    shape = {"attached": True} if on_servers else {"replicas": 2, "preload": True}
    variants = [variant(name, **shape) for name in ("m0", "m1")]

    async def story(world):
        await asyncio.sleep(LOAD_SECONDS + 1)
        turns = Counter()
        for name in speakers:
            turns[name] += 1
            await world.request([0, 1], 1, fingerprint=turn(name, turns[name]))
        return world.reasons["it holds this conversation"]

    assert play(variants, story) == len(speakers) - len(set(speakers))


def test_alternating_requests_are_grouped_by_model():
    async def story(world):
        requests = []
        for number in range(16):
            requests.append(asyncio.create_task(world.request([number % 2], 1)))
            await asyncio.sleep(0.1)
        await asyncio.gather(*requests)
        assert {worker.state for worker in world.fleet.workers.values()} == {State.READY}
        return world.starts

    assert play(catalog([{"size": 8, "parallel": 4}] * 2, BUDGET), story) == 2


def test_two_clients_that_each_send_one_request_after_another_do_not_swap_for_each():
    async def client(world, number):
        for _ in range(8):
            await world.request([number], 0.5)
            await asyncio.sleep(0.05)

    async def story(world):
        await asyncio.gather(client(world, 0), client(world, 1))
        return world.starts

    assert play(catalog([{"size": 8}] * 2, BUDGET), story) == 2
