"""Durations, as the config and Ollama's `keep_alive` write them."""

import math

import pytest

from hostler.dialects.ollama.requests import keep_alive_seconds
from hostler.durations import parse_duration
from hostler.errors import HostlerError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("90", 90),
        ("5.", 5),
        (".5h", 1800),
        ("1h30m", 5400),
        ("1 Hour, and 30 mins", 5400),
        ("1w 1d", 691200),
        ("250ms", 0.25),
        ("1s500000µs", 1.5),
        ("2000000000ns", 2),
        ("never", math.inf),
    ],
)
def test_a_duration_is_read_in_seconds(text, seconds):
    assert parse_duration(text) == seconds
    assert keep_alive_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "soon", "1h30", "1:30", "1.2.3s", "1y", "-1s", "1e3", "1h and"])
def test_other_text_is_no_duration(text):
    assert parse_duration(text) is None


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(None, None), (30, 30), ("1m30", 90), ("-0", 0), (-1, math.inf), ("-1", math.inf), ("-5m", math.inf)],
)
def test_keep_alive_may_be_negative_or_leave_out_its_last_unit(value, seconds):
    assert keep_alive_seconds(value) == seconds


@pytest.mark.parametrize("text", ["", "-", "--1", "soon", "1" * 51])
def test_a_bad_keep_alive_is_refused(text):
    with pytest.raises(HostlerError, match="keep_alive"):
        keep_alive_seconds(text)
