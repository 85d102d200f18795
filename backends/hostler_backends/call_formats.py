"""Tells from a chat template in which format a model writes its tool calls.

The proxy asks in order to list a model's abilities, and our workers ask in order to choose a parser, so the two agree.
mlx-lm has a test of its own, but the proxy imports no engine, and that test misses gpt-oss, Llama 3 and Nemotron 2.
"""

from enum import Enum, auto


class CallFormat(Enum):
    """One way of writing tool calls. workers/call_syntax.py has an example of each."""

    JSON = auto()
    QWEN = auto()
    GLM = auto()
    GEMMA = auto()
    HARMONY = auto()
    MISTRAL = auto()
    MISTRAL_LIST = auto()
    NEMOTRON = auto()
    PYTHONIC = auto()
    LLAMA = auto()
    MLX_LM = auto()  # Any of the formats that only mlx-lm has a parser for.


# The first row whose signs are all in the template decides.
_SIGNS = (
    (CallFormat.JSON, ["To call one, write:"]),  # Hostler has taught the template, whatever else it mentions.
    (None, ["<ifm|tool_call>"]),  # It has the signs of MiniCPM5 too.
    (CallFormat.MLX_LM, ["<minimax:tool_call>"]),
    (CallFormat.MLX_LM, ["<start_function_call>"]),
    (CallFormat.MLX_LM, ["<longcat_tool_call>"]),
    (CallFormat.MLX_LM, ["<|tool_calls_section_begin|>"]),
    (CallFormat.MLX_LM, ['<function name="', '<param name="']),
    (CallFormat.MLX_LM, ["<atem:function_calls>"]),
    (CallFormat.MLX_LM, ["<|open|>", "<|sep|>", "<|end_of_msg|>"]),
    (CallFormat.GEMMA, ["<|tool_call>", "<tool_call|>"]),
    (CallFormat.HARMONY, ["<|channel|>", "<|call|>", "functions."]),
    (CallFormat.MISTRAL, ["[TOOL_CALLS]", "[ARGS]"]),
    (CallFormat.MISTRAL_LIST, ["[TOOL_CALLS]"]),
    (CallFormat.NEMOTRON, ["<TOOLCALL>"]),
    (CallFormat.PYTHONIC, ["<|tool_call_start|>"]),
    (CallFormat.PYTHONIC, ["<|im_start|>", "List of tools: "]),  # Some of LFM2's templates never show a call.
    (CallFormat.GLM, ["<tool_call>", "<arg_key>"]),
    (CallFormat.QWEN, ["<tool_call>", "<function=", "<parameter="]),
    (None, ["<tool_calls>"]),  # Apriel's template mentions the singular too.
    (CallFormat.JSON, ["<tool_call>", '"arguments"']),
    (CallFormat.JSON, ["<tool_call>", '\\"arguments\\"']),
    (CallFormat.LLAMA, ["<|start_header_id|>", '{"name": function name, "parameters":']),
)


def call_format_of(template: str) -> CallFormat | None:
    """The format of the calls that a template asks for, or None if neither of our workers knows it."""
    for call_format, signs in _SIGNS:
        if all(sign in template for sign in signs):
            return call_format
    return None
