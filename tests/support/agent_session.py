"""A coding agent's session, scaled to a context of 8,192 tokens, for the miniatures.

`play(ask, swap, crash)` counts the prompt tokens that each step had the engine read, beside the fewest that it could
have: those after the longest prefix that it shares with any earlier prompt.

    ask(messages, tools)    sends one greedy chat for a few tokens, and returns the prompt tokens that were read
    swap()                  has the model unloaded, as another model would
    crash()                 leaves the engine idle for a moment, and then kills it
"""

import json
import random
from copy import deepcopy
from dataclasses import dataclass

import jinja2

from hostler_backends.workers.forks import shared_length
from support.miniatures import VOCABULARY

CONTEXT = 8192
FAMILIES = {"full attention": "Llama-3.1-8B", "hybrid": "Qwen3.5-27B", "sliding window": "gemma-3-4b"}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file.", "parameters": PARAMETERS}}]
_WORDS = "the build failed on line of main while tests ran under load and one file was missing"


@dataclass
class Count:
    read: int = 0
    fewest: int = 0


def ratio(counts):
    return sum(count.read for count in counts.values()) / sum(count.fewest for count in counts.values())


def tokens_read(usage):
    return usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def prose(seed, size):
    return " ".join(random.Random(str(seed)).choices(_WORDS.split(), k=size))[:size].strip()


def start(system, task):
    return [{"role": "system", "content": system}, {"role": "user", "content": f"{task}: {prose(task, 80)}"}]


def tool_turn(number, size=330):
    function = {"name": "read", "arguments": json.dumps({"path": f"{number}.py"})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call["id"], "content": prose(number, size)}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, result]


def users_turn(text="Go on."):
    return [{"role": "assistant", "content": "Done."}, {"role": "user", "content": text}]


def prompt_of(messages, tools):
    """A chat's prompt, with one character for each token."""
    messages = deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    text = jinja2.Template(VOCABULARY.template).render(messages=messages, tools=tools, add_generation_prompt=True)
    for number, marker in enumerate(VOCABULARY.added):
        text = text.replace(marker, chr(0xE000 + number))
    return text


def play(ask, swap, crash):
    """Plays the session, and returns a Count for each kind of step."""
    prompts = [""]
    counts = {}

    def step(kind, messages, tools=TOOLS):
        prompt = prompt_of(messages, tools)
        count = counts.setdefault(kind, Count())
        count.read += ask(messages, tools)
        count.fewest += len(prompt) - max(shared_length(prompt, earlier) for earlier in prompts)
        prompts.append(prompt)

    def go_on(kind, messages):
        history.extend(messages)
        step(kind, history)

    system = prose("system", 2000)
    history = []
    go_on("first", start(system, "main"))
    for number in range(6):
        go_on("tool loop", tool_turn(number))
    swap()
    go_on("after a swap", tool_turn(6))
    go_on("user's turn", users_turn())
    for number in range(12):
        step("side requests", start(f"Helper {number}. {prose(number, 100)}", f"side {number}"), tools=None)
    go_on("after side requests", tool_turn(7))
    crash()
    go_on("after a crash", tool_turn(8))
    swap()
    step("new session", start(system, "another"))
    return counts
