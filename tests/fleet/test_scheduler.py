"""The scheduler's decisions, as scenarios. It is pure, so these need no process and no sleep."""

import pytest

from hostler.errors import unavailable
from hostler.fleet.failures import backoff
from hostler.fleet.states import State
from support.scheduling import NOW, decide, group, waiter


def test_requests_for_a_cold_model_share_as_few_loads_as_hold_them():
    a = group("a", replicas=3)
    assert decide([waiter(a), waiter(a)]) == ["start a"]
    assert decide([waiter(a) for _ in range(3)]) == ["start a"] * 2
    assert decide([waiter(a) for _ in range(50)]) == ["start a"] * 3


def test_slots_go_to_the_earliest_on_the_least_loaded():
    a = group("a", 1, 0, replicas=2)
    assert decide([waiter(a) for _ in range(4)]) == ["0 to a1", "1 to a0", "2 to a1"]


def test_a_full_model_does_not_hold_up_another():
    assert decide([waiter(group("a", 2)), waiter(group("b", 0))]) == ["1 to b0"]


def test_a_request_that_must_be_alone_holds_up_only_one_replica():
    a = group("a", 1, 1, replicas=2)
    assert decide([waiter(a, alone=True), waiter(a)]) == ["1 to a1"]


def test_a_running_variant_beats_a_preferred_one_and_a_server_gets_no_bonus():
    assert decide([waiter(group("a"), group("b", 0, rank=1))]) == ["0 to b0"]
    assert decide([waiter(group("a"), group("b", 0, rank=1, attached=True))]) == ["start a"]
    assert decide([waiter(group("a", 0, attached=True), group("b", rank=1))]) == ["0 to a0"]


def test_a_full_variant_spills_but_never_loads_another():
    assert decide([waiter(group("a", 2), group("b", 0, rank=1))]) == ["0 to b0"]
    assert decide([waiter(group("a", 2), group("b", rank=1))]) == []


def test_a_crashed_worker_restarts_when_its_backoff_is_over():
    a = group("a")
    a.wanted, a.failed_at, a.backoff_until = 1, NOW, NOW + 4
    assert decide([], a) == ["wake at 104"]
    assert decide([waiter(a)]) == ["wake at 102"]  # a request waits less
    assert decide([], a, now=NOW + 4) == ["start a"]
    assert [backoff(failures) for failures in (1, 2, 3, 4, 10_000)] == [0, 1, 2, 4, 30]


def test_a_start_that_failed_is_not_repeated_for_those_who_waited_for_it():
    a = group("a")
    a.start_error, a.failed_at, a.backoff_until = unavailable("worker_start_failed", ""), NOW - 5, NOW - 4
    assert decide([waiter(a, arrived=NOW - 6), waiter(a)]) == ["0 gets worker_start_failed", "start a"]


def test_a_failing_worker_gets_one_trial_when_it_is_due():
    bad, good = group("bad", State.FAILING, attached=True), group("good", 1, attached=True, parallel=None)
    bad.workers[0].trial_at = NOW + 1
    waiters = [waiter(bad, good), waiter(bad, good)]
    assert decide(waiters) == ["0 to good0", "1 to good0"]
    assert decide(waiters, now=NOW + 1) == ["0 to bad0", "1 to good0"]


def test_a_retry_waits_for_the_verdict_on_the_worker_that_failed_it():
    a = group("a", State.CHECKING)
    assert decide([waiter(a, avoided_workers=frozenset(a.workers))]) == []
    a.workers[0].become(State.READY)
    assert decide([waiter(a, avoided_workers=frozenset(a.workers))]) == ["0 gets no_worker"]


def test_a_request_that_needs_a_worker_alone_is_not_overtaken():
    busy, idle = group("a", 1), group("a", 0)
    assert decide([waiter(busy, alone=True), waiter(busy)]) == []
    assert decide([waiter(idle, alone=True), waiter(idle)]) == ["0 to a0"]


def test_only_an_idle_worker_expires():
    assert decide([], group("a", 0, 1, idle_unload=1, replicas=2), group("b", 0, idle_unload=9)) == [
        "stop a0",
        "wake at 108",
    ]
    assert decide([waiter(group("a", 0, idle_unload=1))]) == ["0 to a0"]


def test_an_illegal_transition_raises():
    with pytest.raises(RuntimeError):
        group("a", State.STOPPING).workers[0].become(State.READY)


def test_the_least_recently_used_idle_worker_leaves_and_must_exit_first():
    old, new, wanted = group("old", 0, size=4, used=1), group("new", 0, size=4), group("c", size=4)
    assert decide([waiter(wanted)], new, old) == ["drain old0", "stop old0", "wake at 110"]
    old.workers[0].become(State.STOPPING)
    assert decide([waiter(wanted)], new, old) == []
    old.workers.clear()
    assert decide([waiter(wanted)], new, old) == ["start c"]


def test_a_small_model_stays_if_the_large_one_must_go_anyway():
    small, large = group("small", 0, size=1, used=1), group("large", 0, size=8)
    assert decide([waiter(group("c", size=8))], small, large)[:-1] == ["drain large0", "stop large0"]


def test_two_waiters_do_not_spend_one_victims_memory_twice():
    a, b, c = group("a", 0, size=8), group("b", size=8), group("c", size=8)
    assert decide([waiter(b), waiter(c)], a)[:-1] == ["drain a0", "stop a0"]
    assert decide([waiter(b), waiter(c)])[:-1] == ["start b"]


def test_nobody_is_evicted_in_vain_and_a_loading_worker_is_no_victim():
    idle, loading = group("idle", 0, size=2), group("loading", State.STARTING, size=8)
    assert decide([waiter(group("c", size=8), arrived=0)], idle, loading) == []


def test_requests_for_the_loaded_model_go_first_until_swap_after():
    a, b = group("a", 0, size=8), group("b", size=8)
    assert decide([waiter(b, arrived=NOW - 9), waiter(a)]) == ["1 to a0", "wake at 101"]
    assert decide([waiter(b, arrived=NOW - 10), waiter(a)]) == ["1 to a0", "drain a0"]


def test_a_model_that_was_just_loaded_gets_its_turn():
    a = group("a", 1, size=8)
    a.workers[0].ready_at = NOW - 3
    assert decide([waiter(group("b", size=8), arrived=0)], a) == ["wake at 107"]


def test_older_requests_for_a_drained_model_do_not_undo_the_swap():
    a, b = group("a", size=8), group("b", size=8)
    a.drained_at = NOW - 1
    assert decide([waiter(a, arrived=0), waiter(b, arrived=50)]) == ["start b", "wake at 109"]


def test_a_small_model_passes_a_waiting_one_only_with_memory_that_it_does_not_need():
    draining = group("a", State.DRAINING, size=6)
    draining.workers[0].in_flight = 1
    assert decide([waiter(group("b", size=8), arrived=0), waiter(group("c", size=2))], draining) == ["start c"]
    assert decide([waiter(group("b", size=8), arrived=0), waiter(group("c", size=3))], draining) == ["wake at 110"]


def test_a_pinned_worker_is_never_evicted_and_whoever_it_shuts_out_is_told_at_once():
    assert decide([waiter(group("b", size=4))], group("a", 0, size=8, pinned=True)) == ["0 gets memory_pinned"]


def test_a_further_replica_takes_only_free_memory_and_shares_mapped_weights():
    assert decide([waiter(group("a", 2, size=4, replicas=2))], group("b", 0, size=4)) == []
    assert decide([waiter(group("a", 2, size=1, shared=8, replicas=2))]) == ["start a"]


def test_replicas_leave_together_if_only_that_frees_their_shared_weights():
    replicas = group("a", 0, 0, shared=8, replicas=2)
    actions = decide([waiter(group("b", size=8))], replicas)
    assert actions[:-1] == ["drain a0", "stop a0", "drain a1", "stop a1"]


def test_requests_that_must_be_alone_reserve_only_one_replica_between_them():
    preferred, other = group("a", 1, 1, replicas=2), group("b", 1, rank=1)
    waiters = [waiter(preferred, other, alone=True) for _ in range(2)] + [waiter(preferred, other) for _ in range(2)]
    assert decide(waiters, preferred, other) == ["2 to a1", "3 to b0"]
