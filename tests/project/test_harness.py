"""The harness fails a test whose Hostler logged a traceback of its own."""

import pytest

from support.harness import has_own_traceback

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nValueError: no weights'
INDENTED = TRACEBACK.replace("\n", "\n  ")
FAILED_START = f"2026-01-01 00:00:00 ERROR m-1 can't start: it exited with 1. Its last output:\n  {INDENTED}\n"

# Starts Hostler with a log handler that reports an exception after each failed start.
FAULTY_HOSTLER = """
import logging
from hostler.cli import main

class Faulty(logging.Handler):
    def emit(self, record):
        if "can't start" in record.getMessage():
            try:
                raise RuntimeError("a bug")
            except RuntimeError:
                logging.exception("something went wrong")

logging.getLogger("hostler").addHandler(Faulty())
main()
"""


@pytest.mark.parametrize(
    "own",
    [f"{TRACEBACK}\n", f"2026-01-01 00:00:01 ERROR something went wrong\n  {INDENTED}\n"],
    ids=["uncaught", "logged"],
)
def test_a_failed_start_excuses_no_traceback_before_or_after_it(own):
    assert not has_own_traceback(FAILED_START)
    assert has_own_traceback(own)
    assert has_own_traceback(own + FAILED_START)
    assert has_own_traceback(FAILED_START + own)


def test_a_traceback_that_is_quoted_from_a_worker_passes(lab):
    hostler = lab.serving(lab.scripted(fail_at_start=TRACEBACK))
    assert hostler.chat().status_code == 503
    hostler.logs("Traceback")
    lab.stack.close()


def test_a_traceback_of_hostlers_own_fails_the_test(lab):
    python = lab.program[0]
    lab.program = [python, "-c", FAULTY_HOSTLER]
    hostler = lab.serving(lab.scripted(fail_at_start=TRACEBACK))
    assert hostler.chat().status_code == 503
    with pytest.raises(AssertionError, match="Hostler logged a traceback"):
        lab.stack.close()
