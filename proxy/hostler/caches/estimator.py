"""Estimates a prompt's tokens from its bytes, because Hostler has no tokenizer."""

from ..upstream.activity import BYTES_PER_TOKEN
from .fingerprint import PromptFingerprint
from .slots import Slot
from .store import Entry


class TokenEstimator:
    """Learns from one worker's finished requests how many tokens its model makes of a byte."""

    def __init__(self) -> None:
        self._tokens = 0
        self._bytes = 0

    def learn(self, prompt: PromptFingerprint, tokens: int) -> None:
        self._tokens += tokens
        self._bytes += prompt.size

    def tokens_in(self, size: int) -> int:
        tokens_per_byte = self._tokens / self._bytes if self._tokens else 1 / BYTES_PER_TOKEN
        return round(size * tokens_per_byte)

    def tokens_after(self, prompt: PromptFingerprint, known: Slot | Entry | None) -> int:
        """Estimates what a prompt adds to the start of it that is in a slot or a saved cache."""
        return self.tokens_in(max(prompt.size - (known.fingerprint.size if known else 0), 0))
