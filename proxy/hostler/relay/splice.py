"""Joins the reply to a resumed request onto the stream that broke, so that the client sees one reply."""

from hostler_backends.protocol.chunks import Chunk, Members, RunningCounts, choices_of, with_choices
from hostler_backends.protocol.request import Json
from hostler_backends.protocol.usage import cached_tokens, token_count, usage_of


class Splice:
    """Gives a later worker's chunks the first stream's id, and the usage that an unbroken reply would have had."""

    def __init__(self, first_chunk: Members, first_counts: RunningCounts, earlier_tokens: int, at_limit: bool) -> None:
        """With `at_limit`, the reply broke just as it met its token limit. The worker is then asked only for usage."""
        self._identity: Members = {name: first_chunk[name] for name in ("id", "created") if name in first_chunk}
        self._first_counts = first_counts
        self._earlier_tokens = earlier_tokens
        self._at_limit = at_limit

    def join(self, chunks: list[Chunk]) -> list[Chunk]:
        joined = []
        for chunk in chunks:
            choices = [self._join_choice(choice) for choice in choices_of(chunk)]
            new = with_choices(chunk, choices)
            new.members.update(self._identity)
            if chunk.usage:
                new.usage = self._whole_usage(chunk.usage)
            says_more = any(choice.get("finish_reason") or choice.get("logprobs") for choice in choices)
            # The client has had the chunk that only opens a stream.
            if new.has_output or new.usage or says_more:
                joined.append(new)
        return joined

    def _join_choice(self, choice: Json) -> Json:
        if self._at_limit:
            no_output: Json = {"delta": {}} if "delta" in choice else {"text": ""}
            finish_reason = "length" if choice.get("finish_reason") else None
            return {"index": 0, **no_output, "finish_reason": finish_reason}
        if choice.get("delta"):
            choice["delta"].pop("role", None)
        return choice

    def _whole_usage(self, usage: Json) -> Json:
        generated = self._earlier_tokens
        if not self._at_limit:
            generated += token_count(usage, "completion_tokens")
        if self._first_counts.prefilled:
            return usage_of(self._first_counts.prompt, self._first_counts.cached, generated)
        # The later worker's prompt also held the start of the reply.
        prompt = max(token_count(usage, "prompt_tokens") - self._earlier_tokens, 0)
        return usage_of(prompt, min(cached_tokens(usage), prompt), generated)
