"""The retry policy's decisions, as scenarios. It is pure, so these need no process and no sleep."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.errors import Culprit, HostlerError, Retry, bad_request, worker_failed
from hostler.relay.retry import MAX_TRIES, Failure, RetryState, next_try, variants_to_try
from support.scheduling import group

CRASH = worker_failed("It crashed.")
BROKE_OFF = replace(CRASH, worker_status=200)
TOO_LONG = HostlerError(400, "context_length_exceeded", "Too long.", retry=Retry.LARGER)
UNSUPPORTED = HostlerError(400, "unsupported", "It can't.", retry=Retry.OTHER_VARIANT)
POOL_FULL = HostlerError(503, "context_pool_full", "Full.", Culprit.NOBODY, Retry.ALONE)
NO_WORKER = HostlerError(503, "no_worker", "None is left.", Culprit.NOBODY, Retry.ELSEWHERE)
OUTDATED = replace(NO_WORKER, retry=Retry.AFRESH)
LIMIT_REFUSED = replace(bad_request("max_tokens is too large: 32000"), worker_status=400)


def worker(name="a", **shape):
    return group(name, 0, **shape).workers[0]


def after(*failures):
    state = RetryState()
    for failure in failures:
        state = next_try(state, failure)
    return state


def failed(error, worker=None, **more):
    return Failure(error=error, worker=worker, **more)


def test_an_error_that_no_try_could_mend_goes_to_the_client_at_once():
    with pytest.raises(HostlerError, match="Bad"):
        after(failed(bad_request("Bad."), worker()))


def test_the_next_try_avoids_the_worker_but_not_its_variant():
    first = worker()
    state = after(failed(CRASH, first))
    assert state.avoided_workers == {first}
    assert variants_to_try(state, [first.variant]) == [first.variant]
    assert not state.alone


def test_the_last_try_is_alone_on_our_own_workers_only_and_then_it_is_over():
    crashes = [failed(CRASH, worker()) for _ in range(3)]
    assert after(*crashes[:2]).alone
    assert not after(*(failed(CRASH, worker(attached=True)) for _ in range(2))).alone
    with pytest.raises(HostlerError, match=r"It crashed\.$"):
        after(*crashes)


def test_a_full_pool_is_tried_again_alone_even_on_the_same_worker():
    state = after(failed(POOL_FULL, worker()))
    assert state.alone
    assert not state.avoided_workers


def test_a_variant_that_is_unable_is_ruled_out():
    first = worker("a")
    other = worker("b").variant
    state = after(failed(UNSUPPORTED, first))
    assert variants_to_try(state, [first.variant, other]) == [other]
    with pytest.raises(HostlerError, match="It can't"):
        variants_to_try(state, [first.variant])


def test_a_prompt_that_is_too_long_goes_only_where_it_may_fit():
    contexts = {"smaller": 1000, "same": 2000, "larger": 4000, "unknown": None}
    variants = [worker(name, context=context).variant for name, context in contexts.items()]
    state = after(failed(TOO_LONG, worker(context=2000)))
    assert [variant.model for variant in variants_to_try(state, variants)] == ["larger", "unknown"]


def test_the_client_is_told_why_the_worker_failed_and_not_that_none_is_left():
    with pytest.raises(HostlerError, match="It crashed"):
        after(failed(CRASH, worker()), failed(NO_WORKER), failed(NO_WORKER))


def test_a_worker_that_failed_in_mid_reply_is_tried_again_when_no_other_is_left():
    state = after(failed(BROKE_OFF, worker()), failed(NO_WORKER))
    assert not state.avoided_workers
    assert state.failed_tries == 1


def test_a_changed_catalog_costs_no_try():
    assert after(*[failed(OUTDATED)] * 10) == RetryState()


def test_a_refused_limit_is_dropped_once_and_costs_no_try():
    refusal = failed(LIMIT_REFUSED, worker(attached=True), token_limits=[32000])
    assert after(refusal) == RetryState(without_limit=True)
    with pytest.raises(HostlerError, match="too large"):
        after(refusal, refusal)


@pytest.mark.parametrize("limit", [320, 16000], ids=["too small to be sure of", "not the one quoted"])
def test_any_other_limit_stays(limit):
    with pytest.raises(HostlerError, match="too large"):
        after(failed(LIMIT_REFUSED, worker(attached=True), token_limits=[limit]))


def test_a_stream_that_cannot_be_resumed_ends_with_the_reason():
    with pytest.raises(HostlerError, match=r"It crashed\. The reply can't be resumed, because it is odd\."):
        after(failed(BROKE_OFF, worker(), committed=True, obstacle="it is odd"))
    broken = [failed(BROKE_OFF, worker(), committed=True) for _ in range(3)]
    with pytest.raises(HostlerError, match="because it has had 3 tries"):
        after(*broken)
    with pytest.raises(HostlerError, match="because no variant that may finish it"):
        variants_to_try(after(broken[0]), [])


WORKERS = [worker("a"), worker("b", attached=True), worker("c", context=2000)]
ON_A_WORKER = st.builds(
    failed,
    st.sampled_from([CRASH, BROKE_OFF, TOO_LONG, UNSUPPORTED, POOL_FULL, LIMIT_REFUSED]),
    st.sampled_from(WORKERS),
    committed=st.booleans(),
    token_limits=st.just([32000]),
)


@given(st.lists(ON_A_WORKER | st.just(failed(NO_WORKER)), min_size=2 * MAX_TRIES, max_size=2 * MAX_TRIES))
def test_every_request_ends_whatever_goes_wrong(failures):
    # Besides its tries, it may have one that drops its limit, and one return to a worker after each but the last.
    with pytest.raises(HostlerError):
        after(*failures)
