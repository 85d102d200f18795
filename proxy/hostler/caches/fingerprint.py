"""Prompt fingerprints, which tell how much of their start two prompts share, without the text or a tokenizer.

A prompt is cut into blocks, and the fingerprint has the checksum of everything up to the end of each block. Two prompts
that have the same checksum at one block are the same up to there. A block never spans two messages, so a chat and its
next turn are cut in the same places. A collision costs only a prefill that could have been avoided.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any
from zlib import crc32

import msgspec

from hostler_backends.engines.cache_layout import Rewind
from hostler_backends.protocol.request import Json, Kind, Request

from ..upstream.activity import BYTES_PER_TOKEN, IMAGE_TOKENS

_LEAST_BLOCK = 256  # In bytes. Later blocks are a sixteenth of all that came before, so that there are few.
_LEAST_SHARE_BEFORE_EDIT = 0.75
_IMAGE_BYTES = int(IMAGE_TOKENS * BYTES_PER_TOKEN)


class PromptFingerprint(msgspec.Struct, frozen=True):
    """The fingerprint of one prompt. The one without blocks stands for no prompt."""

    block_ends: tuple[int, ...] = ()  # The bytes from the start of the prompt to the end of each block.
    checksums: tuple[int, ...] = ()
    identifying_blocks: int = 0  # How many blocks a later prompt must share with it to be the same conversation.
    # The rest is known only of a chat. Places are in bytes from the start.
    tools_end: int = 0
    first_user_start: int = 0
    last_user_start: int = 0
    has_reply: bool = False  # An assistant's message comes before the last message.
    is_first_user_turn: bool = False  # None comes before the last user message.

    def __post_init__(self) -> None:
        # A fingerprint may come from a damaged file.
        if not 0 <= self.identifying_blocks <= len(self.checksums) == len(self.block_ends):
            raise ValueError("its blocks don't add up")

    @classmethod
    def of(cls, request: Request) -> "PromptFingerprint":
        """Fingerprints a chat's tools and messages, or a text completion's prompt."""
        parts = _parts(request)
        *earlier_parts, last_part = parts
        blocks = _cut_into_blocks(earlier_parts, size=0)
        blocks_before_last_part = len(blocks)
        blocks += _cut_into_blocks([last_part], size=sum(map(len, earlier_parts)))
        block_ends = tuple(accumulate(map(len, blocks)))
        checksums = []
        checksum = 0
        for block in blocks:
            checksum = crc32(block, checksum)
            checksums.append(checksum)
        if request.kind is not Kind.CHAT:
            # A longer text differs in what was its last block.
            return cls(block_ends, tuple(checksums), identifying_blocks=max(len(blocks) - 1, 1))

        roles = [message["role"] for message in request.messages]
        starts = _message_starts(parts, has_tools=bool(request.tools))
        users = [index for index, role in enumerate(roles) if role == "user"] or [0]
        has_reply = "assistant" in roles[:-1]
        # Clients edit and resend their last message, so a short one may differ. That holds only once there has been a
        # reply, because until then all that comes before it may be a system prompt that other conversations have too.
        may_be_edited = has_reply and starts[-2] >= block_ends[-1] * _LEAST_SHARE_BEFORE_EDIT
        return cls(
            block_ends,
            tuple(checksums),
            identifying_blocks=blocks_before_last_part if may_be_edited else len(blocks),
            tools_end=starts[0],
            first_user_start=starts[users[0]],
            last_user_start=starts[users[-1]],
            has_reply=has_reply,
            is_first_user_turn="assistant" not in roles[: users[-1]],
        )

    @property
    def size(self) -> int:
        """The prompt's bytes."""
        return self.block_ends[-1] if self.block_ends else 0

    @property
    def first_block(self) -> int | None:
        """The first block's checksum. Prompts that differ in it share nothing, so caches are indexed by it."""
        return self.checksums[0] if self.checksums else None

    def shared_bytes(self, other: "PromptFingerprint") -> int:
        """Returns the length of the start that both prompts have, rounded down to whole blocks."""
        blocks = range(min(len(self.checksums), len(other.checksums)))
        equal_blocks = bisect_left(blocks, True, key=lambda block: self.checksums[block] != other.checksums[block])
        return self.block_ends[equal_blocks - 1] if equal_blocks else 0

    def reusable_bytes(self, held: "PromptFingerprint", rewind: Rewind) -> int:
        """Returns how much of this prompt needn't be read by an engine that holds the other, and rewinds so far."""
        shared = self.shared_bytes(held)
        if rewind is Rewind.ANYWHERE:
            return shared
        # The engine holds a reply too, so the same prompt again needs a rewind, where a longer one may not.
        if shared == held.size and (self.size > shared or rewind >= Rewind.TO_END_OF_PROMPT):
            return shared
        if rewind >= Rewind.TO_LAST_USER_MESSAGE and shared >= held.last_user_start:
            return held.last_user_start
        if rewind >= Rewind.TO_SYSTEM_PROMPT and shared >= held.first_user_start:
            return held.first_user_start
        return 0

    def continues(self, earlier: "PromptFingerprint") -> bool:
        """Says whether this is a later turn of the other prompt's conversation, or the same turn again."""
        block = earlier.identifying_blocks - 1
        return 0 <= block < len(self.checksums) and self.checksums[block] == earlier.checksums[block]


def message_checksum(message: Json) -> int:
    return crc32(_message_bytes(message))


def message_at(request: Request, place: int) -> int:
    """Returns the index of the message that has this byte of a chat's fingerprint, or the count of its messages."""
    return bisect_right(_message_starts(_parts(request), has_tools=bool(request.tools)), place) - 1


def _message_starts(parts: list[bytes], has_tools: bool) -> list[int]:
    """Returns where each message starts, and then where the last one ends."""
    starts = list(accumulate(map(len, parts), initial=0))
    return starts[1:] if has_tools else starts


def _parts(request: Request) -> list[bytes]:
    """Returns a prompt's parts, in the order in which templates render them."""
    if request.kind is not Kind.CHAT:
        return [msgspec.json.encode(request.prompt)]
    messages = [_message_bytes(message) for message in request.messages]
    return [msgspec.json.encode(request.tools), *messages] if request.tools else messages


def _message_bytes(message: Json) -> bytes:
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        # Most of a long chat is plain messages, and their text needs no escaping here.
        return f"{message['role']}: {content}\n".encode()
    if isinstance(content, list):
        message = {**message, "content": [_stand_in(part) for part in content]}
    return msgspec.json.encode(message)


def _stand_in(part: Any) -> Any:
    """Returns what counts of a message's part. An image is told by its checksum, and is as long as its tokens."""
    if not isinstance(part, dict):
        return part
    if part.get("type") == "text":
        # Some clients move a `cache_control` from part to part with each turn.
        return part.get("text")
    return f"{crc32(msgspec.json.encode(part)):08x}".ljust(_IMAGE_BYTES)


def _cut_into_blocks(parts: list[bytes], size: int) -> list[bytes]:
    """Cuts parts of a prompt into blocks. `size` is the bytes that come before the first of them."""
    blocks = []
    for part in parts:
        start = 0
        rest = len(part)
        while rest > _LEAST_BLOCK and rest > size // 16:
            length = max(_LEAST_BLOCK, size // 16)
            blocks.append(part[start : start + length])
            start += length
            rest -= length
            size += length
        blocks.append(part[start:])
        size += rest
    return blocks
