"""Puts the builds of one model under one name, and keeps different models apart."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from ..models.info import Format, ModelInfo
from ..models.names import alphanumeric, one_word
from ..protocol.preset import Preset
from .naming import name_includes
from .walk import Build

_PREFERRED_BITS = 4  # for each weight: the usual trade of quality for memory and speed


@dataclass
class Group:
    """The builds that were found of one model."""

    found: list[Build] = field(default_factory=list)
    other_names: tuple[str, ...] = ()  # those of the groups that were merged into it

    @property
    def builds(self) -> list[ModelInfo]:
        """One build of each format and quantisation, with the preferred one first. None of them has a problem."""
        usable = [build.info for build in self.found if not build.problem]
        # Going backwards leaves the first of any duplicates in the dict.
        distinct = {(info.format, info.quantization): info for info in reversed(usable)}
        return sorted(distinct.values(), key=_preference)

    @property
    def aliases(self) -> tuple[str, ...]:
        """The names that its builds have in Ollama and from other publishers, each one once."""
        aliases = [one_word(build.alias) for build in self.found if build.alias]
        return tuple(dict.fromkeys([*aliases, *self.other_names]))

    @property
    def preset(self) -> Preset:
        """Its settings in Ollama. They hold for all its builds, so that the answer doesn't depend on which one runs."""
        return next((build.preset for build in self.found if build.preset), Preset())

    @property
    def qualified_names(self) -> tuple[str, ...]:
        """`OWNER/NAME` for each build, which is its name for as long as another model holds the plain one."""
        return tuple(_qualified_name(build) for build in self.found if build.owner)


def _preference(info: ModelInfo) -> tuple[bool, float]:
    """A sort key. Builds of at least 4 bits come first, from the smallest up, and then the rest, from the largest."""
    return info.bits_per_weight < _PREFERRED_BITS, abs(info.bits_per_weight - _PREFERRED_BITS)


def group_by_model(builds: Iterable[Build]) -> dict[str, Group]:
    """The builds by their model's name, in the order in which the names were given.

    Each build in turn takes the first of its candidate names that is free, or that is held by the same model.
    """
    groups: dict[str, Group] = {}
    for build in sorted(builds, key=_naming_order):
        for name in _candidate_names(build):
            group = groups.setdefault(name, Group())
            if all(_same_model(build, member) for member in group.found):
                group.found.append(build)
                break
    return groups


def _naming_order(build: Build) -> tuple[bool, bool, bool, bool, float, str]:
    """A sort key that decides who gets a name that several models want.

    Safetensors that were quantised for another engine come last, because MLX's own build is the one that is meant. A
    base model comes before a fine-tune that is named like it, even if it can't run. After that, a build that its engine
    has refused gives way. Among equals the oldest comes first, so that a new download doesn't take the name of a model
    that is in use.
    """
    modified = 0.0
    with suppress(OSError):
        modified = build.info.path.stat().st_mtime
    name_hides_finetune = not name_includes(build.name, build.info.finetune)
    return (
        build.info.is_foreign,
        bool(build.unnamed_finetune),
        name_hides_finetune,
        build.is_refused,
        modified,
        str(build.info.path),
    )


def _candidate_names(build: Build) -> Iterator[str]:
    """`NAME`, then `OWNER/NAME`, then `NAME-2`, `NAME-3` and so on without end."""
    yield one_word(build.name)
    if build.owner:
        yield _qualified_name(build)
    for number in count(2):
        yield one_word(f"{build.name}-{number}")


def _qualified_name(build: Build) -> str:
    return one_word(f"{build.owner}/{build.name}")


def _same_model(build: Build, other: Build) -> bool:
    """Whether two builds that want the same name are the same model.

    Doubt splits: a needless second name costs little, and an answer from the wrong model a lot.
    """
    first = build.info
    second = other.info
    if first.format == second.format and first.quantization == second.quantization:
        # Unless they are one file, they are two models, or one model as two packagers built it.
        return os.path.realpath(first.path) == os.path.realpath(second.path)

    both_gguf = first.format is Format.GGUF and second.format is Format.GGUF
    if both_gguf and alphanumeric(first.finetune) != alphanumeric(second.finetune):
        return False
    if build.unnamed_finetune != other.unnamed_finetune:
        return False

    # A GGUF file may count one layer more than an MLX folder does, for multi-token prediction.
    layer_difference = abs(len(first.shape.layers) - len(second.shape.layers))
    return first.task == second.task and first.shape.width == second.shape.width and layer_difference <= 1
