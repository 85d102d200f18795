"""What the scheduler does with background work."""

import pytest

from hostler.background import Background
from hostler.fleet import Estimate, Grant
from support.scheduling import NOW, decide, group, waiter

PATIENCE = 50


def background(*groups, **ticket):
    return waiter(*groups, background=Background(PATIENCE), **ticket)


def running(name, kinds, **shape):
    """A variant with one worker. Its requests are `i`nteractive, `p`ausable, `f`ragile, or in their `t`urn."""
    result = group(name, len(kinds), **shape)
    (worker,) = result.workers
    for number, kind in enumerate(kinds):
        switch = None if kind == "i" else Background(PATIENCE)
        if kind in "pt":
            switch.loses_nothing = lambda: True
            switch.turn_ends_at = NOW + 1 if kind == "t" else 0
        worker.grants.append(Grant(worker, f"{kind}{number}", Estimate(), NOW + 1, "", switch))
    return result


def deeds(waiters, *groups):
    return [each for each in decide(waiters, *groups) if not each.startswith("wake")]


def test_an_interactive_request_passes_any_backlog_that_is_being_served():
    model = running("m", "p")
    backlog = [background(model, arrived=NOW - 10 * PATIENCE) for _ in range(3)]
    assert deeds([*backlog, waiter(model)]) == ["3 to m0"]


@pytest.mark.parametrize(
    ("kinds", "waiting", "paused"),
    [("pp", 1, ["p0"]), ("pp", 3, ["p0", "p1"]), ("pi", 1, ["p0"]), ("pf", 2, ["p0"]), ("ft", 1, []), ("ii", 1, [])],
)
def test_one_background_request_is_paused_for_each_interactive_one_if_it_can_be(kinds, waiting, paused):
    model = running("m", kinds)
    assert deeds([waiter(model) for _ in range(waiting)]) == [f"pause {each}" for each in paused]
    assert deeds([background(model)]) == []


def test_a_request_that_has_been_asked_to_pause_is_not_joined_by_another():
    model = running("m", "pp")
    model.workers[0].grants[1].background.ask_to_pause()
    assert deeds([waiter(model)]) == ["pause p1"]


def test_only_the_oldest_of_a_starved_backlog_goes_first():
    model = running("m", "")
    backlog = [background(model, arrived=NOW - PATIENCE) for _ in range(3)]
    assert deeds([*backlog, waiter(model)]) == ["0 to m0", "3 to m0"]
    model.background_ran_at = NOW - 1
    assert deeds([*backlog, waiter(model), waiter(model)]) == ["3 to m0", "4 to m0"]


def test_background_work_evicts_no_model_in_interactive_use_until_it_is_starved():
    wanted = group("wanted", size=6)
    in_use = running("m", "", size=6, used=NOW - 20)
    in_use.workers[0].interactive_at = NOW - 20
    assert deeds([background(wanted, arrived=NOW - PATIENCE + 1)], in_use) == []
    assert deeds([background(wanted, arrived=NOW - PATIENCE)], in_use) == ["drain m0", "stop m0"]
    in_use.workers[0].interactive_at = NOW - 61
    assert deeds([background(wanted)], in_use) == ["drain m0", "stop m0"]


def test_an_interactive_request_takes_the_memory_of_background_work_at_once():
    wanted = group("wanted", size=6)
    assert deeds([waiter(wanted)], running("m", "pf", size=6)) == ["drain m0", "pause p0"]
    assert deeds([waiter(wanted)], running("m", "pi", size=6)) == []
    assert deeds([waiter(wanted)], running("m", "pt", size=6)) == []
