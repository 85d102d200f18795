"""The scheduler's decisions, as scenarios. It is pure, so these need no process and no sleep."""

from types import SimpleNamespace

import pytest

from hostler.config import VariantSettings
from hostler.errors import unavailable
from hostler.fleet.fleet import backoff
from hostler.fleet.scheduler import Grant, Reject, Snapshot, Start, Stop, Wake, plan
from hostler.fleet.states import Pool, State, Ticket, Waiter, Worker
from hostler.variants import Variant
from hostler_backends.models.info import Format

NOW = 100


def pool(name, *workers, rank=0, parallel=2, attached=False, **settings):
    """Each worker is a state, or a number of requests on a ready one."""
    settings = VariantSettings(**{"idle_unload": float("inf"), **settings})
    server = SimpleNamespace(name="box") if attached else None
    result = Pool(
        Variant(model=name, settings=settings, format=Format.GGUF, parallel=parallel, rank=rank, server=server)
    )
    for number, each in enumerate(workers):
        state, load = (each, 0) if isinstance(each, State) else (State.READY, each)
        result.workers.append(Worker(f"{name}{number}", result, state, last_used=NOW - 1, in_flight=load))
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
            case Stop(worker):
                return f"stop {worker.id}"
            case Wake(at):
                return f"wake at {at}"

    pools = dict.fromkeys([*pools, *(each for who in waiters for each in who.pools if each.managed)])
    return [words(action) for action in plan(Snapshot(waiters, pools), now)]


def test_requests_for_a_cold_model_share_as_few_loads_as_hold_them():
    a = pool("a", replicas=3)
    assert decide([waiter(a), waiter(a)]) == ["start a"]
    assert decide([waiter(a) for _ in range(3)]) == ["start a"] * 2
    assert decide([waiter(a) for _ in range(50)]) == ["start a"] * 3


def test_slots_go_to_the_earliest_on_the_least_loaded():
    a = pool("a", 1, 0, replicas=2)
    assert decide([waiter(a) for _ in range(4)]) == ["0 to a1", "1 to a0", "2 to a1"]


def test_a_full_model_does_not_hold_up_another():
    assert decide([waiter(pool("a", 2)), waiter(pool("b", 0))]) == ["1 to b0"]


def test_a_running_variant_beats_a_preferred_one_and_a_server_gets_no_bonus():
    assert decide([waiter(pool("a"), pool("b", 0, rank=1))]) == ["0 to b0"]
    assert decide([waiter(pool("a"), pool("b", 0, rank=1, attached=True))]) == ["start a"]
    assert decide([waiter(pool("a", 0, attached=True), pool("b", rank=1))]) == ["0 to a0"]


def test_a_full_variant_spills_but_never_loads_another():
    assert decide([waiter(pool("a", 2), pool("b", 0, rank=1))]) == ["0 to b0"]
    assert decide([waiter(pool("a", 2), pool("b", rank=1))]) == []


def test_a_crashed_worker_restarts_when_its_backoff_is_over():
    a = pool("a")
    a.wanted, a.start_at = 1, NOW + 4
    assert decide([waiter(a)]) == ["wake at 104"]
    assert decide([], a, now=NOW + 4) == ["start a"]
    assert [backoff(failures) for failures in (1, 2, 3, 4, 10_000)] == [0, 1, 2, 4, 30]


def test_a_start_that_failed_is_not_repeated_for_those_who_waited_for_it():
    a = pool("a")
    a.start_error, a.failed_at, a.start_at = unavailable("worker_start_failed", ""), NOW - 5, NOW - 4
    assert decide([waiter(a, arrived=NOW - 6), waiter(a)]) == ["0 gets worker_start_failed", "start a"]


def test_a_failing_worker_gets_one_trial_when_it_is_due():
    bad, good = pool("bad", State.FAILING, attached=True), pool("good", 1, attached=True, parallel=None)
    bad.workers[0].trial_at = NOW + 1
    waiters = [waiter(bad, good), waiter(bad, good)]
    assert decide(waiters) == ["0 to good0", "1 to good0"]
    assert decide(waiters, now=NOW + 1) == ["0 to bad0", "1 to good0"]


def test_a_retry_waits_for_the_verdict_on_the_worker_that_failed_it():
    a = pool("a", State.CHECKING)
    assert decide([waiter(a, tried=set(a.workers))]) == []
    a.workers[0].become(State.READY)
    assert decide([waiter(a, tried=set(a.workers))]) == ["0 gets no_worker"]


def test_a_request_that_needs_a_worker_alone_is_not_overtaken():
    busy, idle = pool("a", 1), pool("a", 0)
    assert decide([waiter(busy, alone=True), waiter(busy)]) == []
    assert decide([waiter(idle, alone=True), waiter(idle)]) == ["0 to a0"]


def test_only_an_idle_worker_expires():
    assert decide([], pool("a", 0, 1, idle_unload=1, replicas=2), pool("b", 0, idle_unload=9)) == [
        "stop a0",
        "wake at 108",
    ]
    assert decide([waiter(pool("a", 0, idle_unload=1))]) == ["0 to a0"]


def test_an_illegal_transition_raises():
    with pytest.raises(RuntimeError):
        pool("a", State.STOPPING).workers[0].become(State.READY)
