"""The first step of a plan: where one waiting request goes. All the scheduler's rules are at the top of scheduler.py.

A *waiter* is a request in the queue. It takes the best of its *options* on each machine, and then the best machine. If
that is a worker with room, it is admitted. If it is a worker that is loading or that this plan asks for, it is
*promised* a place. A promise only keeps later waiters from counting on the same place: the waiter stays in the queue,
and the next plan starts anew.
"""

from dataclasses import replace

from ..errors import Culprit, HostlerError, Retry, unavailable
from .actions import Predict, Regret, Reject
from .draft import Draft
from .options import Option, Options, Readiness, earliest_start, goes_by_speed, places_coming
from .states import State, Worker
from .tickets import Grant, Waiter

# A request waits here while other clients fill a far machine, so that it can still go elsewhere. After this many
# seconds it joins that machine's own queue, where newcomers can't pass it.
_LONGEST_WAIT_OUTSIDE = 10

_OUTDATED = HostlerError(503, "no_worker", "The model changed. Try again.", Culprit.NOBODY, Retry.AFRESH, retry_after=1)


def place(draft: Draft, waiter: Waiter) -> None:
    """Admits a waiter, rejects it, or leaves it waiting, perhaps with a worker asked for."""
    if any(group.retired for group in waiter.groups):
        draft.actions.append(Reject(waiter, _OUTDATED))
        return
    # If an earlier waiter for the same groups found no room, this one won't either. Skipping it keeps long queues
    # cheap. That holds only between waiters that would take any free place.
    takes_any_place = not (waiter.ticket.avoided_workers or waiter.ticket.alone or waiter in draft.starved)
    if takes_any_place and waiter.prediction and waiter.groups in draft.full:
        draft.waiting_for[waiter.prediction.group] += 1
        return
    view = Options(draft, waiter)
    machines = view.by_machine()
    if not machines:
        _last_resort(draft, waiter, view)
        return
    options = [option for machine in machines for option in machine]
    choice = options[0] if len(options) == 1 else _choose(draft, waiter, view, machines)
    if choice.worker and (choice.can_run_now or _joins_far_queue(draft, waiter, choice.worker, len(machines))):
        _admit(draft, waiter, choice, _reason(draft, waiter, view, choice, machines))
        _note_regrets(draft, choice, machines)
        return
    if waiter.prediction is None:
        draft.actions.append(Predict(waiter, choice.group, choice.estimate))
    _wait(draft, waiter, choice, options)
    found_no_place = all(each.must_wait and each.worker for each in options)
    if (
        takes_any_place
        and not choice.pauses
        and (found_no_place or (len(options) == 1 and draft.waiting_for[choice.group]))
    ):
        draft.full.add(waiter.groups)


def _choose(draft: Draft, waiter: Waiter, view: Options, machines: list[list[Option]]) -> Option:
    best_of_each = []
    for options in machines:
        first_choice = [option for option in options if option.group is options[0].group]
        best_of_each.append(_best(draft, waiter, options, preferred=first_choice))
    preferred_machines = _preferred_machines(waiter, view)
    preferred = [option for option in best_of_each if option.group.variant.machine in preferred_machines]
    return _best(draft, waiter, best_of_each, preferred)


def _best(draft: Draft, waiter: Waiter, options: list[Option], preferred: list[Option]) -> Option:
    """Returns the option that costs the least. A new conversation keeps to the preferred ones, unless it must wait."""
    if not any(option.holds_conversation for option in options):
        options = [option for option in preferred if not option.must_wait] or options

    def order(option: Option) -> tuple[float, ...]:
        worker = option.worker
        if worker is None:
            return option.cost, option.group.variant.rank
        conversations = worker.cache.conversations if waiter.ticket.fingerprint else 0
        return option.cost, option.group.variant.rank, draft.load(worker), conversations, worker.last_used

    return min(options, key=order)


def _preferred_machines(waiter: Waiter, view: Options) -> set[str]:
    """Returns the machine with the first variant in the model's `prefer` list that is up. Servers may share a place."""
    if not waiter.groups[0].variant.is_ranked_by_user:
        return set()
    up = [group.variant for group in waiter.groups if view.readiness(group) not in (None, Readiness.BACKING_OFF)]
    first_rank = min((variant.rank for variant in up), default=0)
    return {variant.machine for variant in up if variant.rank == first_rank}


def _joins_far_queue(draft: Draft, waiter: Waiter, worker: Worker, machines: int) -> bool:
    """Says whether a waiter is sent to another Hostler although other clients fill it."""
    if worker.far is None or not draft.has_room(worker, waiter.ticket.alone):
        return False
    return machines == 1 or draft.is_due(waiter.ticket.arrived + _LONGEST_WAIT_OUTSIDE)


def _admit(draft: Draft, waiter: Waiter, choice: Option, reason: str) -> None:
    assert choice.worker is not None
    if waiter.ticket.alone:
        draft.reservations[waiter] = choice.worker
    prediction = waiter.prediction
    # The record has what was expected on arrival, unless the request has gone elsewhere in the end.
    estimate = prediction.estimate if prediction and prediction.group is choice.group else choice.estimate
    expected_end = draft.now + choice.estimate.total
    draft.admit(
        waiter, Grant(choice.worker, reason, estimate, expected_end, waiter.ticket.peer, waiter.ticket.background)
    )


def _note_regrets(draft: Draft, choice: Option, machines: list[list[Option]]) -> None:
    """Notes what a request loses for want of a load on a faster machine. In time those losses pay for the load."""
    for options in machines:
        cold = options[0]
        if cold.estimate.load and not cold.must_wait and cold.group is not choice.group:
            loss = choice.estimate.total - cold.estimate.prefill - cold.estimate.decode
            if loss > 0:
                draft.actions.append(Regret(cold.group, loss))


def _wait(draft: Draft, waiter: Waiter, choice: Option, options: list[Option]) -> None:
    """Leaves a waiter in the queue for its choice, and has the plan made again when another option would be better."""
    if choice.worker is None:
        if not _promise(draft, waiter, choice):
            draft.waiting_for[choice.group] += 1
    else:
        draft.pause(choice.pauses)
        if not choice.pauses:
            draft.waiting_for[choice.group] += 1
        # Later requests must not keep the worker from emptying. One is enough, so that the others go on serving.
        if waiter.ticket.alone and not any(option.worker in draft.reservations.values() for option in options):
            draft.reservations[waiter] = choice.worker
    other_costs = [option.cost for option in options if not option.must_wait]
    if choice.must_wait and other_costs:
        draft.is_due(waiter.ticket.arrived + min(other_costs) - choice.estimate.prefill - choice.estimate.decode)


def _promise(draft: Draft, waiter: Waiter, choice: Option) -> bool:
    """Promises a waiter a worker that will soon be ready, asking for one if need be. It says whether it could."""
    group = choice.group
    if places_coming(draft, group) <= 0:
        # If this group has just been evicted, its older waiters count their wait from that. Otherwise they would be
        # overdue already, and would at once evict the model that took its memory.
        waiting_since = max(waiter.ticket.arrived, group.drained_at)
        if not draft.request_start(group, waiting_since, earliest_start(group), draft.priority(waiter)):
            return False
    draft.promised[group] = draft.promised.get(group, 0) + 1
    return True


def _last_resort(draft: Draft, waiter: Waiter, view: Options) -> None:
    """Deals with a waiter that no variant can serve in the usual way."""
    # A failing worker is better than none: the requests that it failed may have been at fault.
    options = []
    for group in waiter.groups:
        usable = [worker for worker in group.workers if worker not in waiter.ticket.avoided_workers]
        options += view.on_workers(group, [worker for worker in usable if worker.state is State.FAILING])
    free = [option for option in options if option.can_run_now]
    if free:
        _admit(draft, waiter, _best(draft, waiter, free, preferred=[]), "it is failing, but no other is left")
    elif options:
        _wait(draft, waiter, options[0], options)
    else:
        draft.actions.append(Reject(waiter, _why_no_worker(draft, waiter)))


def _why_no_worker(draft: Draft, waiter: Waiter) -> HostlerError:
    model = waiter.groups[0].variant.model
    for group in waiter.groups:
        error = group.start_error or draft.pinned_memory_error(group)
        if error:
            return error
    absences = [worker.absence for group in waiter.groups for worker in group.workers if worker.absence]
    if absences:
        error = unavailable("model_unavailable", f"{model} can't be served now. {absences[0]}", retry_after=5)
        return replace(error, retry=Retry.ELSEWHERE if waiter.ticket.avoided_workers else None)
    message = f"{model} has no worker left to try."
    return HostlerError(503, "no_worker", message, Culprit.NOBODY, Retry.ELSEWHERE, retry_after=1)


def _reason(draft: Draft, waiter: Waiter, view: Options, choice: Option, machines: list[list[Option]]) -> str:
    """Says why a waiter goes where it does, in words for its record."""
    if choice.holds_conversation:
        return "it holds this conversation"
    if waiter.ticket.avoided_workers:
        return "an earlier worker failed"
    group = choice.group
    (options,) = (each for each in machines if choice in each)
    preferred_machines = _preferred_machines(waiter, view) if len(machines) > 1 else {group.variant.machine}
    if not preferred_machines:
        return "it was expected to finish first"
    if group.variant.machine not in preferred_machines or group is not options[0].group:
        return "the preferred variant was full"
    if len(preferred_machines) > 1 or sum(1 for option in options if option.group is group) > 1:
        return "the least loaded worker"
    if len(waiter.groups) == 1:
        return "the only worker for this request"
    if view.preference(group) > min(map(view.preference, waiter.groups)):
        return "the preferred variant was not running"
    return "the fastest measured variant" if goes_by_speed(group) else "the preferred variant"
