"""Writes a fill-in-the-middle prompt with a model's own markers, so that any engine can complete it as plain text."""

from dataclasses import dataclass

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .request import Request


class Snippet(Struct):
    """An entry of `input_extra`: text from another file, which an editor sends as context."""

    text: str
    filename: str = ""


@dataclass(frozen=True)
class Markers:
    """One family's special tokens for filling in."""

    prefix: str
    suffix: str
    middle: str  # It is empty for a family that is given the suffix first, and simply goes on from the prefix.
    file: str = ""  # It begins a file of a repository, in the families that were trained on those.
    endings: tuple[str, ...] = ()  # A chat model's own end is not among these, so not every engine stops at them.

    @property
    def tokens(self) -> list[str]:
        return [marker for marker in (self.prefix, self.suffix, self.middle, self.file) if marker]


_QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_STARCODER = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
# A model's family is the first whose markers are all single tokens to it.
FAMILIES = (
    Markers(*_QWEN, "<|file_sep|>", ("<|endoftext|>", "<|fim_pad|>", "<|repo_name|>")),
    Markers(*_QWEN, endings=("<|endoftext|>", "<|fim_pad|>", "<|file_separator|>")),
    Markers(*_STARCODER, "<file_sep>", ("<|endoftext|>", "<fim_pad>")),
    Markers(*_STARCODER, endings=("<|endoftext|>", "<fim_pad>")),
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>", endings=("<|endoftext|>",)),
    Markers("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", endings=("<|endoftext|>",)),  # GLM
    Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", endings=("\u2581<EOT>",)),  # Code Llama
    Markers("<PRE>", "<SUF>", "<MID>", endings=("<EOT>",)),
    Markers("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)


def with_markers(request: Request, markers: Markers) -> Request:
    """Returns a request to fill in as a plain text completion."""
    other = dict(request.other)
    suffix = msgspec.json.decode(other.pop("suffix"), type=str)
    snippets = msgspec.json.decode(other.pop("input_extra", b"[]"), type=list[Snippet])
    if markers.file:
        context = "".join(f"{markers.file}{each.filename}\n{each.text}" for each in snippets)
        context += f"{markers.file}\n" if snippets else ""
    else:
        context = "".join(f"{each.text}\n\n" for each in snippets)
    prefix = request.prompt
    if markers.middle:
        prompt = f"{context}{markers.prefix}{prefix}{markers.suffix}{suffix}{markers.middle}"
    else:
        prompt = f"{markers.suffix}{suffix}{markers.prefix}{context}{prefix}"
    stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return replace(request, prompt=prompt, other=other, stop=[*stop, *markers.tokens, *markers.endings])
