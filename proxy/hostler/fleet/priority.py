"""The order in which a plan places the waiters. The rules are at the top of scheduler.py.

Age alone doesn't put a background request first. If it did, a long backlog would soon all be ahead of every
interactive request. Only the oldest one of a model goes first, and only when no such work has run there for long.
"""

from collections.abc import Sequence

from .draft import Draft
from .tickets import Waiter


def in_order_of_priority(draft: Draft) -> Sequence[Waiter]:
    """Returns the starved background requests, the interactive ones, and the rest. It notes the first in the draft."""
    waiters = draft.snapshot.waiters
    background = [waiter for waiter in waiters if waiter.ticket.background]
    if not background:
        return waiters
    oldest_of_each_model = {waiter.groups: waiter for waiter in reversed(background)}.values()
    draft.starved = {waiter for waiter in oldest_of_each_model if _is_starved(draft, waiter)}
    return sorted(waiters, key=lambda waiter: (waiter not in draft.starved, waiter.ticket.background is not None))


def _is_starved(draft: Draft, waiter: Waiter) -> bool:
    assert waiter.ticket.background is not None
    if any(grant.background for group in waiter.groups for worker in group.workers for grant in worker.grants):
        return False
    since = max(waiter.ticket.arrived, *(group.background_ran_at for group in waiter.groups))
    return draft.is_due(since + waiter.ticket.background.patience)
