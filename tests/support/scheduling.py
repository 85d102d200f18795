"""Builds the scheduler's inputs, and puts its decisions into words."""

from hostler.config import ServerSettings, VariantSettings
from hostler.fleet.actions import Admit, Drain, Pause, Predict, Regret, Reject, Start, Stop, Wake
from hostler.fleet.draft import Snapshot
from hostler.fleet.scheduler import plan
from hostler.fleet.states import State, Worker, WorkerGroup
from hostler.fleet.tickets import Ticket, Waiter
from hostler.variants import Server, Variant
from hostler_backends.engines.adapter import Adapter
from hostler_backends.engines.command import Command
from hostler_backends.models.info import Format
from hostler_backends.models.memory import Footprint

NOW = 100
BUDGET = 10
SWAP_AFTER = 10

_URL = "http://127.0.0.1:9"  # Nothing ever connects to it.


def variant(name, rank=0, parallel=2, attached=False, size=0, shared=0, context=None, prefer=False, **settings):
    """A command's variant, or an attached server's. `size` is each worker's memory, and `shared` its replicas'."""
    if attached:
        settings["server"] = attached if isinstance(attached, str) else name
    return Variant(
        model=name,
        settings=VariantSettings(**{"idle_unload": float("inf"), **settings}),
        format=Format.GGUF,
        adapter=Adapter(model=name) if attached else Command(model=name, args=settings.get("args", ())),
        server=Server("box", ServerSettings(url=_URL), _URL) if attached else None,
        concurrency=parallel,
        context=context,
        rank=rank,
        is_ranked_by_user=prefer,
        footprint=Footprint(size, shared),
    )


def group(name, *workers, used=NOW - 1, **shape):
    """A variant's workers. Each is given as a state, or as the number of requests on a ready one."""
    result = WorkerGroup(variant(name, **shape))
    for number, each in enumerate(workers):
        state, load = (each, 0) if isinstance(each, State) else (State.READY, each)
        result.workers.append(Worker(f"{name}{number}", result, state, last_used=used, ready_at=0, in_flight=load))
    return result


def waiter(*groups, arrived=NOW, **ticket):
    return Waiter(Ticket(arrived, **ticket), groups)


def decide(waiters, *groups, now=NOW):
    """The plan for these waiters, as a phrase for each action. A waiter is named by its position."""

    def words(action):
        match action:
            case Admit(who, grant):
                return f"{waiters.index(who)} to {grant.worker.id}"
            case Reject(who, error):
                return f"{waiters.index(who)} gets {error.code}"
            case Pause(grant):
                return f"pause {grant.reason}"
            case Start(which):
                return f"start {which.variant.model}"
            case Drain(worker):
                return f"drain {worker.id}"
            case Stop(worker):
                return f"stop {worker.id}"
            case Wake(at):
                return f"wake at {at}"

    wanted = [each for who in waiters for each in who.groups if each.variant.managed]
    active = dict.fromkeys([*groups, *wanted])
    actions = plan(Snapshot(waiters, active, BUDGET, SWAP_AFTER), now)
    return [words(action) for action in actions if not isinstance(action, Predict | Regret)]
