"""Reads a GGUF file's header in bounded time and memory.

A GGUF file is laid out as follows. Numbers are little-endian, and a string is a u64 length and that many bytes.

    the magic "GGUF", a u32 version, a u64 count of tensors and a u64 count of metadata keys
    for each key:     its name, a u32 value type and the value
    for each tensor:  its name, a u32 rank, a u64 for each dimension, a u32 tensor type and a u64 offset into the data
    padding up to a multiple of `general.alignment`
    the tensors' data

A value is a number, a string or an array. An array is a u32 value type, a u64 count and the items.

Most of a header is the tokenizer: its vocabulary and its merges are arrays of hundreds of thousands of strings. The
`gguf` package builds every one of them, which takes seconds. Hostler needs only their count, so this reader skips them.
An array doesn't state its size in bytes, so skipping it still means hopping from one string's length to the next. That
loop takes most of the time. Many models share a vocabulary, so the reader remembers the size of each one that it has
been through, and jumps over it in the next file.

A file may be damaged or half downloaded, so every count is checked against a limit before it is used.
"""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .info import ModelError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

# Tensors are stored in blocks. For each tensor type: its name, the values in a block and the bytes in a block.
TENSOR_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 9: ("Q8_1", 32, 40), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}  # fmt: skip

# The types of metadata values. Each type of number is given with its code in the `struct` module.
_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_STRING_LENGTH = struct.Struct("<Q")

# A file that passes one of these limits is taken to be corrupt. Real models stay well within them.
_MAX_KEYS = 2048
_MAX_TENSORS = 65_536
_MAX_STRINGS = 4_000_000  # in all of a file's arrays together
_MAX_NAME_BYTES = 256
_MAX_RANK = 4

# A value that is longer than this is skipped.
_MAX_KEPT_STRING_BYTES = 1024
_MAX_KEPT_TEMPLATE_BYTES = 100_000
_MAX_KEPT_NUMBERS = 512  # the only arrays that Hostler reads hold one number for each layer

_BUFFER_BYTES = 256 * 1024  # it must hold the longest value that is kept

_VOCABULARY_STRINGS = 10_000  # an array of more strings than this is worth remembering
_MAX_KNOWN_VOCABULARIES = 1000
_SAMPLE_BYTES = 256  # how much of each end of a vocabulary is compared
_NEXT_KEY_BYTES = 24  # how much of what follows it is compared: the next key's length and the start of its name

# The vocabularies that have been skipped before. The key is the count of strings and the first bytes.
# The value is the size in bytes, and the bytes around the end.
known_vocabularies: dict[tuple[int, bytes], tuple[int, bytes]] = {}


class Skipped(NamedTuple):
    """Stands in the metadata for an array or a string that was not kept."""

    length: int  # an array's items, or a string's bytes


class Tensor(NamedTuple):
    """One tensor's name, type, size and shape."""

    name: str
    type: str
    parameters: int
    bytes: int
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Header:
    """A file's metadata and its tensors. A value is a number, a string, a tuple of numbers or `Skipped`."""

    metadata: dict[str, object]
    tensors: list[Tensor]


def read_header(path: Path) -> Header:
    """Reads one file's header, and checks that the file is long enough to hold its tensors."""
    try:
        with path.open("rb", buffering=0) as file:
            return _Parser(file).header()
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror}.") from None
    except _BadFile as error:
        raise ModelError(f"{path} {error}") from None


def holds_header(path: Path) -> bool:
    """Whether the start of a file is long enough to hold the file's header."""
    try:
        with path.open("rb", buffering=0) as file:
            _Parser(file).metadata_and_entries()
    except _BadFile:
        return False
    return True


class _BadFile(Exception):
    """What is wrong with a file and how to fix it, in words that follow the file's path."""

    def __init__(self, problem: str, fix: str = "Download it again.") -> None:
        super().__init__(f"{problem}. {fix}")


class _TensorEntry(NamedTuple):
    """A tensor as the header lists it. The offset comes first so that entries sort by it."""

    offset: int
    name: str
    type_id: int
    shape: tuple[int, ...]


class _Cursor:
    """A position in a file that only moves forward, and a buffer of the bytes there."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self.file_size = os.fstat(self._descriptor).st_size
        self._buffer = b""
        self._buffer_start = 0  # where the buffer begins in the file
        self._offset = 0  # the position within the buffer; a skip can move it past the buffer's end

    @property
    def position(self) -> int:
        return self._buffer_start + self._offset

    def read(self, length: int) -> bytes:
        self._fill(length)
        start = self._offset
        self._offset += length
        return self._buffer[start : self._offset]

    def unpack(self, codes: str) -> tuple[int, ...]:
        """Reads little-endian numbers, given their codes in the `struct` module."""
        layout = f"<{codes}"
        return struct.unpack(layout, self.read(struct.calcsize(layout)))

    def peek(self, position: int, length: int) -> bytes:
        """Reads from anywhere in the file, without moving."""
        return os.pread(self._descriptor, length, position)

    def skip(self, length: int) -> None:
        self._offset += length
        if self.position > self.file_size:
            raise _BadFile("is cut short: it ends inside its header")

    def skip_strings(self, count: int) -> None:
        """Moves past this many strings. The inner loop runs for every string, so it uses only local variables."""
        unpack_length = _STRING_LENGTH.unpack_from
        length_bytes = _STRING_LENGTH.size
        while count:
            self._fill(length_bytes)
            buffer = self._buffer
            offset = self._offset
            last_offset = len(buffer) - length_bytes  # the last at which the buffer holds a whole length
            while count and offset <= last_offset:
                offset += length_bytes + unpack_length(buffer, offset)[0]
                count -= 1
            self.skip(offset - self._offset)

    def _fill(self, length: int) -> None:
        """Makes sure that the buffer holds the next `length` bytes."""
        if self._offset + length <= len(self._buffer):
            return
        self._buffer_start = self.position
        self._offset = 0
        self._buffer = self.peek(self._buffer_start, _BUFFER_BYTES)
        if len(self._buffer) < length:
            raise _BadFile("is cut short: it ends inside its header")


class _Parser:
    """Reads the parts of one header in their order."""

    def __init__(self, file: BinaryIO) -> None:
        self._cursor = _Cursor(file)
        self._file_size = self._cursor.file_size
        self._strings_left = _MAX_STRINGS

    def header(self) -> Header:
        metadata, entries = self.metadata_and_entries()
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0:
            raise _BadFile("is corrupt: its alignment is not a positive number")
        header_end = self._cursor.position
        padding = -header_end % alignment
        return Header(metadata, self._sized_tensors(entries, data_start=header_end + padding))

    def metadata_and_entries(self) -> tuple[dict[str, object], list[_TensorEntry]]:
        if self._file_size < len(_MAGIC) or self._cursor.read(len(_MAGIC)) != _MAGIC:
            raise _BadFile("is not a GGUF file", "Name a GGUF file, or the folder of an MLX model.")
        version = self._u32()
        if version not in _VERSIONS:
            raise _BadFile(f"has GGUF version {version}", "Use a little-endian file of version 2 or 3.")
        tensor_count = self._count("tensors", _MAX_TENSORS)
        key_count = self._count("metadata keys", _MAX_KEYS)

        metadata = dict(self._key_and_value() for _ in range(key_count))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        return metadata, entries

    def _key_and_value(self) -> tuple[str, object]:
        key = self._name()
        value_type = self._u32()
        if value_type == _STRING:
            is_template = key == "tokenizer.chat_template"
            return key, self._string(_MAX_KEPT_TEMPLATE_BYTES if is_template else _MAX_KEPT_STRING_BYTES)
        if value_type == _ARRAY:
            return key, self._array()
        (number,) = self._cursor.unpack(_number_code(value_type))
        return key, number

    def _string(self, max_kept_bytes: int) -> str | Skipped:
        length = self._count("bytes in one text", self._file_size)
        if length <= max_kept_bytes:
            return self._cursor.read(length).decode(errors="replace")
        self._cursor.skip(length)
        return Skipped(length)

    def _array(self) -> tuple[int, ...] | Skipped:
        item_type = self._u32()
        if item_type == _STRING:
            return self._string_array()
        code = _number_code(item_type)
        count = self._count("numbers in one array", self._file_size)
        if count <= _MAX_KEPT_NUMBERS:
            return self._cursor.unpack(f"{count}{code}")
        self._cursor.skip(count * struct.calcsize(code))
        return Skipped(count)

    def _string_array(self) -> Skipped:
        count = self._count("texts in one array", self._strings_left)
        self._strings_left -= count
        if count > _VOCABULARY_STRINGS:
            self._skip_vocabulary(count)
        else:
            self._cursor.skip_strings(count)
        return Skipped(count)

    def _skip_vocabulary(self, count: int) -> None:
        """Moves past a long array of strings, in one jump if an earlier file had the same one.

        It counts as the same if it has as many strings, begins and ends with the same bytes, and is followed by a key
        that begins the same.
        """
        start = self._cursor.position
        key = (count, self._cursor.peek(start, _SAMPLE_BYTES))
        if known := known_vocabularies.get(key):
            size, ending = known
            if self._bytes_around(start + size) == ending:
                self._cursor.skip(size)
                return
        self._cursor.skip_strings(count)
        if len(known_vocabularies) < _MAX_KNOWN_VOCABULARIES:
            end = self._cursor.position
            known_vocabularies[key] = (end - start, self._bytes_around(end))

    def _bytes_around(self, end: int) -> bytes:
        """The last bytes of a vocabulary that ends at this position, and the first bytes after it."""
        return self._cursor.peek(end - _SAMPLE_BYTES, _SAMPLE_BYTES + _NEXT_KEY_BYTES)

    def _tensor_entry(self) -> _TensorEntry:
        name = self._name()
        rank = self._u32()
        if rank > _MAX_RANK:
            raise _BadFile(f"is corrupt: it claims a tensor of {rank:,} dimensions")
        *dimensions, type_id, offset = self._cursor.unpack(f"{rank}QIQ")
        return _TensorEntry(offset, name, type_id, tuple(dimensions))

    def _sized_tensors(self, entries: list[_TensorEntry], data_start: int) -> list[Tensor]:
        """Works out each tensor's size in bytes, and checks that the file holds it.

        It goes from the last tensor to the first, so that it always knows where the following tensor begins.
        """
        tensors = []
        next_offset = self._file_size - data_start
        for entry in sorted(entries, reverse=True):
            parameters = math.prod(entry.shape)
            if entry.type_id in TENSOR_TYPES:
                type_name, block_values, block_bytes = TENSOR_TYPES[entry.type_id]
                size = parameters // block_values * block_bytes
            else:
                # The type is newer than the table. The tensor must fill the gap up to the next one.
                type_name = f"TYPE{entry.type_id}"
                size = max(next_offset - entry.offset, 1)
            end = data_start + entry.offset + size
            if end > self._file_size:
                raise _BadFile(f"is cut short: it has {self._file_size:,} bytes and its tensors need {end:,}")
            tensors.append(Tensor(entry.name, type_name, parameters, size, entry.shape))
            next_offset = entry.offset
        tensors.reverse()
        return tensors

    def _name(self) -> str:
        length = self._count("bytes in one name", _MAX_NAME_BYTES)
        return self._cursor.read(length).decode(errors="replace")

    def _count(self, what: str, limit: int) -> int:
        """Reads a u64 that counts `what`, and refuses the file if it is above the limit."""
        (count,) = self._cursor.unpack("Q")
        if count > limit:
            raise _BadFile(f"is corrupt or cut short: it claims {count:,} {what}")
        return count

    def _u32(self) -> int:
        (value,) = self._cursor.unpack("I")
        return value


def _number_code(value_type: int) -> str:
    if value_type not in _NUMBER_CODES:
        raise _BadFile(f"is corrupt: it has a value of the unknown type {value_type}")
    return _NUMBER_CODES[value_type]
