"""Whom our workers blame for an error, and how they refuse a long text."""

from threading import Thread
from unittest.mock import Mock

import httpx
import pytest

from hostler_backends.workers.long_text import refuse_if_too_long, tokenize_in_pieces
from hostler_backends.workers.model import RequestError
from hostler_backends.workers.serving import Server


@pytest.mark.parametrize(
    ("error", "status"),
    [(MemoryError(), 500), (RuntimeError("[malloc] failed"), 500), (ValueError("role"), 400), (RecursionError(), 400)],
    ids=repr,
)
def test_an_error_before_the_stream(tmp_path_factory, error, status):
    socket = str(tmp_path_factory.mktemp("w") / "s")
    with Server(socket, Mock(generate=Mock(side_effect=error))) as server:
        Thread(target=server.handle_request).start()
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket, verify=False)) as http:
            assert http.post("http://w/v1/completions", json={"model": "m", "prompt": "a"}).status_code == status


def test_only_the_start_of_a_text_that_is_far_too_long_is_tokenized():
    tokenize = Mock(side_effect=str.split)
    refuse_if_too_long("lengthy " * 100_000, tokenize, context=100_000)
    tokenize.reset_mock()
    with pytest.raises(RequestError, match=r"has 99\d{4} tokens"):
        refuse_if_too_long("word " * 10**6, tokenize, context=100_000)
    assert sum(len(call.args[0]) for call in tokenize.call_args_list) < 600_000


def test_pieces_are_cut_between_words():
    text = "seventeen letters " * 10_000
    assert tokenize_in_pieces(text, str.split) == text.split()
