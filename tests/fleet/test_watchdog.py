"""Which requests count as stuck, and how long a worker may be silent. Time passes here only by ticks."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest

from hostler.fleet import watchdog
from hostler.fleet.watchdog import RequestJudge, Watchdog
from hostler.speeds import Speed
from hostler.upstream.activity import Activity, OpenRequest
from support.scheduling import group
from support.world import JumpingLoop

TIMEOUT = 10


class Worker:
    """A worker's requests, as the judge sees them."""

    def __init__(self):
        self.activity = Activity(Speed(prefill=0.001, decode=0.02))
        self._judge = RequestJudge()

    def request(self, unread_tokens=0, has_begun=True):
        request = OpenRequest(reports_steps=True, unread_tokens=unread_tokens)
        self.activity.open(request)
        if has_begun:
            self.activity.note_progress(request)
        return request

    def stuck_after(self, seconds, *progressing):
        for _ in range(seconds):
            for request in progressing:
                self.activity.note_progress(request)
            stuck = self._judge.tick(self.activity, 1, TIMEOUT)
        return stuck


def test_a_silent_request_beside_a_live_one_is_stuck_after_the_timeout():
    worker = Worker()
    live, silent = worker.request(), worker.request()
    assert worker.stuck_after(TIMEOUT, live) == []
    assert worker.stuck_after(1, live) == [silent]


@pytest.mark.parametrize("unread_tokens", [0, 100])
def test_waiting_behind_a_prefill_is_no_stall(unread_tokens):
    worker = Worker()
    waiting, reading = worker.request(unread_tokens), worker.request(100_000)
    assert worker.stuck_after(1000, reading) == []
    reading.unread_tokens = 0
    assert worker.stuck_after(TIMEOUT, reading) == [waiting]


def test_a_prefill_excuses_only_prompts_while_a_third_request_decodes():
    worker = Worker()
    silent, _, live, reading = worker.request(), worker.request(100), worker.request(), worker.request(100_000)
    assert worker.stuck_after(1000, live, reading) == [silent]


def test_two_stuck_prompts_do_not_excuse_each_other():
    worker = Worker()
    live, *stuck = worker.request(), worker.request(100), worker.request(100)
    assert set(worker.stuck_after(2 * TIMEOUT, live)) == set(stuck)


@pytest.mark.parametrize("opens_its_stream", [False, True])
def test_a_request_in_a_servers_own_queue_is_stuck_only_once_a_clearly_later_one_has_been_served(opens_its_stream):
    worker = Worker()
    worker.activity.has_own_queue = True
    live, queued = worker.request(), worker.request(100, has_begun=opens_its_stream)
    worker.activity.note_served(OpenRequest(opened_at=queued.opened_at + 0.1))
    assert worker.stuck_after(1000, live) == []
    worker.activity.note_served(OpenRequest(opened_at=queued.opened_at + 5))
    assert worker.stuck_after(TIMEOUT, live) == [queued]


def test_a_request_whose_client_does_not_read_is_not_stuck():
    worker = Worker()
    live, unread = worker.request(), worker.request()
    unread.awaited = False
    assert worker.stuck_after(1000, live) == []


def seconds_until_hung(activity):
    """How long after its last progress a worker that spins is found, with the default `stall_timeout`."""
    (worker,) = group("m", 1).workers
    worker.upstream = Mock(activity=activity)
    loop = JumpingLoop()

    async def spins(silent_seconds):
        await asyncio.sleep(0.05)

    async def watch():
        hung = loop.create_future()
        Watchdog(worker, Mock(time_without_work=spins), Mock(hung=hung.set_result)).watch()
        await asyncio.sleep(5.01)
        activity.note_progress(next(iter(activity.open_requests)))
        progressed_at = loop.time()
        await hung
        return loop.time() - progressed_at

    clock = SimpleNamespace(monotonic=loop.time)
    with patch.object(watchdog, "time", clock), asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(watch())


@pytest.mark.parametrize("speeds", [{"speed": Speed(prefill=0.03, decode=0.2)}, {"probe_seconds": 0.1}])
def test_a_spinning_engine_is_found_within_two_minutes_whatever_its_prompts_and_tools(speeds):
    activity = Activity(shows_slots=True, **speeds)
    for _ in range(4):
        activity.open(OpenRequest(may_write_silently=True, reports_steps=True, unread_tokens=100_000))
    assert 115 < seconds_until_hung(activity) <= 120.1


def test_a_server_that_reports_nothing_has_the_time_that_its_prompt_takes():
    activity = Activity(Speed(prefill=0.01))
    activity.open(OpenRequest(unread_tokens=100_000))
    assert seconds_until_hung(activity) > 1000
