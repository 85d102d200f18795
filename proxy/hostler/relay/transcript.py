"""Resuming a broken stream: a record of what the client has been sent, and the request for the rest."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.chunks import Choice, Chunk, Members, RunningCounts, read_counts
from hostler_backends.protocol.request import Json, Kind, Request, Resumed

from ..variants import Variant
from .splice import Splice


class Transcript:
    """The text of one streamed reply so far, from which another worker can go on."""

    def __init__(self, request: Request, variant: Variant) -> None:
        """`variant` is the one that begins the reply."""
        self._request = request
        self._variant = variant
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._has_other_output = False  # Such as a tool call or a refusal.
        self._has_finish_reason = False
        self._first_chunk: Members = {}
        self._first_counts = RunningCounts()  # The first worker's, which alone had the client's own prompt.
        self._earlier_tokens = 0  # The tokens that the workers before the current one wrote.
        self._running_counts: Raw | None = None  # The current worker's latest.
        self._uncounted_chunks = 0  # Its chunks of output since then. Each is taken for one token.

    def record(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.text:
                self._content.append(chunk.text)
            else:
                for choice in chunk.choices:
                    self._record_choice(choice)
            if chunk.running_counts:
                self._running_counts = chunk.running_counts
                self._uncounted_chunks = 0
            elif chunk.has_output:
                self._uncounted_chunks += 1
            if not self._first_chunk and chunk.choices:
                self._first_chunk = chunk.members

    def _record_choice(self, choice: Choice) -> None:
        if choice.finish_reason:
            self._has_finish_reason = True
        if choice.text:
            self._content.append(choice.text)
            return
        delta = choice.delta
        if delta is None:
            return
        if delta.content:
            self._content.append(delta.content)
        if delta.reasoning_content:
            self._reasoning.append(delta.reasoning_content)
        if delta.tool_calls or delta.function_call or delta.refusal:
            self._has_other_output = True

    @property
    def has_text(self) -> bool:
        return bool(self._content or self._reasoning)

    @property
    def is_whole(self) -> bool:
        """Whether the reply has ended, so that at most its usage is missing."""
        return self._has_finish_reason and Ability.CHOICES not in self._request.needs

    @property
    def obstacle(self) -> str | None:
        """Why it would be unsound to resume, if it would. It completes "the reply can't be resumed, because ..."."""
        is_all_text = all(isinstance(text, str) for text in (*self._content, *self._reasoning))
        if self._has_other_output or not is_all_text:
            return "it had begun a tool call, or other output that is not plain text"
        return obstacle_of(self._request, self._variant)

    def resume_candidates(self, variants: Sequence[Variant], has_selector: bool) -> list[Variant]:
        """Returns those of the variants that may finish the reply. `has_selector` is for a name like `model:mlx`."""
        began_on = self._variant
        if has_selector or began_on.settings.resume != "any_variant":
            # If a reload has changed the variant's settings meanwhile, its successor stands in for it.
            unchanged = [variant for variant in variants if variant.runs_like(began_on)]
            variants = unchanged or [variant for variant in variants if variant.succeeds(began_on)]
        is_still_reasoning = self._reasoning and not self._content
        needed = Ability.CONTINUE_REASONING if is_still_reasoning else Ability.CONTINUE
        return [variant for variant in variants if needed in variant.adapter.abilities]

    def resume(self, request: Request) -> tuple[Request, Splice]:
        """Turns to the next worker. It returns the request for the rest, and what joins that reply to this one."""
        counts = read_counts(self._running_counts)
        if not self._earlier_tokens:
            self._first_counts = counts
        self._earlier_tokens += counts.generated + self._uncounted_chunks
        self._running_counts = None
        self._uncounted_chunks = 0

        written = self._earlier_tokens
        texts = {"reasoning_content": "".join(self._reasoning), "content": "".join(self._content)}
        rest = replace(
            request,
            max_tokens=_remaining(request.max_tokens, written),
            max_completion_tokens=_remaining(request.max_completion_tokens, written),
        )
        if request.kind is Kind.CHAT:
            messages, texts = _with_reply_begun(request.messages, texts)
            rest = replace(rest, messages=messages, resumed=Resumed(texts, written))
        else:
            rest = replace(rest, prompt=f"{request.prompt}{texts['content']}")
        at_limit = request.token_limit is not None and request.token_limit <= written
        return rest, Splice(self._first_chunk, self._first_counts, written, at_limit)


def obstacle_of(request: Request, variant: Variant) -> str | None:
    """Returns why no reply to this request can be resumed, whatever it has said so far, if none can."""
    if variant.settings.resume == "never":
        return "`resume` is never"
    if Ability.CHOICES in request.needs:
        return "it has several choices"
    if request.constrained:
        return "its output is constrained"
    if Ability.ECHO in request.needs or not isinstance(request.prompt, str | None):
        return "its prompt is not one plain text"
    return None


def _remaining(limit: int | None, written: int) -> int | None:
    """Returns what is left of a token limit. No worker takes 0."""
    return None if limit is None else max(limit - written, 1)


def _with_reply_begun(messages: Sequence[Json], texts: dict[str, str]) -> tuple[list[Json], dict[str, str]]:
    """Ends a chat with the start of its reply. It returns the messages, and the texts of that last one."""
    start = len(messages)
    while start and messages[start - 1]["role"] == "assistant" and not messages[start - 1].get("tool_calls"):
        # The client began the reply itself, and the worker went on from there.
        start -= 1
    begun = list(messages[start:])
    texts = {name: _begun_text(begun, name) + text for name, text in texts.items()}
    reply = {"role": "assistant", "content": texts["content"]}
    if texts["content"]:
        # The template writes its own line break after finished reasoning.
        texts["reasoning_content"] = texts["reasoning_content"].rstrip("\n")
    if texts["reasoning_content"]:
        reply["reasoning_content"] = texts["reasoning_content"]
    return [*messages[:start], reply], texts


def _begun_text(begun: list[Json], name: str) -> str:
    """Returns one field of the messages that began a reply, joined as the history normaliser joins them."""
    texts = [_text_of(message.get(name)) for message in begun]
    return "\n\n".join(text for text in texts if text)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content if isinstance(content, str) else ""
