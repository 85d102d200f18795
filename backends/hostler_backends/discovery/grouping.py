"""Puts the builds of one model under one name, and keeps different models apart."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from ..models.info import Format, ModelInfo
from ..models.names import alphanumeric, one_word
from .walk import Found


@dataclass
class Group:
    found: list[Found] = field(default_factory=list)

    @property
    def builds(self) -> list[ModelInfo]:
        """The smallest build of at least 4 bits first: it is the usual trade of quality for memory and speed."""
        infos = {(each.info.format, each.info.quantization): each.info for each in reversed(self.found)}
        return sorted(infos.values(), key=lambda info: (info.bits_per_weight < 4, abs(info.bits_per_weight - 4)))

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(one_word(each.alias) for each in self.found if each.alias))


def group(found: Iterable[Found]) -> dict[str, Group]:
    """A base model gets the short name before a fine-tune that hides behind it. Among equals, the oldest keeps it."""
    groups: dict[str, Group] = {}
    for each in sorted(found, key=_claim):
        name = next(
            n
            for n in map(one_word, _names(each))
            if n not in groups or all(_same_model(each, o) for o in groups[n].found)
        )
        groups.setdefault(name, Group()).found.append(each)
    return dict(sorted(groups.items()))


def _claim(found: Found) -> tuple[bool, bool, float, str]:
    modified = 0.0
    with suppress(OSError):
        modified = found.info.path.stat().st_mtime
    return (
        bool(found.mark),
        alphanumeric(found.info.finetune) not in alphanumeric(found.name),
        modified,
        str(found.info.path),
    )


def _names(found: Found) -> Iterator[str]:
    yield found.name
    if found.owner:
        yield f"{found.owner}/{found.name}"
    yield from (f"{found.name}-{number}" for number in count(2))


def _same_model(one: Found, other: Found) -> bool:
    """Doubt splits: a needless second name costs little, and an answer from the wrong model a lot."""
    a, b = one.info, other.info
    if (a.format, a.quantization) == (b.format, b.quantization):
        return os.path.realpath(a.path) == os.path.realpath(b.path)  # two such builds are two models, or two makers'
    if a.format is b.format is Format.GGUF and alphanumeric(a.finetune) != alphanumeric(b.finetune):
        return False
    same_size = (a.task, a.shape.width) == (b.task, b.shape.width) and abs(
        len(a.shape.layers) - len(b.shape.layers)
    ) < 2
    return same_size and one.mark == other.mark  # a GGUF may count one layer more, for multi-token prediction
