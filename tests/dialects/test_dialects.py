"""What holds in every dialect: the relay's promises, and legal events however a worker cuts its deltas."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.dialects import ROUTES
from hostler_backends.protocol.chunks import read_chunk, read_members
from support.harness import HELLO, wait_until
from support.wire import cut

BODIES = {"/v1/messages": {"messages": HELLO}, "/v1/responses": {"input": "Hi"}, "/api/chat": {"messages": HELLO}}
HEARTBEATS = {"/v1/messages": '"ping"', "/v1/responses": '"response.in_progress"', "/api/chat": '"content":""'}
FAILURES = {"/v1/messages": "event: error", "/v1/responses": "event: response.failed", "/api/chat": '{"error":"'}


def events_in(text):
    """The decoded events of a stream, whether it is SSE or lines of JSON."""
    return [
        json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line and not line.startswith("event:")
    ]


def from_messages(events):
    """Checks the order of Anthropic's events, and adds them up to a whole reply."""
    kinds = " ".join(event["type"] for event in events if event["type"] != "ping") + " "
    block = "content_block_start (content_block_delta )+content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop ", kinds)
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(dict(event["content_block"]))
        assert event.get("index", len(blocks) - 1) == len(blocks) - 1
        if event["type"] == "content_block_delta":
            ((name, text),) = ((name, text) for name, text in event["delta"].items() if name != "type")
            if name == "partial_json":
                blocks[-1]["input"] = json.loads(text)
            else:
                blocks[-1][name] += text
    return {**events[0]["message"], "content": blocks, **events[-2]["delta"], "usage": events[-2]["usage"]}


def from_responses(events):
    """Checks the order of the Responses API's events, and returns the whole reply that ends them."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]
    text = r"content_part.added ((output|reasoning)_text.delta )+\3_text.done content_part.done "
    call = "function_call_arguments.delta function_call_arguments.done "
    assert kinds[:2] == ["created", "in_progress"]
    rest = "".join(f"{kind} " for kind in kinds[1:] if kind != "in_progress")
    assert re.fullmatch(f"(?:output_item.added ({text}|{call})output_item.done )*completed ", rest)
    items = []
    written = ""
    for event in events:
        assert event.get("output_index", len(items)) == len(items)
        written += event.get("delta", "")
        if event["type"] == "response.output_item.done":
            item = event["item"]
            items.append(item)
            assert written == (item["arguments"] if "arguments" in item else item["content"][0]["text"])
            written = ""
    assert events[-1]["response"]["output"] == items
    return events[-1]["response"]


def from_ollama(events):
    """Checks that only Ollama's last event is done, and adds the events up to a whole reply."""
    assert [event["done"] for event in events] == [False] * (len(events) - 1) + [True]
    message = {"role": "assistant", "content": ""}
    for event in events:
        for name, value in event["message"].items():
            if name in message and name != "role":
                message[name] += value
            else:
                message[name] = value
    return {**events[-1], "message": message}


ADD_UP = {"/v1/messages": from_messages, "/v1/responses": from_responses, "/api/chat": from_ollama}


def steady(reply):
    """A reply as text, without the ids and times that differ from run to run."""
    return re.sub(
        r'_[0-9a-f]{32}|"(created_at|completed_at|\w+_duration)": [^,}]+', "", json.dumps(reply, sort_keys=True)
    )


def written(path, stream, deltas):
    """What the route's writer sends to a client for these deltas of a worker."""
    body = {"model": "m", "stream": stream, "thinking": {"type": "adaptive"}, **BODIES[path]}
    writer = ROUTES[path].read(json.dumps(body).encode())[1]()
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    chunks = [read_chunk(read_members(json.dumps({"choices": [choice]}).encode())) for choice in choices]
    usage = {"prompt_tokens": 7, "completion_tokens": 1, "completion_tokens_details": {"reasoning_tokens": 1}}
    return (b"".join(writer.feed([chunk]) for chunk in chunks) + writer.finish(usage)).decode()


@pytest.mark.parametrize("path", BODIES)
@given(
    st.text(max_size=5),
    st.text(max_size=5),
    st.lists(st.dictionaries(st.text(max_size=2), st.integers()), max_size=3),
    st.data(),
)
def test_however_deltas_are_cut_the_events_are_legal_and_add_up_to_the_whole_reply(path, thought, text, calls, data):
    def deltas_of(split):
        """A worker's deltas for the reply, with each text in the pieces that `split` makes of it."""
        deltas = [{"reasoning_content": piece} for piece in split(thought)]
        deltas += [{"content": piece} for piece in split(text)]
        for index in range(len(calls)):
            deltas.append({"tool_calls": [{"index": index, "id": f"id{index}", "function": {"name": f"f{index}"}}]})
        # The calls' arguments may interleave, so hypothesis draws whose piece comes next.
        unsent = [split(json.dumps(call)) for call in calls]
        turns = [index for index, pieces in enumerate(unsent) for _ in pieces]
        for index in data.draw(st.permutations(turns)):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": unsent[index].pop(0)}}]})
        return deltas

    whole = json.loads(written(path, False, deltas_of(lambda text: [text])))
    stream = written(path, True, deltas_of(lambda text: cut(text, data.draw)))
    streamed = ADD_UP[path](events_in(stream))
    assert steady(streamed) == steady(whole)
    assert all(json.dumps(each) in json.dumps(whole) for each in filter(None, (thought, text)))


@pytest.fixture(scope="module")
def worker(shared_lab):
    return shared_lab.scripted()


@pytest.fixture(scope="module")
def hostler(shared_lab, worker):
    models = {"m": worker.variant(continues=True, parallel=1), "plain": worker.variant()}
    hostler = shared_lab.hostler(
        api_keys=["sesame"], heartbeat_after="100ms", max_queue=1, models=models, defaults={"preload": True}
    )
    hostler.ready(2)
    return hostler


@pytest.fixture(params=BODIES)
def path(request):
    return request.param


def body(path, model="m"):
    return {"model": model, "stream": True, **BODIES[path]}


def test_a_broken_stream_is_resumed_or_ends_in_its_error(hostler, worker, path):
    worker.follow(break_after=2, break_by="close")
    reply = hostler.http.post(path, json=body(path))
    assert '"one two three"' in json.dumps(ADD_UP[path](events_in(reply.text)))
    assert reply.headers["x-request-id"]
    assert hostler.metric("requests_total", api=ROUTES[path].api, outcome="ok") >= 1
    broken = hostler.http.post(path, json=body(path, "plain")).text
    assert FAILURES[path] in "\n".join(broken.strip().split("\n")[-2:])


def tool_call_stream(call_id, arguments, finish_reason=None):
    """A worker's events for one call of `weather`. Without a finish reason, the stream breaks off."""
    deltas = [
        {"tool_calls": [{"index": 0, "id": call_id, "function": {"name": "weather"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": arguments}}]},
    ]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    if finish_reason:
        choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
    return [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]


def calls_in(path, reply):
    """The id, name and arguments of each tool call in a whole reply, which must hold nothing else."""
    if path == "/v1/messages":
        return [(block["id"], block["name"], block["input"]) for block in reply["content"]]
    if path == "/v1/responses":
        return [(item["call_id"], item["name"], json.loads(item["arguments"])) for item in reply["output"]]
    assert reply["message"]["content"] == ""
    calls = reply["message"]["tool_calls"]
    return [(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in calls]


def test_a_stream_that_breaks_inside_a_tool_call_before_any_text_starts_again(lab, path):
    # A translated request can't carry a `script`, so the broken stream and the whole one each have their own worker.
    breaking = lab.scripted()
    working = lab.scripted(raw=tool_call_stream("second", '{"city": "Rome"}', finish_reason="tool_calls"))
    variants = [breaking.variant(preload=True), working.variant(preload=True)]
    hostler = lab.hostler(models={"m": {"variants": variants}})
    # The first worker must pass its start-up probe before it begins to break.
    hostler.ready(2)
    breaking.follow(raw=tool_call_stream("first", '{"city": "Os'))
    reply = hostler.http.post(path, json=body(path))
    assert FAILURES[path] not in reply.text
    assert calls_in(path, ADD_UP[path](events_in(reply.text))) == [("second", "weather", {"city": "Rome"})]
    (first_try,) = breaking.seen("request")
    (second_try,) = working.seen("request")
    assert second_try["body"]["messages"] == first_try["body"]["messages"]


def test_a_whole_tool_call_is_delivered_although_the_worker_fails_before_its_usage(lab, path):
    worker = lab.scripted()
    hostler = lab.serving(worker, preload=True)
    hostler.ready()
    stream = tool_call_stream("first", '{"city": "Rome"}', finish_reason="tool_calls")
    worker.follow(raw=[*stream, 'data: {"error": {"message": "It broke."}}\n\n'])
    reply = hostler.http.post(path, json=body(path))
    assert FAILURES[path] not in reply.text
    assert calls_in(path, ADD_UP[path](events_in(reply.text))) == [("first", "weather", {"city": "Rome"})]


def test_it_queues_and_gets_heartbeats(hostler, worker, path, later):
    gate = path.replace("/", "")
    worker.follow(gate=gate)
    running = later(hostler.chat)
    wait_until(hostler.in_flight)
    with hostler.http.stream("POST", path, json=body(path)) as reply:
        pieces = reply.iter_text()
        text = ""
        while text.count(HEARTBEATS[path]) < 3:
            text += next(pieces)
        full = hostler.http.post(path, json=body(path))
        worker.open(gate)
        text += "".join(pieces)
    assert (full.status_code, full.headers["retry-after"], running.result().status_code) == (429, "1", 200)
    assert '"one two three"' in json.dumps(ADD_UP[path](events_in(text)))


def test_guards_answer_in_its_shape(hostler, path):
    for headers, status in (({"authorization": ""}, 401), ({"origin": "http://other.example"}, 403)):
        reply = hostler.http.post(path, json=body(path), headers=headers)
        assert reply.status_code == status
        assert isinstance(reply.json()["error"], str) == (path == "/api/chat")
        assert (reply.json().get("type") == "error") == (path == "/v1/messages")
