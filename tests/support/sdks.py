"""The official SDKs, as strict as they can be."""

import json

import anthropic
import ollama
import openai

WEATHER = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells the weather", "parameters": WEATHER}},
    {
        "type": "function",
        "function": {
            "name": "clock",
            "description": "Tells the time",
            "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
        },
    },
]
STRICT = {"max_retries": 0, "_strict_response_validation": True}


def for_openai(hostler, key="-"):
    return openai.OpenAI(base_url=f"{hostler.url}/v1", api_key=key, **STRICT)


def for_anthropic(hostler, key="-"):
    return anthropic.Anthropic(base_url=hostler.url, api_key=key, **STRICT)


def for_ollama(hostler):
    return ollama.Client(hostler.url, trust_env=False)


def played(*deltas, finish="stop", **choice):
    """A scripted worker's `raw`: these deltas, then the finish reason and usage."""
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish, **choice}]
    usage = {"prompt_tokens": 7, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 2}}
    events = [*({"choices": [{"index": 0, **each}]} for each in choices), {"choices": [], "usage": usage}]
    return [*(f"data: {json.dumps(event)}\n\n" for event in events), "data: [DONE]\n\n"]


def calling(name, arguments, index=0):
    """A delta that holds a tool call, or a piece of one."""
    return {"tool_calls": [{"index": index, "id": f"id{index}", "function": {"name": name, "arguments": arguments}}]}
