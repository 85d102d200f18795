"""Finds out what a chat template accepts, by having its engine render small histories.

Each probe is a history with one shape, and each of its texts is a word that no template writes. The template takes the
shape if it renders the probe and the prompt has all of those words. So a template that silently drops a message counts
as one that refuses it. Reasoning has no such word, because templates are right to leave earlier reasoning out.

The probes come in rounds. Those of a round are rendered at once, after the repairs that the earlier rounds called for.
So a template that takes no call at all is not blamed for each kind of call too.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

import msgspec

from .history import normalize_history
from .messages import text_part
from .request import Json
from .template_rules import Shape, TemplateRules

Render = Callable[[Json], Awaitable[str | None]]
"""Returns the prompt for a chat's body, or None if the engine refuses it."""

_WORD = re.compile(r"Zq[a-z]+\d")
# A template that knows only strings prints a list of parts as it is, in Python's notation or in JSON.
_PRINTED_PART = re.compile(r"""\btype['"\\: ]+text\b""")
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": _PARAMETERS}}


def _said(role: str, content: object) -> Json:
    return {"role": role, "content": content}


def _step(*ids: str, **fields: str) -> list[Json]:
    """Returns an assistant message with these fields and a call for each id, and then the results."""
    calls = []
    results = []
    for number, call_id in enumerate(ids):
        function = {"name": "look_up", "arguments": f'{{"key": "Zqargument{number}"}}'}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": f"Zqresult{number}"})
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def _in_parts(message: Json) -> Json:
    return {**message, "content": [text_part(message["content"]), text_part(f"Zqpart{message['role']}0")]}


_SYSTEM = _said("system", "Zqsystem0")
_USER = _said("user", "Zquser0")
_NEXT_USER = _said("user", "Zquser1")
_REPLY = _said("assistant", "Zqreply0")
_ID = "call00001"
_CALL, _RESULT = _step(_ID)
_TEXT_IN_CALL = [_USER, *_step(_ID, content="Zqreply0")]

_ROUNDS: list[list[tuple[Shape, list[Json]]]] = [
    [
        (Shape.NO_REASONING, [_USER, _REPLY, _NEXT_USER]),
    ],
    [
        (Shape.SYSTEM, [_SYSTEM, _USER, _REPLY, _NEXT_USER]),
        (Shape.REPEATED_USER, [_USER, _NEXT_USER]),
        (Shape.ASSISTANT_FIRST, [_REPLY, _USER]),
        (Shape.EMPTY, [_said("user", ""), _said("assistant", ""), _USER]),
        (Shape.REASONING_AND_TEXT, [_USER, {**_REPLY, "reasoning_content": "Hm."}, _NEXT_USER]),
        (Shape.CALLS, [_USER, _CALL, _RESULT]),
    ],
    [
        (Shape.RESULTS, [_USER, _CALL, _RESULT]),
    ],
    [
        # Some templates show the system message only if the last message is the user's.
        (Shape.SYSTEM, [_SYSTEM, _USER, _CALL, _RESULT]),
        (Shape.ASSISTANT_FIRST, [_CALL, _RESULT]),
        (Shape.ANY_CALL_ID, [_USER, *_step("call_0123456789abcdef")]),
        (Shape.SEVERAL_CALLS, [_USER, *_step(_ID, "call00002")]),
        (Shape.TEXT_IN_CALL, _TEXT_IN_CALL),
        (Shape.USER_AFTER_RESULT, [_USER, _CALL, _RESULT, _NEXT_USER]),
    ],
    [
        (Shape.TEXT_PARTS, [*map(_in_parts, (_SYSTEM, _USER, _REPLY)), _NEXT_USER, _CALL, _in_parts(_RESULT)]),
        (Shape.ASSISTANT_FIRST, [_SYSTEM]),
        (Shape.TEXT_BEFORE_CALL, _TEXT_IN_CALL),
        # A template may take the text of an earlier call for reasoning, and leave it out.
        (Shape.TEXT_BEFORE_CALL, [_USER, *_step(_ID, content="Hm."), _REPLY, _NEXT_USER]),
        (Shape.REASONING_AND_TEXT_IN_CALL, [_USER, *_step(_ID, content="Zqreply0", reasoning_content="Hm.")]),
    ],
]


async def refused_shapes(render: Render) -> frozenset[Shape]:
    """Returns the shapes that a template refuses. None is blamed if the engine renders not even the simplest chat."""
    refused: frozenset[Shape] = frozenset()
    if not await _takes(render, [_USER], refused):
        return refused
    for probes in _ROUNDS:
        taken = await asyncio.gather(*(_takes(render, history, refused) for _, history in probes))
        refused |= {shape for (shape, _), is_taken in zip(probes, taken, strict=True) if not is_taken}
    return refused


async def _takes(render: Render, history: list[Json], refused: frozenset[Shape]) -> bool:
    body: Json = {"messages": normalize_history(history, TemplateRules(refused=refused))}
    if any("tool_calls" in message for message in history):
        # With "none", the engine shows the template the tools, but needn't be able to read this model's calls.
        body |= {"tools": [_TOOL], "tool_choice": "none"}
    prompt = await render(body)
    if prompt is None:
        return False
    has_parts = any(isinstance(message["content"], list) for message in body["messages"])
    if has_parts and _PRINTED_PART.search(prompt):
        return False
    return all(word in prompt for word in _WORD.findall(msgspec.json.encode(history).decode()))
