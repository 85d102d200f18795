"""Prompt fingerprints, which tell how much of their start two prompts share, without the text or a tokenizer.

A prompt's JSON is cut into blocks, and the fingerprint has the checksum of everything up to the end of each block. Two
prompts that have the same checksum at one block are the same up to there. A block never spans two messages, so a chat
and its next turn are cut in the same places. A collision costs only a prefill that could have been avoided.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Protocol, TypeVar
from zlib import crc32

import msgspec

from hostler_backends.protocol.request import Kind, Request

_LEAST_BLOCK = 256  # In bytes. Later blocks are a sixteenth of all that came before, so that there are few.
_LEAST_SHARE_BEFORE_EDIT = 0.75


class _HasFingerprint(Protocol):
    @property
    def fingerprint(self) -> "PromptFingerprint": ...


_Holder = TypeVar("_Holder", bound=_HasFingerprint)


class PromptFingerprint(msgspec.Struct, frozen=True, dict=True):
    """The fingerprint of one prompt. The one without blocks stands for no prompt."""

    block_ends: tuple[int, ...] = ()  # The bytes from the start of the prompt to the end of each block.
    checksums: tuple[int, ...] = ()
    identity: int | None = None  # The checksum that a later prompt must also have to be the same conversation.

    @classmethod
    def of(cls, request: Request) -> "PromptFingerprint":
        """Fingerprints a chat's tools and messages, or a text completion's prompt."""
        parts: Sequence[object] = request.messages if request.kind is Kind.CHAT else [request.prompt]
        if request.tools:
            parts = [request.tools, *parts]
        block_ends: list[int] = []
        checksums = []
        size = 0
        checksum = 0
        blocks_before_last_part = 0
        for part in parts:
            blocks_before_last_part = len(block_ends)
            encoded = msgspec.json.encode(part)
            start = 0
            while start < len(encoded):
                block = encoded[start : start + max(_LEAST_BLOCK, size // 16)]
                start += len(block)
                size += len(block)
                checksum = crc32(block, checksum)
                block_ends.append(size)
                checksums.append(checksum)
        blocks = _identifying_blocks(request, block_ends, blocks_before_last_part)
        return cls(tuple(block_ends), tuple(checksums), identity=checksums[blocks - 1])

    @cached_property
    def size(self) -> int:
        """The prompt's bytes."""
        return self.block_ends[-1] if self.block_ends else 0

    def shared_bytes(self, other: "PromptFingerprint") -> int:
        """Returns the length of the start that both prompts have, rounded down to whole blocks."""
        blocks = range(min(len(self.checksums), len(other.checksums)))
        equal_blocks = bisect_left(blocks, True, key=lambda block: self.checksums[block] != other.checksums[block])
        return self.block_ends[equal_blocks - 1] if equal_blocks else 0

    def sharing(self, holders: Iterable[_Holder], least_bytes: int) -> list[_Holder]:
        """Returns the holders whose prompts share at least so many bytes with this one."""
        block = bisect_left(self.block_ends, least_bytes)
        if block == len(self.checksums):
            return []
        wanted = self.checksums[block : block + 1]
        return [holder for holder in holders if holder.fingerprint.checksums[block : block + 1] == wanted]

    def continuing(self, holders: Iterable[_Holder]) -> list[_Holder]:
        """Returns the holders whose prompts are earlier turns of this one's conversation."""
        checksums = set(self.checksums)
        return [holder for holder in holders if holder.fingerprint.identity in checksums]


def _identifying_blocks(request: Request, block_ends: list[int], blocks_before_last_part: int) -> int:
    """Returns how many of a prompt's blocks a later one must share to count as the same conversation."""
    if request.kind is not Kind.CHAT:
        # A longer text differs in what was its last block.
        return max(len(block_ends) - 1, 1)
    # Clients edit and resend their last message, so a short one may differ. That holds only once there has been a
    # reply, because until then all that comes before it may be a system prompt that other conversations have too.
    has_reply = any(message["role"] == "assistant" for message in request.messages[:-1])
    if has_reply and block_ends[blocks_before_last_part - 1] >= block_ends[-1] * _LEAST_SHARE_BEFORE_EDIT:
        return blocks_before_last_part
    return len(block_ends)
