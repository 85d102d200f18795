"""A conversation returns to the worker that has read it."""

from hypothesis import given
from hypothesis import strategies as st

from hostler.caches import Slots, Trail
from hostler.speeds import Speed
from hostler_backends.protocol.request import Kind, Request
from support.harness import text_of
from support.scheduling import NOW, decide, pool, waiter

SYSTEM = {"role": "system", "content": "You are an agent. " * 200}


def chat(name, turns):
    said = [{"role": ("user", "assistant")[n % 2], "content": f"{name} {n} " * 50} for n in range(2 * turns - 1)]
    return [SYSTEM, *said]


def of(**prompt):
    return Trail.of(Request(kind=Kind.CHAT, **prompt))


def trail(name, turns=1):
    return of(messages=chat(name, turns))


def hold(slots, *trails):
    for each in trails:
        slot = slots.take(each)
        slot.trail, slot.busy = each, False


@given(st.text("ab", max_size=3000), st.text("cd", min_size=1, max_size=600))
def test_a_shared_prefix_is_found_to_within_a_piece(common, rest):
    shared = of(prompt=common + rest).shared(of(prompt=common + "x" + rest))
    assert len(common) - 256 <= shared <= len(common) + 3


def test_a_shared_system_prompt_makes_no_home():
    hold(slots := Slots(2), trail("a"))
    assert (slots.holds(trail("a", 2)), slots.holds(trail("b"))) == (trail("a").size, 0)


def test_a_shared_preamble_does_not_make_two_tasks_one_conversation():
    first, second = (of(messages=[*chat("preamble", 1), {"role": "user", "content": task}]) for task in "ab")
    assert not second.follows(first)
    edited = [*chat("a", 2)[:-1], {"role": "user", "content": "edited"}]
    assert of(messages=edited).follows(trail("a", 2))


def test_conversations_keep_their_slots_until_all_are_taken_and_the_oldest_goes():
    hold(slots := Slots(3), trail("a"), trail("b"), trail("c"), trail("a", 2), trail("d"))
    assert [slot.trail for slot in slots.all] == [trail("a", 2), trail("d"), trail("c")]


def test_it_goes_home_even_to_the_busier_worker():
    replicas = pool("a", 1, 0, replicas=2)
    hold(replicas.workers[0].slots, trail("x"))
    assert decide([waiter(replicas, trail=trail("x", 2)), waiter(replicas, trail=trail("y"))], replicas) == [
        "0 to a0",
        "1 to a1",
    ]


def test_it_waits_for_a_full_home_only_as_long_as_a_prefill_elsewhere_takes():
    replicas = pool("a", 2, 0, replicas=2)
    replicas.speed = Speed(prefill=3.5 / trail("x").size * 10)
    hold(replicas.workers[0].slots, trail("x"))
    waiters = [waiter(replicas, trail=trail("x", 2))]
    assert not any(" to " in action for action in decide(waiters, replicas, now=NOW + 9))
    assert decide(waiters, replicas, now=NOW + 11) == ["0 to a1"]


def test_eight_conversations_stay_put_and_both_replicas_work(lab, later):
    hostler = lab.serving(lab.scripted(gap=0.003), replicas=2, parallel=8, preload=True)
    hostler.ready(2)

    def converse(name):
        replies = [hostler.chat(messages=chat(name, turns)) for turns in range(1, 7)]
        assert all(map(text_of, replies))
        return {reply.headers["x-hostler-worker"] for reply in replies}

    homes = [each.result() for each in [later(converse, name) for name in "abcdefgh"]]
    assert ([len(each) for each in homes], len(set.union(*homes))) == ([1] * 8, 2)
