"""Requests share a KV pool by their tokens."""

import asyncio

import pytest

from hostler.background import Background
from hostler.caches.admission import Admission, Claim
from hostler_backends.protocol.request import Kind, Request

POOL = 1024


def claim(prompt, limit=None, is_fragile=False, estimate=None):
    request = Request(kind=Kind.COMPLETION, prompt="x" * prompt, max_tokens=limit)
    return Claim(request, is_fragile, prompt_bytes=prompt, estimated_tokens=estimate or prompt)


async def count_tokens(request):
    return len(request.prompt)


async def rounds(claims):
    """Returns the positions of the claims that run together, for each round."""
    admission = Admission(POOL, count_tokens)
    waiting = {position: asyncio.create_task(admission.enter(each)) for position, each in enumerate(claims)}
    result = []
    while waiting:
        for _ in range(2 * len(claims)):
            await asyncio.sleep(0)
        result.append([position for position, task in waiting.items() if task.done()])
        assert result[-1]
        for position in result[-1]:
            del waiting[position]
            admission.leave(claims[position])
    return result


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([claim(100, 300, is_fragile=True) for _ in range(4)], [[0, 1], [2, 3]]),
        ([claim(100) for _ in range(4)], [[0, 1, 2, 3]]),
        ([claim(100), claim(100, 10, is_fragile=True), claim(100)], [[0, 2], [1]]),
        ([claim(600), claim(600), claim(10)], [[0, 2], [1]]),
        ([claim(1000, is_fragile=True)], [[0]]),
        ([claim(100), claim(5000), claim(100)], [[0, 1, 2]]),
        # An estimate that is too high makes nobody wait, and one that is too low endangers nobody.
        ([claim(100, estimate=900), claim(100, estimate=900)], [[0, 1]]),
        ([claim(600, 10, estimate=10), claim(600, 10, is_fragile=True, estimate=10)], [[0], [1]]),
    ],
)
async def test_who_runs_together(claims, expected):
    assert await rounds(claims) == expected


async def test_none_passes_a_request_that_has_waited_long_until_it_gives_up(monkeypatch):
    monkeypatch.setattr("hostler.caches.admission._PASSING_SECONDS", 0)
    admission = Admission(POOL, count_tokens)
    await admission.enter(claim(600))
    large, small = (asyncio.create_task(admission.enter(claim(size))) for size in (600, 10))
    await asyncio.sleep(0)
    assert not small.done()
    large.cancel()
    await asyncio.wait_for(small, 10)


def test_a_turn_is_not_spent_on_waiting_for_room():
    async def check():
        admission = Admission(POOL, count_tokens)
        interactive, starved = claim(600), claim(600)
        background = starved.background = Background(patience=120)
        await admission.enter(interactive)
        with background.running(lambda: True):
            background.begin_turn()
            entering = asyncio.create_task(admission.enter(starved))
            await asyncio.sleep(0)
            much_later = background.patience + asyncio.get_running_loop().time()
            assert (background.is_outside_pool, background.may_be_paused(much_later)) == (True, False)
            admission.leave(interactive)
            await entering
            assert (background.is_outside_pool, background.may_be_paused(much_later)) == (False, True)
            assert not background.may_be_paused(asyncio.get_running_loop().time())

    asyncio.run(check())
