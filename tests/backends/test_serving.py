"""Whom our workers blame for an error, and how a long text is counted."""

from threading import Thread
from unittest.mock import Mock

import httpx
import pytest

from hostler_backends.protocol.engine_api import EngineApi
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


async def test_only_the_start_of_a_prompt_that_is_far_too_long_is_tokenized():
    read = []

    async def ask(path, body):
        read.append(len(body["content"]))
        return {"tokens": body["content"].split()}

    assert await EngineApi(ask).count_tokens({"prompt": "word " * 4000}, context=4096) == 4000
    assert await EngineApi(ask).count_tokens({"prompt": "word " * 10**6}, 4096) == pytest.approx(10**6, rel=0.001)
    assert sum(read) < 100_000
