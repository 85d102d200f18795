"""The limits on what bodies hold, each and together, and that large ones arrive whole."""

import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.dialects import body as body_module
from hostler.errors import HostlerError
from hostler_backends.protocol.attachments import attach, detach
from support.harness import HELLO, text_of, wait_until
from support.wire import connect

IMAGE = base64.b64encode(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(9 * 2**20)).decode()
URL = f"data:image/png;base64,{IMAGE}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": IMAGE}


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    return shared_lab.serving(worker)


@pytest.mark.parametrize(
    ("path", "key", "message"),
    [
        ("/v1/chat/completions", "messages", {"content": [{"type": "image_url", "image_url": {"url": URL}}]}),
        ("/v1/responses", "input", {"content": [{"type": "input_image", "image_url": URL}]}),
        ("/v1/messages", "messages", {"content": [{"type": "image", "source": SOURCE}]}),
        ("/api/chat", "messages", {"images": [IMAGE]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_beyond_the_limit_on_text_reaches_the_worker_whole(lab, path, key, message):
    worker = lab.scripted()
    body = json.dumps({"model": "m", key: [{"role": "user", **message}]})
    if path == "/v1/messages":
        # Swift and .NET write base64 so.
        body = body.replace("/", "\\/").replace("+", "\\u002B")
    assert lab.serving(worker).http.post(path, content=body).status_code == 200
    is_whole = worker.seen("request")[-1]["body"]["messages"][0]["content"][0]["image_url"]["url"] == URL
    assert is_whole


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["data:a/b;base64,", "iVBOR", ""]), st.text('A/+"\\ é\n', max_size=3), st.integers(0, 2)
        )
    )
)
def test_detaching_leaves_json_and_attaching_gives_the_same_bytes(strings):
    body = json.dumps([start + "A" * 9000 * size + odd + "B" * 9000 for start, odd, size in strings]).encode()
    text, attachments = detach(body)
    assert len(json.loads(text)) == len(strings)
    assert b"".join(attach(text, attachments)) == body
    assert len(attachments) == sum(bool(start and size and set(odd) <= set("A/+\n")) for start, odd, size in strings)


def test_a_marker_cannot_multiply_its_attachment():
    text, attachments = detach(json.dumps([URL]).encode())
    assert sum(map(len, attach(text * 100, attachments))) < len(URL) + 100 * len(text)


@pytest.mark.parametrize(
    ("make", "status", "words"),
    [
        (lambda: b"[" * 60 * 2**20, 400, "nested"),
        (lambda: b'{"a": [' + b"[]," * 250_001 + b"1]}", 413, "250,000 strings"),
        (lambda: b'{"a": [' + b"1," * 1_000_001 + b"1]}", 413, "1,000,000 values"),
        (lambda: b'{"a": "' + b"word " * 2 * 2**20 + b'"}', 413, "8 MiB beside its images"),
    ],
)
def test_a_body_over_a_limit_is_told_which(hostler, make, status, words):
    reply = hostler.http.post("/v1/chat/completions", content=make())
    assert (reply.status_code, words in reply.text) == (status, True)


JSON = st.recursive(st.text('[]{},"\\a', max_size=9) | st.integers(), lambda inner: st.lists(inner, max_size=3))


def depth(value):
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@given(value=JSON, slice_bytes=st.integers(1, 9))
def test_the_depth_is_right_wherever_the_slices_fall(value, slice_bytes):
    body = json.dumps({"a": value}).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_module, "_SLICE_BYTES", slice_bytes)
        patch.setattr(body_module, "MAX_DEPTH", depth(value) + 1)
        assert list(body_module.read_object(body)) == ["a"]
        patch.setattr(body_module, "MAX_DEPTH", depth(value))
        with pytest.raises(HostlerError, match="nested"):
            body_module.read_object(body)


def test_large_bodies_have_a_total_and_leave_room_for_small_ones(lab):
    hostler = lab.serving(lab.scripted())
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (64 * 2**20)
    large = {"messages": [{"role": "user", "content": "x " * 2**20}]}
    senders = [lab.stack.enter_context(connect(hostler, head)) for _ in range(4)]
    refusal = wait_until(lambda: (reply := hostler.chat(**large)).status_code == 429 and reply)
    assert (refusal.headers["retry-after"], "256 MiB" in refusal.text) == ("1", True)
    assert text_of(hostler.chat()) == "one two three"
    senders[0].close()
    wait_until(lambda: hostler.chat(**large).status_code == 200)


@pytest.mark.parametrize(("path", "key"), [("/v1/embeddings", "data"), ("/api/embed", "embeddings")])
def test_many_inputs_go_in_batches_and_come_back_in_order(lab, path, key):
    worker = lab.scripted(echo=1)
    texts = ["x" * length for length in range(1, 151)]
    reply = lab.serving(worker).http.post(path, json={"model": "m", "input": texts}).json()
    assert [len(each["body"]["input"]) for each in worker.seen("request")] == [64, 64, 22]
    if key == "data":
        assert [(each["index"], each["embedding"]) for each in reply[key]] == [(n, [n + 1]) for n in range(150)]
        assert reply["usage"] == {"prompt_tokens": 6, "total_tokens": 6}
    else:
        assert (reply[key], reply["prompt_eval_count"]) == ([[n + 1] for n in range(150)], 6)


@pytest.mark.parametrize("stop", [["x"] * 257, "x" * 1025], ids=len)
def test_stop_strings_are_bounded(hostler, stop):
    assert hostler.chat(messages=HELLO, stop=stop).json()["error"]["param"] == "stop"


def test_a_medium_that_the_reply_repeats_is_whole(hostler):
    metadata = {"icon": URL[:20_000]}
    assert (
        hostler.http.post("/v1/responses", json={"model": "m", "input": "Hi", "metadata": metadata}).json()["metadata"]
        == metadata
    )
