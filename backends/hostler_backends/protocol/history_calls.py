"""The part of the history normaliser that repairs tool calls and their results.

It works on steps. A step is one assistant message with calls, and then one result for each call, in the calls' order.
"""

import hashlib
import json
import re
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import msgspec

from .messages import Joining, joined, joined_replies, with_reasoning_as_text, without
from .request import Json
from .template_rules import Shape

_NO_RESULT = "[This call has no result.]"
_STRAY_RESULT = "[The result of an earlier tool call:]"
_GO_ON = "Continue."
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class _Step(NamedTuple):
    reply: Json
    results: list[Json]


def repair_calls(messages: list[Json], refused: frozenset[Shape]) -> list[Json]:
    """Returns a history in which every call is followed by its result, in a form that the template takes.

    It also makes one message of those that the assistant sent in a row.
    """
    history: list[Json] = []
    replies: list[Json] = []  # The assistant's latest messages, which wait for any results.
    for role, group in groupby(messages, itemgetter("role")):
        run = list(group)
        if role == "assistant":
            replies = run
            continue
        if role == "tool":
            _add_replies(history, replies, run, refused)
        else:
            _add_replies(history, replies, [], refused)
            history += run
        replies = []
    _add_replies(history, replies, [], refused)
    return history


def _add_replies(history: list[Json], replies: list[Json], results: list[Json], refused: frozenset[Shape]) -> None:
    """Adds a run of assistant messages and the run of results after it. Either may be empty."""
    runs: list[list[Json]] = []
    for reply in replies:
        # Some clients send each call as a message of its own. Without results, though, a call ends its reply.
        if runs and (results or "tool_calls" not in runs[-1][-1]):
            runs[-1].append(reply)
        else:
            runs.append([reply])
    for reply in map(joined_replies, runs):
        if "tool_calls" in reply:
            step, results = _pair(reply, results, position=len(history))
            history += _spell(step, refused)
        else:
            history.append(reply)
    # A client that cuts the start off a long history leaves results whose calls are gone.
    history += [joined({"content": _STRAY_RESULT}, result, fields_from={"role": "user"}) for result in results]


def _pair(reply: Json, results: list[Json], position: int) -> tuple[_Step, list[Json]]:
    """Gives each of a reply's calls an id and one result. It also returns the results that belong to no call.

    A missing id is made from the reply's position in the history, which is the same on every turn.
    """
    calls = [_whole_call(call, f"c{position:05d}{number:03d}") for number, call in enumerate(reply["tool_calls"])]
    ids = [call["id"] for call in calls]
    answers: dict[int, Joining] = {}  # By the number of the call.
    unmatched = []
    numbers_by_id: dict[str, list[int]] = {}
    for number in reversed(range(len(ids))):
        numbers_by_id.setdefault(ids[number], []).append(number)
    for result in results:
        numbers = numbers_by_id.get(str(result.get("tool_call_id")))
        if not numbers:
            unmatched.append(result)
            continue
        # Calls that share an id take its results in turn, and the last of them takes all that are left.
        number = numbers.pop() if len(numbers) > 1 else numbers[0]
        if number in answers:
            answers[number].add(result)
        else:
            answers[number] = Joining(result)

    spare = iter(unmatched)
    paired = []
    for number, call_id in enumerate(ids):
        result = (
            answers[number].message() if number in answers else next(spare, {"role": "tool", "content": _NO_RESULT})
        )
        paired.append({**result, "tool_call_id": call_id})
    return _Step({**reply, "tool_calls": calls}, paired), list(spare)


def _whole_call(call: Json, default_id: str) -> Json:
    """Gives a call an id, a type, and arguments that are a JSON object, because engines refuse any other."""
    whole = {**call, "id": str(call.get("id") or default_id), "type": call.get("type") or "function"}
    function = call.get("function")
    if not isinstance(function, dict):
        return whole
    arguments = function.get("arguments", "")
    if isinstance(arguments, dict) or _is_json_object(arguments):
        return whole
    is_blank = isinstance(arguments, str) and not arguments.strip()
    wrapped = {} if is_blank or arguments is None else {"input": arguments}
    whole["function"] = {**function, "arguments": json.dumps(wrapped, ensure_ascii=False)}
    return whole


def _is_json_object(text: object) -> bool:
    if not isinstance(text, str):
        return False
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _spell(step: _Step, refused: frozenset[Shape]) -> list[Json]:
    """Returns a step's messages, without the shapes that the template refuses."""
    if Shape.ANY_CALL_ID in refused:
        step = _with_short_ids(step)
    if Shape.CALLS in refused or Shape.RESULTS in refused:
        return _without_calls(step, has_tool_role=Shape.RESULTS not in refused)
    reply, results = step
    messages = []
    if Shape.TEXT_IN_CALL in refused and reply["content"]:
        messages.append({"role": "assistant", "content": reply["content"]})
        if Shape.TEXT_BEFORE_CALL in refused:
            messages.append({"role": "user", "content": _GO_ON})
        reply = {**reply, "content": ""}
    if Shape.REASONING_AND_TEXT_IN_CALL in refused:
        reply = with_reasoning_as_text(reply)
    if Shape.SEVERAL_CALLS not in refused:
        return [*messages, reply, *results]
    for call, result in zip(reply["tool_calls"], results, strict=True):
        messages += [{**reply, "tool_calls": [call]}, result]
        reply = {"role": "assistant", "content": ""}
    return messages


def _with_short_ids(step: _Step) -> _Step:
    calls = [{**call, "id": _short_id(call["id"])} for call in step.reply["tool_calls"]]
    results = [{**result, "tool_call_id": _short_id(result["tool_call_id"])} for result in step.results]
    return _Step({**step.reply, "tool_calls": calls}, results)


def _short_id(call_id: str) -> str:
    """Returns nine letters and digits that depend only on the id, so that they are the same on every turn."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _without_calls(step: _Step, has_tool_role: bool) -> list[Json]:
    """Names each call at the top of its result.

    In the assistant's own message, the model would take it for the way to call a tool, and no engine would parse that.
    """
    messages = [{**without(step.reply, "tool_calls"), "content": step.reply["content"] or ""}]
    for call, result in zip(step.reply["tool_calls"], step.results, strict=True):
        heading = {"content": f"[The result of {_call_text(call)}:]"}
        messages.append(joined(heading, result, fields_from=result if has_tool_role else {"role": "user"}))
    return messages


def _call_text(call: Json) -> str:
    function = call.get("function")
    if not isinstance(function, dict):
        return json.dumps(call, ensure_ascii=False)
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return f"{function.get('name')}({arguments})"
