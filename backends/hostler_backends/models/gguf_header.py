"""Reads a GGUF file's header in bounded time and memory.

The `gguf` package builds every vocabulary entry, which takes seconds. This reader steps over long arrays.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .info import MAX_LAYERS, ModelError

MAGIC = b"GGUF"

# type id: name, values in a block, bytes in a block
TENSOR_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 40), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")

# Each limit is several times what the largest real models need.
_MAX_KEYS = 2048
_MAX_TENSORS = 65_536
_MAX_STRINGS = 4_000_000
_MAX_KEPT_TEXT = 1024
_MAX_KEPT_TEMPLATE = 100_000
_WINDOW = 256 * 1024
_EDGE = 256

# Many models share a vocabulary. From its count and first bytes, to its size and the bytes around its end.
known_vocabularies: dict[tuple[int, bytes], tuple[int, bytes]] = {}


class Skipped(NamedTuple):
    """An array or a text that was too long to keep."""

    length: int


class Tensor(NamedTuple):
    name: str
    type: str
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    tensors: list[Tensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb", buffering=0) as file:
            return _Reader(file).header()
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except _Damaged as error:
        raise ModelError(f"{path} {error}") from None


class _Damaged(Exception):
    def __init__(self, problem: str, fix: str = "Download it again.") -> None:
        super().__init__(f"{problem}. {fix}")


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._window = b""
        self._start = 0  # where the window begins in the file
        self._at = 0  # position in the window; past its end after a skip
        self._strings_left = _MAX_STRINGS

    def header(self) -> Header:
        if self._size < len(MAGIC) or self._take(len(MAGIC)) != MAGIC:
            raise _Damaged("is not a GGUF file", "Name a GGUF file, or the folder of an MLX model.")
        (version,) = self._unpack("I")
        if version not in (2, 3):
            raise _Damaged(f"has GGUF version {version}", "Use a little-endian file of version 2 or 3.")
        tensors, keys = self._count("tensors", _MAX_TENSORS), self._count("metadata keys", _MAX_KEYS)
        metadata = dict(self._entry() for _ in range(keys))
        entries = [self._tensor_entry() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise _Damaged("is corrupt: its alignment is not a positive number")
        data_start = -(-(self._start + self._at) // alignment) * alignment
        return Header(metadata, self._tensors(entries, data_start))

    def _tensors(self, entries: list[tuple[int, str, int, int]], data_start: int) -> list[Tensor]:
        tensors = []
        end = self._size - data_start
        for offset, name, kind, parameters in sorted(entries, reverse=True):
            if kind in TENSOR_TYPES:
                label, block, block_bytes = TENSOR_TYPES[kind]
                size = parameters // block * block_bytes
            else:  # a type newer than this table still fills the gap up to the next tensor
                label, size = f"type {kind}", max(end - offset, 1)
            if data_start + offset + size > self._size:
                needed = data_start + offset + size
                raise _Damaged(f"is cut short: it has {self._size:,} bytes and its tensors need {needed:,}")
            tensors.append(Tensor(name, label, parameters, size))
            end = offset
        return tensors[::-1]

    def _tensor_entry(self) -> tuple[int, str, int, int]:
        name = self._name()
        (rank,) = self._unpack("I")
        if rank > 4:
            raise _Damaged(f"is corrupt: it claims a tensor of {rank:,} dimensions")
        *dimensions, kind, offset = self._unpack(f"{rank}QIQ")
        return offset, name, kind, math.prod(dimensions)

    def _entry(self) -> tuple[str, object]:
        name, (kind,) = self._name(), self._unpack("I")
        return name, self._value(kind, _MAX_KEPT_TEMPLATE if name == "tokenizer.chat_template" else _MAX_KEPT_TEXT)

    def _value(self, kind: int, longest_text: int) -> object:
        if kind == _STRING:
            length = self._count("bytes in one text", self._size)
            if length <= longest_text:
                return self._take(length).decode(errors="replace")
            self._skip(length)
            return Skipped(length)
        if kind == _ARRAY:
            return self._array()
        return self._unpack(self._code(kind))[0]

    def _array(self) -> object:
        (kind,) = self._unpack("I")
        if kind == _STRING:
            length = self._count("texts in one array", self._strings_left)
            self._strings_left -= length
            (self._skip_vocabulary if length > 10_000 else self._skip_strings)(length)
            return Skipped(length)
        code = self._code(kind)
        length = self._count("numbers in one array", self._size)
        if length <= MAX_LAYERS // 8:  # only per-layer values matter, and real models have far fewer layers
            return self._unpack(f"{length}{code}")
        self._skip(length * struct.calcsize(code))
        return Skipped(length)

    def _skip_vocabulary(self, length: int) -> None:
        """Jumps over one that begins and ends exactly as another file's did, and is followed by the same key."""
        start = self._start + self._at
        key = length, os.pread(self._file.fileno(), _EDGE, start)
        size, edge = known_vocabularies.get(key, (0, None))
        if size and self._edge(start + size) == edge:
            return self._skip(size)
        self._skip_strings(length)
        if len(known_vocabularies) < 1000:
            known_vocabularies[key] = self._start + self._at - start, self._edge(self._start + self._at)
        return None

    def _edge(self, end: int) -> bytes:
        return os.pread(self._file.fileno(), _EDGE + 24, end - _EDGE)

    def _skip_strings(self, left: int) -> None:
        """The hot loop: a vocabulary and its merges are hundreds of thousands of strings."""
        read_length = _LENGTH.unpack_from
        while left:
            self._fill(8)
            window, at, last = self._window, self._at, len(self._window) - 8
            while left and at <= last:
                at += 8 + read_length(window, at)[0]
                left -= 1
            self._skip(at - self._at)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise _Damaged(f"is corrupt: it has a value of the unknown type {kind}")
        return _NUMBERS[kind]

    def _name(self) -> str:
        return self._take(self._count("bytes in one name", 256)).decode(errors="replace")

    def _count(self, what: str, limit: int) -> int:
        (value,) = self._unpack("Q")
        if value > limit:
            raise _Damaged(f"is corrupt or cut short: it claims {value:,} {what}")
        return value

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, length: int) -> bytes:
        self._fill(length)
        self._at += length
        return self._window[self._at - length : self._at]

    def _skip(self, length: int) -> None:
        self._at += length
        if self._start + self._at > self._size:
            raise _Damaged("is cut short: it ends inside its header")

    def _fill(self, length: int) -> None:
        if self._at + length > len(self._window):
            self._start, self._at = self._start + self._at, 0
            self._window = os.pread(self._file.fileno(), _WINDOW, self._start)
            if len(self._window) < length:
                raise _Damaged("is cut short: it ends inside its header")
