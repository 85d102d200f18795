"""A conversation returns to the worker that has read it."""

from hostler.speeds import Speed
from support.harness import text_of
from support.prompts import chat, serve, turn
from support.scheduling import NOW, decide, group, waiter


async def test_it_returns_even_to_the_busier_worker():
    replicas = group("a", 1, 0, replicas=2)
    await serve(replicas.workers[0].cache, turn("x"))
    waiters = [waiter(replicas, fingerprint=turn("x", 2)), waiter(replicas, fingerprint=turn("y"))]
    assert decide(waiters, replicas) == ["0 to a0", "1 to a1"]


async def test_it_waits_for_a_full_worker_only_as_long_as_a_prefill_elsewhere_takes():
    replicas = group("a", 2, 0, replicas=2)
    replicas.speed = Speed(prefill=3.5 / turn("x").size * 10, slowdown=0)
    await serve(replicas.workers[0].cache, turn("x"))
    waiters = [waiter(replicas, fingerprint=turn("x", 2))]
    assert not any(" to " in action for action in decide(waiters, replicas, now=NOW + 9))
    assert decide(waiters, replicas, now=NOW + 11) == ["0 to a1"]


def test_eight_conversations_stay_put_and_both_replicas_work(lab, later):
    hostler = lab.serving(lab.scripted(gap=0.003), replicas=2, parallel=8, preload=True)
    hostler.ready(2)

    def converse(name):
        replies = [hostler.chat(messages=chat(name, turns)) for turns in range(1, 7)]
        assert all(map(text_of, replies))
        return {reply.headers["x-hostler-worker"] for reply in replies}

    workers = [each.result() for each in [later(converse, name) for name in "abcdefgh"]]
    assert [len(each) for each in workers] == [1] * 8
    assert len(set.union(*workers)) == 2
