"""What another Hostler's reports, and its silence, mean for the workers that stand for its variants."""

import time
from collections.abc import Mapping

from hostler_backends.engines.peer import Peer

from ..upstream.connection import Stalled, Stuck
from ..upstream.feed import FarState, Report
from .states import State, Worker

# A request that the other Hostler hasn't known of for so long was lost on the way, such as while a laptop slept.
_UNKNOWN_SECONDS = 6


class Peers:
    """The fleet's part that knows the other Hostlers' last words."""

    def __init__(self, workers: Mapping[str, Worker]) -> None:
        self._workers = workers
        self._news: dict[str, Report | str] = {}  # Each machine's last report, or what is wrong with it.

    def update(self, worker: Worker) -> None:
        """Makes a worker agree with its machine's last word."""
        adapter = worker.variant.adapter
        news = self._news.get(worker.variant.machine)
        if news is None or not isinstance(adapter, Peer):
            return
        if isinstance(news, str):
            _take_loss(worker, news)
        elif adapter.variant_id in news.states:
            _take_report(worker, news.states[adapter.variant_id], news)

    def take(self, machine: str, news: Report | str) -> None:
        self._news[machine] = news
        for worker in self._workers.values():
            if worker.variant.machine == machine:
                self.update(worker)


def _take_report(worker: Worker, state: FarState, report: Report) -> None:
    worker.far = state
    worker.absence = None
    if worker.state is State.DOWN:
        worker.strikes = 0
        worker.become(State.READY)
    if state.is_loaded:
        worker.group.forgone_seconds = 0
    speed = worker.group.speed
    speed.prefill = state.prefill
    speed.decode = state.decode
    speed.slowdown = state.slowdown
    speed.reply_tokens = state.reply_tokens

    # The other Hostler has watchdogs of its own, so a request makes progress for as long as it is open there.
    activity = worker.upstream.activity
    now = time.monotonic()
    for request in activity.open_requests:
        progress = report.requests.get(request.id)
        if progress:
            request.far_phases.setdefault(progress.phase, now)
            request.share = progress.share
            activity.note_progress(request)
        if progress or not request.awaited or request.progress != request.progress_at_report:
            request.known_at = now
        elif request.connection and now - max(request.known_at, request.opened_at) > _UNKNOWN_SECONDS:
            request.connection.fail(Stuck("has lost the request"))
        request.progress_at_report = request.progress


def _take_loss(worker: Worker, problem: str) -> None:
    """Takes a worker out of rotation, and fails those of its requests that can go on elsewhere.

    The others wait for their `stall_timeout`, because the link may come back with their connections whole.
    """
    worker.absence = f"The machine {worker.variant.machine} {problem}."
    if worker.state in (State.READY, State.FAILING):
        worker.become(State.DOWN)
    # An idle connection may not outlive whatever has happened.
    worker.upstream.client.close_idle()
    for request in worker.upstream.activity.open_requests:
        if request.connection and request.can_move and request.can_move():
            request.connection.fail(Stalled(problem))
