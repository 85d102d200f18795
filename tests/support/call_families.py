"""How each family of models writes its reasoning, its answer and its tool calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    template: str  # a file among llama.cpp's
    end: str  # the token that ends a reply
    special: str = ""  # its other control tokens, with spaces between them
    ordinary: str = ""  # the markers that are tokens too, but not control tokens
    reasoning: str = ""  # with a gap for the thought; empty if it doesn't reason
    opened: str = ""  # the start of `reasoning` that the prompt already holds
    answer: str = "{}"
    preamble: str = "{}"  # text before a call
    calls: Callable[[list], str]  # takes pairs of a name and its arguments
    most_calls: int = 2

    def reply(self, thought="", text="", calls=()):
        """What the model writes after its prompt."""
        reply = self.reasoning.format(thought).removeprefix(self.opened)
        if not calls:
            return reply + self.answer.format(text)
        return reply + (self.preamble.format(text) if text else "") + self.calls(calls)


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else _dumps(value)


def _each(write, between=""):
    return lambda calls: between.join(write(name, arguments) for name, arguments in calls)


def _json_list(calls):
    return _dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


def _json_in_tags(name, arguments):
    return f"<tool_call>\n{_dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def _qwen(name, arguments):
    tags = "".join(f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def _glm(gap):
    def write(name, arguments):
        tags = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{_bare(v)}</arg_value>{gap}" for k, v in arguments.items()]
        return f"<tool_call>{name}{gap}{''.join(tags)}</tool_call>"

    return _each(write, gap)


def _gemma_value(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return _dumps(value)


def _gemma(name, arguments):
    return f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>"


def _harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{_dumps(arguments)}<|call|>"


def _mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{_dumps(arguments)}"


def _mistral_with_ids(calls):
    numbered = [(f"{name}[CALL_ID]abcdefgh{number}", arguments) for number, (name, arguments) in enumerate(calls)]
    return _each(_mistral)(numbered)


def _mistral_list(calls):
    listed = [{"name": name, "arguments": arguments, "id": "abcdefghi"} for name, arguments in calls]
    return f"[TOOL_CALLS]{_dumps(listed)}"


def _pythonic(calls):
    def write(name, arguments):
        return f"{name}({', '.join(f'{key}={_dumps(value)}' for key, value in arguments.items())})"

    return f"<|tool_call_start|>[{_each(write, ', ')(calls)}]<|tool_call_end|>"


def _minimax(calls):
    def write(name, arguments):
        tags = "".join(f'<parameter name="{key}">{_bare(value)}</parameter>\n' for key, value in arguments.items())
        return f'<invoke name="{name}">\n{tags}</invoke>\n'

    return f"<minimax:tool_call>\n{_each(write)(calls)}</minimax:tool_call>"


_QWEN = {
    "end": "<|im_end|>",
    "special": "<|im_start|>",
    "ordinary": "<think> </think> <tool_call> </tool_call>",
    "preamble": "{}\n\n",
}
_GLM = {
    "end": "<|user|>",
    "special": "<|assistant|>",
    "ordinary": "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
}
_MISTRAL = {"end": "</s>", "special": "[INST] [/INST] [TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]"}
_LFM = {"end": "<|im_end|>", "special": "<|im_start|> <|tool_call_start|> <|tool_call_end|>", "calls": _pythonic}

FAMILIES = {
    "qwen3.5": Family(
        template="Qwen3.5-4B",
        reasoning="<think>\n{}\n</think>\n\n",
        opened="<think>\n",
        calls=_each(_qwen, "\n"),
        **_QWEN,
    ),
    "qwen3": Family(
        template="Qwen-Qwen3-0.6B", reasoning="<think>\n{}\n</think>\n\n", calls=_each(_json_in_tags, "\n"), **_QWEN
    ),
    "nemotron-3": Family(
        template="NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        reasoning="<think>\n{}\n</think>\n",
        opened="<think>\n",
        calls=_each(_qwen, "\n"),
        **_QWEN,
    ),
    "nemotron-2": Family(
        template="NVIDIA-Nemotron-Nano-v2",
        end="<SPECIAL_12>",
        special="<SPECIAL_10> <SPECIAL_11>",
        ordinary="<think> </think>",
        reasoning="<think>\n{}\n</think>\n\n",
        opened="<think>\n",
        preamble="{}\n",
        calls=lambda calls: f"<TOOLCALL>{_json_list(calls)}</TOOLCALL>",
    ),
    # llama.cpp has no template of Gemma 3. Like Gemma 2's, it knows no tools, so Hostler teaches it.
    "gemma-3": Family(
        template="google-gemma-2-2b-it",
        end="<end_of_turn>",
        special="<start_of_turn>",
        preamble="{}\n",
        calls=_each(_json_in_tags, "\n"),
    ),
    "gemma-4": Family(
        template="google-gemma-4-31B-it",
        end="<turn|>",
        special="<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response>",
        ordinary='<|"|>',
        reasoning="<|channel>thought\n{}\n<channel|>",
        calls=lambda calls: _each(_gemma)(calls) + "<|tool_response>",
    ),
    "gpt-oss": Family(
        template="openai-gpt-oss-120b",
        end="<|return|>",
        special="<|start|> <|end|> <|channel|> <|constrain|> <|message|> <|call|>",
        reasoning="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        preamble="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        calls=_each(_harmony),
        most_calls=1,
    ),
    "mistral-small": Family(template="Mistral-Small-3.2-24B-Instruct-2506", calls=_mistral_with_ids, **_MISTRAL),
    "ministral": Family(
        template="mistralai-Ministral-3-14B-Reasoning-2512",
        reasoning="[THINK]{}[/THINK]",
        calls=_each(_mistral),
        **_MISTRAL,
    ),
    "devstral": Family(template="unsloth-mistral-Devstral-Small-2507", calls=_each(_mistral), **_MISTRAL),
    "mistral-nemo": Family(
        template="mistralai-Mistral-Nemo-Instruct-2407",
        calls=_mistral_list,
        **_MISTRAL,
    ),
    "glm-4.6": Family(
        template="GLM-4.6", reasoning="\n<think>{}</think>\n", preamble="{}\n", calls=_glm(gap="\n"), **_GLM
    ),
    "glm-4.7": Family(
        template="GLM-4.7-Flash", reasoning="<think>{}</think>", opened="<think>", calls=_glm(gap=""), **_GLM
    ),
    "lfm2": Family(template="LFM2-8B-A1B", **_LFM),
    "lfm2.5": Family(template="LFM2.5-8B-A1B", ordinary="<think> </think>", reasoning="<think>{}</think>", **_LFM),
    "llama-3.1": Family(
        template="meta-llama-Llama-3.1-8B-Instruct",
        end="<|eot_id|>",
        special="<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
        calls=_each(lambda name, arguments: _dumps({"name": name, "parameters": arguments}), "; "),
        most_calls=1,
    ),
}

# Hostler leaves this one to mlx-lm's own parser.
MINIMAX = Family(
    template="MiniMax-M2",
    end="[e~[",
    ordinary="<think> </think> <minimax:tool_call> </minimax:tool_call>",
    reasoning="<think>\n{}\n</think>\n\n",
    opened="<think>\n",
    calls=_minimax,
)
RECITED = {**FAMILIES, "minimax": MINIMAX}

# The keys are in the order of the alphabet, as Gemma 4 writes them.
_PROPERTIES = {
    "-n": {"type": "boolean"},
    "code": {"type": "string"},
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "from": {"type": "string"},
    "options": {"type": "object", "properties": {"tags": {"type": "array", "items": {"type": "string"}}}},
    "ratio": {"type": "number"},
}
_CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}
    for name, parameters in {
        "edit-file": {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)},
        "weather": _CITY,
        "clock": {"type": "object", "properties": {}},
    }.items()
]

EDIT = (
    "edit-file",
    {
        "-n": True,
        "code": "  if a < b: print(\"{é}\", '\\n')\n  ]",
        "count": 3,
        "from": "12",
        "options": {"tags": ["a", "null"]},
        "ratio": 0.5,
    },
)
WEATHER = ("weather", {"city": "Rome"})
CLOCK = ("clock", {})
