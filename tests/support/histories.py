"""Ordinary chat histories, as apps and agents send them, and each one's request in all four APIs.

Every text that a model must get to see holds a word such as `Xa1`, by which a test finds it in the prompt.
"""

import json
import re

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

_PATH = {"type": "object", "properties": {"path": {"type": "string", "description": "A path."}}, "required": ["path"]}
_FUNCTIONS = [
    {"name": "read_file", "description": "Reads a file.", "parameters": _PATH},
    {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}},
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments=None, name="read_file", **more):
    arguments = json.dumps({"path": f"Xc{number}"}) if arguments is None else arguments
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_0123456789abcde{number}", "type": "function", "function": function, **more}


def calling(*calls, content=None, **more):
    return said("assistant", content, tool_calls=list(calls), **more)


def result(number, content=None, **more):
    content = f"The file says Xr{number}." if content is None else content
    return said("tool", content, **{"tool_call_id": call(number)["id"], **more})


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM = said("system", "Be brief, Xs1.")
ASK = said("user", "What is Xu1?")
ASK_AGAIN = said("user", "And Xu2?")
ANSWER = said("assistant", "It is Xa1.")
STEP = [calling(call(1)), result(1)]

CORPUS = {
    "one question": [ASK],
    "a system message": [SYSTEM, ASK],
    "three turns": [SYSTEM, ASK, ANSWER, ASK_AGAIN, said("assistant", "It is Xa2."), said("user", "Thanks, Xu3.")],
    "a developer and a system message": [said("developer", "Use Xs2."), SYSTEM, ASK],
    "a system message in mid-history": [SYSTEM, ASK, ANSWER, said("system", "It is now Xs2."), ASK_AGAIN],
    "a system message last": [ASK, ANSWER, ASK_AGAIN, SYSTEM],
    "only a system message": [SYSTEM],
    "two user messages": [SYSTEM, ASK, ASK_AGAIN],
    "a greeting first": [SYSTEM, said("assistant", "Hello, Xa2."), ASK],
    "two replies": [ASK, ANSWER, said("assistant", "Also Xa2."), ASK_AGAIN],
    "a begun reply": [ASK, said("assistant", "It is Xa1")],
    "two assistant messages last": [ASK, ANSWER, said("assistant", "Also Xa2")],
    "an empty reply last": [ASK, said("assistant", "")],
    "an empty text part last": [ASK, said("assistant", parts(""))],
    "an empty reply in mid-history": [ASK, said("assistant", ""), ASK_AGAIN],
    "an empty user message": [ASK, ANSWER, said("user", "")],
    "earlier reasoning": [ASK, {**ANSWER, "reasoning_content": "Let me see."}, ASK_AGAIN],
    "a reply that was cut off in its reasoning": [ASK, said("assistant", None, reasoning_content="Hm."), ASK_AGAIN],
    "text in parts": [
        said("system", parts("Xs1.", "Xs2.")),
        said("user", parts("Xu1.", "Xu2.")),
        said("assistant", parts("Xa1.", "Xa2.")),
        said("user", parts("Xu3.")),
        calling(call(1)),
        result(1, parts("Xr1.", "Xr2.")),
    ],
    "a call and its result": [SYSTEM, ASK, *STEP],
    "a finished tool loop": [SYSTEM, ASK, *STEP, calling(call(2)), result(2), ANSWER, ASK_AGAIN],
    "a tool loop without the tools": [SYSTEM, ASK, *STEP, ANSWER, said("user", "Sum this up, Xu2.")],
    "parallel calls": [ASK, calling(call(1), call(2), call(3)), result(1), result(2), result(3)],
    "results out of order": [ASK, calling(call(1), call(2)), result(2), result(1)],
    "each call in its own message": [ASK, calling(call(1)), calling(call(2)), result(1), result(2)],
    "text beside a call": [ASK, calling(call(1), content="I will look, Xa1."), result(1)],
    "text beside an earlier call": [ASK, calling(call(1), content="I will look, Xa2."), result(1), ANSWER, ASK_AGAIN],
    "reasoning and text beside a call": [ASK, calling(call(1), content="Xa1.", reasoning_content="Hm."), result(1)],
    "a user message after a result": [SYSTEM, ASK, *STEP, ASK_AGAIN],
    "a system message after a result": [ASK, *STEP, said("system", "Few tokens are left, Xs1.")],
    "a call without a user message": [SYSTEM, *STEP],
    "a call that the user interrupted": [ASK, calling(call(1)), ASK_AGAIN],
    "a call last": [ASK, calling(call(1))],
    "a result whose call was cut off": [SYSTEM, result(1), ANSWER, ASK],
    "an empty result": [ASK, calling(call(1)), result(1, "")],
    "an image in a result": [ASK, calling(call(1)), result(1, [*parts("Xr1."), IMAGE])],
    "a call without arguments": [ASK, calling(call(1, "", name="clock")), result(1)],
    "broken arguments": [ASK, calling(call(1, '{"path": "Xc1')), result(1)],
    "null call ids": [
        ASK,
        calling(call(1, id=None), call(2, id=None)),
        result(1, tool_call_id=None),
        result(2, tool_call_id=None),
    ],
}


def words_in(value):
    """The words by which a history's texts, or a prompt's, are known."""
    return set(re.findall(r"X[a-z]\d", json.dumps(value)))


def requests(name):
    """The body of a request with the corpus's history of this name, by the path of each API."""
    history = CORPUS[name]
    has_calls = any("tool_calls" in message or message["role"] == "tool" for message in history)
    functions = _FUNCTIONS if has_calls and "without the tools" not in name else []
    tools = [{"type": "function", "function": function} for function in functions]
    return {
        "/v1/chat/completions": {"messages": history, "tools": tools, "max_tokens": 1},
        "/v1/messages": {
            "messages": [_for_anthropic(message) for message in history],
            "tools": [{**function, "input_schema": function["parameters"]} for function in functions],
            "max_tokens": 1,
        },
        "/v1/responses": {
            "input": [item for message in history for item in _for_responses(message)],
            "tools": [{"type": "function", **function} for function in functions],
            "max_output_tokens": 1,
        },
        "/api/chat": {
            "messages": [_for_ollama(message) for message in history],
            "tools": tools,
            "stream": False,
            "options": {"num_predict": 1},
        },
    }


def _parts_of(message):
    content = message["content"] or ""
    return parts(content) if isinstance(content, str) else content


def _as_object(arguments):
    """A call's arguments for the APIs that have them as an object, and so can't hold broken ones."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return {"raw": arguments}


def _for_anthropic(message):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    blocks = [image if part == IMAGE else part for part in _parts_of(message)]
    if message["role"] == "tool":
        return said("user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"] or "", "content": blocks}])
    if "reasoning_content" in message:
        blocks.insert(0, {"type": "thinking", "thinking": message["reasoning_content"], "signature": ""})
    for each in message.get("tool_calls", ()):
        function = each["function"]
        arguments = _as_object(function["arguments"])
        blocks.append({"type": "tool_use", "id": each["id"] or "", "name": function["name"], "input": arguments})
    return said(message["role"].replace("developer", "system"), blocks)


def _for_responses(message):
    kind = "output_text" if message["role"] == "assistant" else "input_text"
    image = {"type": "input_image", "image_url": IMAGE["image_url"]["url"]}
    content = [image if part == IMAGE else {**part, "type": kind} for part in _parts_of(message)]
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
        return
    if "reasoning_content" in message:
        yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": message["reasoning_content"]}]}
    if message["content"] is not None:
        yield said(message["role"], content, type="message")
    for each in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": each["id"], **each["function"]}


def _for_ollama(message):
    content = _parts_of(message)
    text = "\n".join(part["text"] for part in content if part != IMAGE)
    functions = [each["function"] for each in message.get("tool_calls", ())]
    calls = [{"function": {**function, "arguments": _as_object(function["arguments"])}} for function in functions]
    images = ["AAAA"] * content.count(IMAGE)
    return said(message["role"], text, thinking=message.get("reasoning_content"), tool_calls=calls, images=images)
