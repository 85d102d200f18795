"""The retry policy: after a try has failed, whether there is another, and how it differs. It does no I/O.

The rules, in the order in which `next_try` applies them:

1. Three kinds of failure cost no try, because they say nothing against the request:
   - The catalog changed while it waited in the queue, or its worker was dead already (`Retry.AFRESH`).
   - A command or a server refused its large token limit. It is sent again without one.
   - The scheduler has no worker for it but those that failed it in mid-reply. They get it again.
2. An error that no other try could mend goes to the client.
3. Once the client has been sent output, another try must resume that reply. If that would be unsound, it ends there.
4. A request has three tries in all, so one that kills workers kills three at most. A try counts even if the scheduler
   rejected it.
5. If a worker's KV pool was full, the next try has a worker to itself.
6. Otherwise the next try avoids the worker that failed. If the variant can't do what is asked, it avoids the variant,
   and if the prompt was too long, also every variant whose context is no larger.
7. If the last try but one failed by the fault of a worker that Hostler started, the last has a worker to itself. Then
   it can't harm other requests if it is the cause, and none can harm it if it isn't.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import Culprit, HostlerError, Retry, unavailable
from ..fleet import Worker
from ..variants import Variant

MAX_TRIES = 3
_LARGE_LIMIT = 1024  # A smaller number could be in an error's message by chance.


@dataclass(frozen=True, kw_only=True)
class Failure:
    """How one try ended."""

    error: HostlerError
    worker: Worker | None = None  # It is None if the scheduler gave the request no worker.
    committed: bool = False  # The client has been sent some of the reply.
    obstacle: str | None = None  # Why that reply can't be resumed, if it can't.
    token_limits: Sequence[int] = ()  # Those that the request sets.


@dataclass(frozen=True, kw_only=True)
class RetryState:
    """What a request's failures so far mean for its next try."""

    failed_tries: int = 0
    error: HostlerError | None = None  # What the client is told if there is no further try.
    avoided_workers: frozenset[Worker] = frozenset()
    failed_mid_reply: frozenset[Worker] = frozenset()  # They are tried again when no other worker is left.
    unable_variants: tuple[Variant, ...] = ()
    too_small_context: int = 0  # The largest context that the prompt is known not to fit in.
    alone: bool = False
    without_limit: bool = False
    was_paused: bool = False  # A pause is no failure, and costs no try.


FIRST_TRY = RetryState()


def next_try(state: RetryState, failure: Failure) -> RetryState:
    """Returns the state for the next try, or raises the error for the client if there is to be none."""
    error = failure.error
    if error.retry is Retry.AFRESH:
        return state
    if not state.without_limit and _refused_token_limit(failure):
        return replace(state, without_limit=True)
    no_worker_left = failure.worker is None and error.retry is not None
    if no_worker_left and state.avoided_workers & state.failed_mid_reply:
        return replace(state, avoided_workers=state.avoided_workers - state.failed_mid_reply)

    reported = _without_traceback(error)
    if failure.worker is None and state.error:
        # Why an earlier worker failed tells the client more than that the scheduler has no other.
        reported = state.error
    state = replace(state, failed_tries=state.failed_tries + 1, error=reported)
    if error.retry is None:
        raise _without_traceback(reported)
    if failure.committed and failure.obstacle:
        raise _not_resumed(reported, failure.obstacle)
    if state.failed_tries == MAX_TRIES and failure.committed:
        raise _not_resumed(reported, f"it has had {MAX_TRIES} tries")
    if state.failed_tries == MAX_TRIES:
        raise _without_traceback(reported)

    if error.retry is Retry.ALONE:
        return replace(state, alone=True)
    if failure.worker is None:
        return state
    return _avoiding(state, failure.worker, error)


def variants_to_try(state: RetryState, candidates: list[Variant]) -> list[Variant]:
    """Returns the candidates that no failure has ruled out, or raises the error for the client if there are none."""
    if state.error is None and not candidates:
        raise _not_resumed(unavailable("model_unavailable", "The reply was paused."), "its variant has gone since")
    if state.error is None:
        return candidates
    if not candidates:
        # A model with no variant for the request at all has been refused before this, so it is a resume.
        reason = "no variant that may finish it is up and known to continue one. See `continues` and `resume`"
        raise _not_resumed(state.error, reason)
    variants = [variant for variant in candidates if not _is_ruled_out(state, variant)]
    if not variants:
        raise _without_traceback(state.error)
    return variants


def _refused_token_limit(failure: Failure) -> bool:
    """Some servers refuse a limit that their context has no room for, and quote it. Without one, they use what fits."""
    if failure.worker is None or failure.error.worker_status != 400:
        return False
    # Only an engine's variant has its model's header, and Hostler fits the limit to an engine's context itself.
    if failure.worker.variant.info:
        return False
    return any(limit >= _LARGE_LIMIT and str(limit) in failure.error.message for limit in failure.token_limits)


def _avoiding(state: RetryState, worker: Worker, error: HostlerError) -> RetryState:
    variant = worker.variant
    state = replace(state, avoided_workers=state.avoided_workers | {worker})
    had_begun_its_reply = error.worker_status == 200
    if had_begun_its_reply or error.retry is Retry.ANYWHERE:
        state = replace(state, failed_mid_reply=state.failed_mid_reply | {worker})
    if error.retry in (Retry.OTHER_VARIANT, Retry.LARGER):
        state = replace(state, unable_variants=(*state.unable_variants, variant))
    if error.retry is Retry.LARGER and variant.context:
        # Only a worker can count a prompt's tokens, so its refusal is what shows which contexts are too small.
        state = replace(state, too_small_context=max(state.too_small_context, variant.context))
    is_last_try = state.failed_tries == MAX_TRIES - 1
    if is_last_try and variant.managed and error.culprit is Culprit.WORKER:
        state = replace(state, alone=True)
    return state


def _is_ruled_out(state: RetryState, variant: Variant) -> bool:
    if variant.context and variant.context <= state.too_small_context:
        return True
    return any(variant.runs_like(unable) for unable in state.unable_variants)


def _not_resumed(error: HostlerError, reason: str) -> HostlerError:
    return replace(error, message=f"{error} The reply can't be resumed, because {reason}.")


def _without_traceback(error: HostlerError) -> HostlerError:
    """Copies an error. The state must not hold one that was raised, whose traceback keeps the request in memory."""
    return replace(error)
