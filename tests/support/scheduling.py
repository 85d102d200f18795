"""Builds the scheduler's inputs, and puts its decisions into words."""

from types import SimpleNamespace

from hostler.config import VariantSettings
from hostler.fleet.actions import Drain, Grant, Reject, Start, Stop, Wake
from hostler.fleet.scheduler import Snapshot, plan
from hostler.fleet.states import Pool, State, Ticket, Waiter, Worker
from hostler.variants import Variant
from hostler_backends.models.info import Format
from hostler_backends.models.memory import Footprint

NOW = 100
BUDGET = 10
SWAP_AFTER = 10


def pool(name, *workers, rank=0, parallel=2, attached=False, size=0, shared=0, used=NOW - 1, **settings):
    """Each worker is a state, or a number of requests on a ready one."""
    settings = VariantSettings(**{"idle_unload": float("inf"), **settings})
    server = SimpleNamespace(name="box") if attached else None
    result = Pool(
        Variant(
            model=name,
            settings=settings,
            format=Format.GGUF,
            parallel=parallel,
            rank=rank,
            server=server,
            footprint=Footprint(size, shared),
        )
    )
    for number, each in enumerate(workers):
        state, load = (each, 0) if isinstance(each, State) else (State.READY, each)
        result.workers.append(Worker(f"{name}{number}", result, state, last_used=used, ready_at=0, in_flight=load))
    return result


def waiter(*pools, arrived=NOW, **ticket):
    return Waiter(Ticket(arrived, **ticket), pools)


def decide(waiters, *pools, now=NOW):
    def words(action):
        match action:
            case Grant(who, worker):
                return f"{waiters.index(who)} to {worker.id}"
            case Reject(who, error):
                return f"{waiters.index(who)} gets {error.code}"
            case Start(which):
                return f"start {which.variant.model}"
            case Drain(worker):
                return f"drain {worker.id}"
            case Stop(worker):
                return f"stop {worker.id}"
            case Wake(at):
                return f"wake at {at}"

    pools = dict.fromkeys([*pools, *(each for who in waiters for each in who.pools if each.managed)])
    return [words(action) for action in plan(Snapshot(waiters, pools, BUDGET, SWAP_AFTER), now)]
