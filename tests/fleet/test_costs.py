"""Which machine a request goes to, by when it would finish there."""

from hostler.fleet.actions import Predict, Regret
from hostler.fleet.draft import Snapshot
from hostler.fleet.scheduler import plan
from hostler.speeds import Speed
from hostler.upstream.feed import FarState
from support.prompts import serve, turn
from support.scheduling import BUDGET, NOW, SWAP_AFTER, decide, group, waiter

FAST = {"prefill": 0.001, "decode": 0.01, "reply_tokens": 100}  # A reply takes 1 s.
SLOW = {"prefill": 0.003, "decode": 0.03, "reply_tokens": 100}


def local(*workers, speed=SLOW, load=0, **shape):
    result = group("local", *workers, **shape)
    result.speed = Speed(**speed, load=load, slowdown=0)
    return result


def far(load=0, speed=FAST, prefer=False, rank=0, **state):
    result = group("far", load, attached=True, parallel=None, prefer=prefer, rank=rank)
    result.speed = Speed(**speed, slowdown=0)
    result.workers[0].far = FarState(**{"slots": 2, "is_loaded": True, **state})
    return result


def admitted(waiters, *groups, **when):
    return [each for each in decide(waiters, *groups, **when) if not each.startswith("wake")]


def test_a_lone_request_goes_to_the_faster_machine_and_an_unmeasured_one_is_tried():
    assert admitted([waiter(local(0), far())]) == ["0 to far0"]
    assert admitted([waiter(local(0, speed=FAST), far(speed=SLOW))]) == ["0 to local0"]
    assert admitted([waiter(local(0, speed={}), far())]) == ["0 to local0"]


def test_a_short_queue_waits_for_the_faster_machine_and_a_long_one_uses_both():
    groups = (local(0), far())
    assert admitted([waiter(*groups) for _ in range(3)]) == ["0 to far0", "1 to far0"]
    assert admitted([waiter(*groups) for _ in range(12)]) == ["0 to far0", "1 to far0", "3 to local0", "4 to local0"]


def test_a_wait_that_outlasts_its_prediction_ends_when_it_has_cost_what_going_elsewhere_would():
    waiters = [waiter(local(0), far(remaining_seconds=(0.1, 0.1)))]
    assert decide(waiters) == ["wake at 102.0"]
    assert admitted(waiters, now=NOW + 2.1) == ["0 to local0"]


def test_with_nowhere_else_to_go_a_request_joins_the_far_queue():
    assert admitted([waiter(far(remaining_seconds=(100, 100), queued=5))]) == ["0 to far0"]
    groups = (local(2), far(remaining_seconds=(0.1, 0.1)))
    assert admitted([waiter(*groups)]) == []
    assert admitted([waiter(*groups)], now=NOW + 10) == ["0 to far0"]


def test_a_load_counts_and_so_does_what_it_would_evict():
    assert admitted([waiter(local(0), far(is_loaded=False, load_seconds=1))]) == ["0 to far0"]
    assert admitted([waiter(local(0), far(is_loaded=False, load_seconds=3))]) == ["0 to local0"]
    cold = local(speed=FAST, load=1, size=6)
    other = group("other", 0, size=6)
    other.speed = Speed(load=5)
    assert admitted([waiter(cold, far(speed=SLOW))]) == ["start local"]
    assert admitted([waiter(cold, far(speed=SLOW))], other) == ["0 to far0"]


def test_a_slow_load_on_the_faster_machine_is_made_once_its_absence_has_cost_as_much():
    cold = local(speed=FAST, load=9)
    went_far = 0
    while admitted(waiters := [waiter(cold, far(speed=SLOW))]) == ["0 to far0"]:
        actions = plan(Snapshot(waiters, [cold], BUDGET, SWAP_AFTER), NOW)
        cold.forgone_seconds += sum(action.seconds for action in actions if isinstance(action, Regret))
        went_far += 1
    assert (went_far, admitted(waiters)) == (4, ["start local"])


async def test_a_conversation_stays_on_the_slower_machine_if_its_prompt_is_long_enough():
    for prefill, machine in [(1e-6, "far"), (10, "local")]:
        here = local(0, speed=SLOW | {"prefill": prefill})
        await serve(here.workers[0].cache, turn("x"))
        there = far(speed=FAST | {"prefill": prefill})
        assert admitted([waiter(here, there, fingerprint=turn("x", 2))]) == [f"0 to {machine}0"]


def test_a_prefer_list_is_kept_to_until_waiting_would_cost_more():
    idle = local(0, speed=FAST, prefer=True, rank=1)
    assert admitted([waiter(far(speed=SLOW, prefer=True, is_loaded=False, load_seconds=60), idle)]) == ["0 to far0"]
    assert admitted([waiter(far(2, speed=SLOW, prefer=True), idle)]) == ["0 to local0"]
    assert admitted([waiter(far(2, prefer=True), local(0, prefer=True, rank=1))]) == []


def test_overflow_loads_a_model_on_another_machine_but_never_twice_on_one():
    second_way = group("second", rank=1)
    assert admitted([waiter(far(2, remaining_seconds=(100,), queued=9), local(load=1))]) == ["start local"]
    assert admitted([waiter(local(2), second_way, far(2))]) == []


def test_a_request_that_has_to_wait_is_given_a_prediction():
    cold = local(load=7)
    actions = plan(Snapshot([waiter(cold, size=3500)], [cold], BUDGET, SWAP_AFTER), NOW)
    (estimate,) = (action.estimate for action in actions if isinstance(action, Predict))
    assert (estimate.queue, estimate.load, estimate.prefill, estimate.decode) == (0, 7, 3, 3)
