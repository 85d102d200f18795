"""The one memory budget, and the contexts that fit in it."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hostler_backends.engines.engine import Engine
from hostler_backends.machine import Machine, this_machine
from hostler_backends.models.info import Task
from hostler_backends.models.memory import size_words

from .config import Percent
from .variants import Variant

_STEP = 512
_MOST = {Task.CHAT: 65_536, Task.EMBED: 8192, Task.RERANK: 8192}
_USABLE = 2048  # a chat model gives up context down to this for an embedding model that is there
_USEFUL = 4096  # and down to this for a small model that may come
_ROOMY = 32_768
_SMALL_MODEL = 2 * 2**30


@dataclass(frozen=True)
class Budget:
    bytes: int
    basis: str
    machine: Machine

    @classmethod
    def of(cls, setting: int | Percent | None, machine: Machine | None = None) -> "Budget":
        machine = machine or this_machine()
        if setting is None:
            return cls(machine.auto_bytes, machine.basis, machine)
        size = int(machine.memory_bytes * setting.value / 100) if isinstance(setting, Percent) else setting
        return cls(size, "set by `memory`", machine)

    def __str__(self) -> str:
        return f"{size_words(self.bytes)} ({self.basis})"

    def fit(self, variants: Sequence[Variant]) -> dict[Variant, Variant]:
        """Each variant with its context chosen, or with the reason that it can never run.

        Embedding and rerank models go first, so that chat models can leave room for one. Then come those that are to
        stay loaded, which share what there is. Any other chat model gets what the pinned ones leave.
        """
        sized = {variant: variant for variant in variants}
        open_ = [
            variant for variant in variants if _engine(variant) and not (variant.settings.context or variant.settled)
        ]
        for variant in [each for each in open_ if each.settings.memory is not None]:
            # Its `memory` is the room that its context has to fit in.
            sized[variant] = variant.with_context(max(_largest(_single(variant), variant.footprint.each), _USEFUL))
            open_.remove(variant)
        small = min(_SMALL_MODEL, self.bytes // 8)
        for variant in filter(_helps, open_):
            context = max(_largest([variant], small), min(_largest([variant], self.bytes), _USABLE))
            sized[variant] = variant.with_context(context or _STEP)
        helpers = sorted({v.footprint.of(1) for v in sized.values() if _helps(v) and not v.settings.pinned})

        chats = [variant for variant in open_ if not _helps(variant)]
        staying = list(filter(_stays, variants))
        for group in filter(None, [[v for v in chats if _stays(v)], *([v] for v in chats if not _stays(v))]):
            beside = (sized[v] for v in staying if v not in group and (v.settings.pinned or any(map(_stays, group))))
            context, fitted = self._context_and_slots(group, self.bytes - _total(beside), helpers, small)
            sized.update(zip(group, (each.with_context(context or self._alone(each)) for each in fitted), strict=True))
        return {key: self._refused(v) if v.footprint.of(1) > self.bytes else v for key, v in sized.items()}

    def _context_and_slots(
        self, group: list[Variant], free: int, helpers: list[int], small: int
    ) -> tuple[int, list[Variant]]:
        """Where each request has a cache of its own, one with room for an agent's prompt beats four without."""
        context = self._context(group, free, helpers, small)
        for parallel in (2, 1):
            if context < _ROOMY:
                fewer = [
                    variant if variant.settings.parallel else _tuned(variant, parallel=parallel) for variant in group
                ]
                if (longer := self._context(fewer, free, helpers, small)) > context * 1.25:
                    context, group = longer, fewer
        return context, group

    def _context(self, group: list[Variant], free: int, helpers: list[int], small: int) -> int:
        least = _total(variant.with_context(_USABLE) for variant in group)
        helper = max((size for size in helpers if least + size <= free), default=0)
        return max(_largest(group, free - max(helper, small)), min(_largest(group, free - helper), _USEFUL))

    def _alone(self, variant: Variant) -> int:
        """For one whose replicas, or whose company, don't all fit."""
        return min(_largest(_single(variant), self.bytes), _USEFUL) or _STEP

    def _refused(self, variant: Variant) -> Variant:
        at = f" at a context of {variant.context:,}" if _engine(variant) and not variant.settings.memory else ""
        numbers = f"It needs {size_words(variant.footprint.of(1))}{at}, and the memory budget is {self}."
        return replace(variant, problem=f"{numbers} {self._advice(variant)}", too_large=True)

    def _advice(self, variant: Variant) -> str:
        engine = _engine(variant)
        if engine is None or variant.settings.memory:
            return "Raise the top-level `memory`, or lower the variant's."
        ways: list[tuple[int, str]] = []
        for change in ({}, {"kv_bits": 8}, {"parallel": 1}):
            context = _largest(_single(_tuned(variant, **change)), self.bytes, engine.context)
            if context > max((tokens for tokens, _ in ways), default=0) * 1.2:
                ways.append((context, "".join(f" with `{key}: {value}`" for key, value in change.items())))
        if ways:
            return f"It would fit at {', or at '.join(f'`context: {n}`{how}' for n, how in ways)}."
        beside_weights = variant.with_context(_USABLE).footprint.of(1) - engine.info.weights_bytes
        bits = (self.bytes - beside_weights) * 8 / engine.info.parameters
        builds = ((8.5, "Q8_0", 8), (6.6, "Q6_K", 6), (4.9, "Q4_K_M", 4), (3.9, "Q3_K_M", 3), (3.0, "Q2_K", 2))
        for needs, gguf, mlx in builds:
            if needs <= min(bits, engine.info.bits_per_weight - 0.5):
                return f"Its {gguf} or {mlx}-bit MLX build would fit. Use that, or raise `memory`."
        return "No usual quantisation of it would fit. Use a smaller model, or raise `memory`."


def _engine(variant: Variant) -> Engine | None:
    return variant.adapter if isinstance(variant.adapter, Engine) else None


def _tuned(variant: Variant, **changes: Any) -> Variant:
    assert isinstance(variant.adapter, Engine)
    return variant.on(replace(variant.adapter, **changes))


def _single(variant: Variant) -> list[Variant]:
    """One worker of it, by the engine's estimate."""
    return [replace(variant, settings=replace(variant.settings, replicas=1, memory=None))]


def _helps(variant: Variant) -> bool:
    return variant.adapter is not None and variant.info is not None and variant.info.task is not Task.CHAT


def _stays(variant: Variant) -> bool:
    return variant.settings.pinned or variant.settings.preload


def _total(variants: Iterable[Variant]) -> int:
    return sum(variant.footprint.of(variant.settings.replicas) for variant in variants)


def _largest(group: list[Variant], room: int, most: int | None = None) -> int:
    """The largest context at which all of the group fit in the room; 0 if none does."""
    most = most or max((_MOST[variant.info.task] for variant in group if variant.info), default=0)
    contexts = range(_STEP, most + 1, _STEP)

    def needs(context: int) -> int:
        return _total(variant.with_context(context) for variant in group)

    if contexts and needs(contexts[-1]) <= room:
        return contexts[-1]
    return bisect_right(contexts, room, key=needs) * _STEP
