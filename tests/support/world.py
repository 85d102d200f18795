"""The real fleet and scheduler in a pretend world: its processes are tasks, and its clock jumps to the next timer."""

import asyncio
import selectors
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock, patch

from hostler.config import Settings
from hostler.errors import HostlerError, Retry, worker_failed
from hostler.fleet import Fleet, State, Ticket, roster
from hostler.fleet import fleet as fleet_module
from hostler.fleet.supervisor import Fault
from hostler.variants import Variant

from .prompts import ANY_REQUEST

BUDGET = 10
SWAP_AFTER = 5
LOAD_SECONDS = 2
EXIT_SECONDS = 1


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


class PretendProcess:
    """Stands in for a ProcessSupervisor and its process."""

    def __init__(self, world, worker):
        self._world = world
        self._worker = worker
        self._stop = asyncio.Event()
        self.crash = asyncio.Event()

    def start(self):
        self._world.process_started(self._worker, self)
        self._task = asyncio.create_task(self._live())

    def check(self):
        asyncio.get_running_loop().call_later(0.5, self._world.fleet.checked, self._worker, True)

    def stop(self):
        self._world.check_stop(self._worker)
        self._stop.set()

    async def wait_until_ended(self):
        await asyncio.shield(self._task)

    async def _live(self):
        world = self._world
        loop = asyncio.get_running_loop()
        if world.doomed_starts:
            world.doomed_starts -= 1
            loading = loop.call_later(LOAD_SECONDS, self.crash.set)
        else:
            loading = loop.call_later(LOAD_SECONDS, world.fleet.became_ready, self._worker)
        waits = [asyncio.create_task(event.wait()) for event in (self._stop, self.crash)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for each in (loading, *waits):
            each.cancel()
        world.fleet.ending(self._worker)
        await asyncio.sleep(EXIT_SECONDS)
        assert world.used_memory() == world.fleet.reserved_bytes
        del world.processes[self._worker]
        world.fleet.ended(
            self._worker, Fault("crashed", died=True, may_be_chance=True) if self.crash.is_set() else None
        )


class World:
    """Knows which processes and requests exist without asking the fleet, and checks each promise where it could break.

    Variants are known by their positions in the catalog, which a reload keeps.
    """

    def __init__(self, variants):
        self.variants = list(variants)
        self.budget = BUDGET
        self.processes = {}
        self.starts = 0
        self.doomed_starts = 0  # So many of the next starts will fail.
        self.released = set()  # Pinned workers that an unload or a reload has let go.
        self.reasons = Counter()
        self._running = []  # The worker of each running request, and whether that request must be alone.
        self._settings = Settings(swap_after=SWAP_AFTER, max_queue=1000)
        self.fleet = Fleet(Mock(), self._settings, BUDGET)

    def used_memory(self):
        sizes = Counter(worker.group for worker in self.processes)
        return sum(group.variant.footprint.of(size) for group, size in sizes.items())

    def process_started(self, worker, process):
        before = self.used_memory()
        self.processes[worker] = process
        self.starts += 1
        assert self.used_memory() == self.fleet.reserved_bytes
        # After a reload has lowered the budget, workers that are on their way out may still be over it.
        assert self.used_memory() <= self.budget or self.used_memory() == before
        assert sum(each.group is worker.group for each in self.processes) <= worker.variant.settings.replicas

    def check_stop(self, worker):
        assert worker not in [each for each, _ in self._running]
        assert not worker.variant.settings.pinned or worker in self.released

    def reload(self, variants, budget):
        self.variants = list(variants)
        self.budget = budget
        kept = {worker: worker.state for worker in self.processes if self._must_survive_reload(worker)}
        self.released |= self.processes.keys() - kept.keys()
        self.fleet.configure(self._settings, budget)
        self.fleet.sync(self.variants)
        assert all(not worker.group.retired for worker in kept)

    def _must_survive_reload(self, worker):
        """Whether the new catalog has the worker's variant as it runs, and room for all that is running."""
        same = [each for each in self.variants if isinstance(each, Variant) and each.runs_like(worker.variant)]
        if worker.group.retired or not same or self.used_memory() > self.budget:
            return False
        return same[0].settings.replicas >= len(worker.group.workers)

    async def unload(self, number):
        variant = self.variants[number]
        self.released |= {worker for worker in self.processes if worker.variant is variant}
        await self.fleet.unload([variant])

    async def request(self, numbers, seconds, fails=False, patience=None, **ticket):
        """Runs a request on one of these variants. It returns how long it waited, or how it ended early."""
        arrived = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(patience):
                while True:
                    variants = [self.variants[n] for n in numbers if isinstance(self.variants[n], Variant)]
                    if not variants:
                        return "unservable"
                    try:
                        return await self._try(Ticket(arrived, variants, **ticket), seconds, fails)
                    except HostlerError as error:
                        # As the relay does, it asks the new catalog after a reload.
                        if error.retry is not Retry.AFRESH:
                            return error.code
        except TimeoutError:
            return "left"

    async def _try(self, ticket, seconds, fails):
        async with self.fleet.lease(ticket) as grant, grant.worker.cache.use(ticket.fingerprint, ANY_REQUEST):
            waited = asyncio.get_running_loop().time() - ticket.arrived
            worker = grant.worker
            self.reasons[grant.reason] += 1
            assert any(worker.variant.runs_like(variant) for variant in ticket.variants)
            neighbours = [alone for each, alone in self._running if each is worker]
            assert len(neighbours) < worker.variant.concurrency
            assert not any(neighbours), "it joined a request that must be alone"
            assert not (ticket.alone and neighbours), "it must be alone, and isn't"
            self._running.append((worker, ticket.alone))
            try:
                await asyncio.sleep(seconds)
            finally:
                self._running.remove((worker, ticket.alone))
            if fails:
                raise worker_failed("")
        return waited


def play(variants, story):
    """Runs `story(world)` and returns its result, after checking that it left nothing behind."""
    loop = JumpingLoop()
    errors = []
    loop.set_exception_handler(lambda loop, context: errors.append(context))
    world = World(variants)

    async def main():
        world.fleet.sync(variants)
        result = await asyncio.wait_for(story(world), 100_000)
        assert world.fleet.waiters == []
        assert world.fleet.reserved_bytes == world.used_memory()
        assert not any(worker.in_flight for worker in world.fleet.workers.values())
        for variant in world.variants:
            if variant.settings.server:
                (worker,) = (each for each in world.fleet.workers.values() if each.variant.model == variant.model)
                assert (worker.state is State.DOWN) == (not isinstance(variant, Variant))
        world.released.update(world.processes)
        await world.fleet.close()
        assert not world.processes
        assert not world.fleet.workers
        assert world.fleet.reserved_bytes == 0
        return result

    clock = SimpleNamespace(monotonic=loop.time)
    pretend = {"ProcessSupervisor": lambda worker, *rest: PretendProcess(world, worker), "Watchdog": Mock()}
    with (
        patch.multiple(fleet_module, time=clock, log=Mock(), **pretend),
        patch.multiple(roster, time=clock),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        result = runner.run(main())
    assert errors == []
    return result
