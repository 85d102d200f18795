"""A prompt's fingerprint, from which the length of a shared prefix can be told without its text or its tokens."""

from bisect import bisect_left
from zlib import crc32

import msgspec

from hostler_backends.protocol.request import Request

_PIECE = 256  # bytes; a long prompt has longer ones
_MOST = 0.75


class Trail(msgspec.Struct, frozen=True, gc=False):
    """Running checksums, at each message's end and at steps inside it. A collision costs only a cold prefill."""

    ends: tuple[int, ...] = ()  # bytes so far
    sums: tuple[int, ...] = ()
    gist: int = 0  # how many of them a request must share to be the same conversation

    @classmethod
    def of(cls, request: Request) -> "Trail":
        messages = request.messages
        ends: list[int] = []
        sums: list[int] = []
        size = checksum = before_last = 0
        for whole in (request.tools or "", *(messages or (request.prompt,))):
            before_last = len(ends)
            data = memoryview(msgspec.json.encode(whole))
            while data:
                step = max(_PIECE, size // 16)
                piece, data = data[:step], data[step:]
                size, checksum = size + len(piece), crc32(piece, checksum)
                ends.append(size)
                sums.append(checksum)
        if not messages:
            return cls(tuple(ends), tuple(sums), max(len(ends) - 1, 2))  # a text grows inside its last piece
        # Clients edit their last message. But before any reply, what comes ahead of it is what all conversations share.
        answered = any(message["role"] == "assistant" for message in reversed(messages[:-1]))
        may_differ = answered and ends[before_last - 1] >= size * _MOST
        return cls(tuple(ends), tuple(sums), before_last if may_differ else len(ends))

    @property
    def size(self) -> int:
        return self.ends[-1] if self.ends else 0

    def shared(self, other: "Trail") -> int:
        """Bytes, rounded down."""
        common = range(min(len(self.sums), len(other.sums)))
        agreeing = bisect_left(common, True, key=lambda at: self.sums[at] != other.sums[at])
        return self.ends[agreeing - 1] if agreeing else 0

    def follows(self, earlier: "Trail") -> bool:
        at = earlier.gist - 1
        return 0 <= at < min(len(self.sums), len(earlier.sums)) and self.sums[at] == earlier.sums[at]
