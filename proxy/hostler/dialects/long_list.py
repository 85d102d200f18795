"""A JSON list that may be hundreds of megabytes long, such as the vectors of an embeddings reply."""

from collections.abc import Sequence

from msgspec import Raw
from msgspec.json import encode

from hostler_backends.protocol.request import Json


class LongList:
    """It is encoded batch by batch, and then joined. Unlike encoding, joining lets the event loop run meanwhile."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0

    def extend(self, items: Sequence[Raw]) -> int:
        """Adds items, and returns the bytes of all so far."""
        if items:
            piece = b",".join(items)
            self._pieces += [b",", piece] if self._pieces else [piece]
            self._size += len(piece)
        return self._size

    def within(self, members: Json, name: str) -> bytes:
        """Returns a JSON object with these members, and this list as the one of that name."""
        others = encode({key: value for key, value in members.items() if key != name})
        return b"".join([others.removesuffix(b"}"), b",", encode(name), b":[", *self._pieces, b"]}"])
