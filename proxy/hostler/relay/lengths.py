"""Refuses a prompt that is far too long before an engine tokenises all of it, which takes much time and memory.

One that can't possibly fit is known by its characters, and loads no model. One that only looks too long is counted in
pieces by its worker. Any other is left to the engine.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from hostler_backends.protocol.attachments import full_length
from hostler_backends.protocol.engine_api import MOST_CHARACTERS_PER_TOKEN, USUAL_CHARACTERS_PER_TOKEN
from hostler_backends.protocol.request import Kind, Request

from ..errors import HostlerError, Retry
from ..fleet import Worker
from ..offload import offload
from ..upstream.activity import BYTES_PER_TOKEN
from ..variants import Variant

_BESIDE_PROMPT = ("suffix", "input_extra")
_LEAST_BYTES_TO_COUNT = 2**16
_COUNT_TOLERANCE = 1.01  # A count in pieces may be a little high.


async def long_enough(variants: list[Variant], request: Request) -> list[Variant]:
    """Returns the variants that may have room for the prompt, or raises the error that makes an agent compact."""
    if request.truncates and request.kind is not Kind.CHAT:
        return variants
    # The `context` of a command or a server only informs routing, so only an engine's counts here.
    contexts = [variant.context for variant in variants if variant.info and variant.context]
    if not contexts or (request.size <= min(contexts) * MOST_CHARACTERS_PER_TOKEN and not request.attachments):
        return variants
    characters = await offload(request.size, _longest_prompt, request)
    least_tokens = characters // MOST_CHARACTERS_PER_TOKEN
    fitting = [variant for variant in variants if not variant.info or least_tokens <= (variant.context or 0)]
    if fitting:
        return fitting
    context = max(contexts)
    tokens = round(characters / BYTES_PER_TOKEN)
    message = (
        f"The prompt is too long for {variants[0].model}. It has about {tokens} tokens, in {characters:,} characters, "
        f"and the context holds {context} tokens. "
        "Shorten it, or raise the variant's `context`."
    )
    raise HostlerError(400, "context_length_exceeded", message, sizes=(tokens, context))


async def check_length(worker: Worker, request: Request) -> None:
    """Raises if an engine's count shows a long prompt not to fit. A variant with more context may still take it."""
    context = worker.variant.context
    if not (worker.variant.info and context):
        return
    if request.size <= max(context * USUAL_CHARACTERS_PER_TOKEN, _LEAST_BYTES_TO_COUNT):
        return
    tokens = await worker.upstream.count_tokens(request, context)
    if tokens and tokens > context * _COUNT_TOLERANCE:
        sizes = f"It has about {tokens} tokens, and the context holds {context} tokens."
        message = f"The prompt is too long for {worker.id}. {sizes} Shorten it, or raise the variant's `context`."
        raise HostlerError(400, "context_length_exceeded", message, retry=Retry.LARGER, sizes=(tokens, context))


def _longest_prompt(request: Request) -> int:
    """Returns the characters of a chat, or of the longest of a request's prompts, inputs or documents."""
    if request.kind in (Kind.CHAT, Kind.TEMPLATE):
        return sum(full_length(text) for message in request.messages for text in _texts_of(message))
    if request.kind is Kind.COMPLETION:
        return _longest_text(request.prompt) + sum(len(request.other.get(name, b"")) for name in _BESIDE_PROMPT)
    fields = [request.other[name] for name in ("input", "query", "documents", "content") if name in request.other]
    return max((_longest_text(msgspec.json.decode(field)) for field in fields), default=0)


def _longest_text(value: Any) -> int:
    values = value if isinstance(value, list) else [value]
    return max((full_length(each) for each in values if isinstance(each, str)), default=0)


def _texts_of(message: dict[str, Any]) -> Iterator[str]:
    """Yields the texts of a message that every template shows. Many leave earlier reasoning out."""
    content = message.get("content")
    if isinstance(content, list):
        yield from (part["text"] for part in content if part["type"] == "text")
    elif isinstance(content, str):
        yield content.rpartition("</think>")[2] if message["role"] == "assistant" else content
