"""The one memory budget, and the contexts that fit in it.

An engine's variant without a `context` setting gets the largest context that leaves room for what may run beside it:

1. One with a `memory` of its own gets the context that fits in that.
2. Embedding, rerank and transcription models, called helpers here, get a context that keeps them small.
3. The chat models that stay loaded (pinned or preloaded) get one context, at which all of them fit together.
4. Any other chat model is fitted by itself, in what the pinned models leave.
5. A companion, which takes an MLX model's images, is fitted beside its text variant, unless that costs it much context.

A chat model leaves room for the largest helper that there is, or for a small model that may come, as long as that
leaves it a useful context.

Speculation takes memory too. Where only `speculate: auto` asked for it, it is given up if it would cost a variant its
place, a slot, or much of a short context.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hostler_backends.engines.cache_layout import CHECKPOINTS
from hostler_backends.engines.engine import Engine
from hostler_backends.engines.speculation import Speculation
from hostler_backends.machine import Machine, this_machine
from hostler_backends.models.info import Task
from hostler_backends.models.memory import size_words

from .config import Percent
from .variants import AnyVariant, Unservable, Variant

# These are contexts, in tokens.
_STEP = 512
_LARGEST = {Task.CHAT: 65_536, Task.EMBED: 8192, Task.RERANK: 8192, Task.TRANSCRIBE: 8192, Task.SPEAK: 8192}
_USABLE = 2048  # A chat model gives up context down to this for a helper that there is.
_USEFUL = 4096  # It gives up context down to this for a small model that may come.
_ENOUGH_FOR_AN_AGENT = 32_768

_SMALL_MODEL_BYTES = 2 * 2**30
# The usual quantisations: their bits for each weight, their name in GGUF, and their bits in MLX.
_BUILDS = ((8.5, "Q8_0", 8), (6.6, "Q6_K", 6), (4.9, "Q4_K_M", 4), (3.9, "Q3_K_M", 3), (3.0, "Q2_K", 2))


@dataclass(frozen=True)
class Budget:
    """The memory that all workers together may use."""

    bytes: int
    basis: str  # What set it, in words.
    machine: Machine

    @classmethod
    def of(cls, setting: int | Percent | None, machine: Machine | None = None) -> "Budget":
        """Returns the budget for the top-level `memory` setting."""
        machine = machine or this_machine()
        if setting is None:
            return cls(machine.auto_bytes, machine.basis, machine)
        size = int(machine.memory_bytes * setting.value / 100) if isinstance(setting, Percent) else setting
        return cls(size, "set by `memory`", machine)

    def __str__(self) -> str:
        return f"{size_words(self.bytes)} ({self.basis})"

    def fit(self, variants: Sequence[AnyVariant]) -> dict[AnyVariant, AnyVariant]:
        """Maps each variant to itself with its context chosen, or to the reason that it can never run."""
        fitted: dict[AnyVariant, AnyVariant] = {variant: variant for variant in variants}
        servable = [variant for variant in variants if isinstance(variant, Variant)]
        for variant, sized in self._size(servable).items():
            if sized.footprint.of(1) > self.bytes:
                fitted[variant] = self._too_large(sized)
            elif _needs_a_context(variant):
                fitted[variant] = replace(sized, context_notice=self._context_notice(sized))
            else:
                fitted[variant] = sized
        return fitted

    @property
    def _small_model_bytes(self) -> int:
        return min(_SMALL_MODEL_BYTES, self.bytes // 8)

    def _size(self, variants: list[Variant]) -> dict[Variant, Variant]:
        """Chooses the contexts, and turns off the speculation that nobody asked for where it costs too much."""
        sized = self._choose_contexts(variants)
        optional = [variant for variant in variants if variant.speculates_by_default]
        overflowing = [variant for variant in optional if self._overflows(variant, sized)]
        cramped = [variant for variant in optional if _is_cramped(variant, sized[variant])]
        if not (overflowing or cramped):
            return sized
        plain = self._contexts_without_speculation(variants, {*overflowing, *cramped})
        relieved = [variant for variant in cramped if _is_roomier(plain[variant], sized[variant])]
        return self._contexts_without_speculation(variants, {*overflowing, *relieved})

    def _overflows(self, variant: Variant, sized: dict[Variant, Variant]) -> bool:
        """Says whether a variant's workers don't fit beside the others that will be loaded."""
        if _stays_loaded(variant):
            beside = [other for other in sized if _stays_loaded(other)]
        else:
            beside = [other for other in sized if other.settings.pinned]
        return _total_bytes(sized[each] for each in {variant, *beside}) > self.bytes

    def _contexts_without_speculation(self, variants: list[Variant], plain: set[Variant]) -> dict[Variant, Variant]:
        changed = {each: each.with_speculation(Speculation()) if each in plain else each for each in variants}
        sized = self._choose_contexts(list(changed.values()))
        return {variant: sized[changed[variant]] for variant in variants}

    def _choose_contexts(self, variants: list[Variant]) -> dict[Variant, Variant]:
        sized = {variant: variant for variant in variants}
        chats = []
        for variant in filter(_needs_a_context, variants):
            if variant.settings.memory is not None:
                context = _largest_context([_one_worker(variant)], variant.footprint.each)
                sized[variant] = variant.with_context(max(context, _USEFUL))
            elif _is_helper(variant):
                sized[variant] = variant.with_context(self._helper_context(variant))
            else:
                chats.append(variant)
        helper_sizes = [v.footprint.of(1) for v in sized.values() if _is_helper(v) and not v.settings.pinned]

        staying = [variant for variant in variants if _stays_loaded(variant)]
        staying_chats = [variant for variant in chats if _stays_loaded(variant)]
        if staying_chats:
            taken = _total_bytes(sized[variant] for variant in staying if variant not in staying_chats)
            sized |= self._fit_together(staying_chats, self.bytes - taken, helper_sizes)
        pinned_bytes = _total_bytes(sized[variant] for variant in staying if variant.settings.pinned)
        for variant in chats:
            if not _stays_loaded(variant):
                sized |= self._fit_together([variant], self.bytes - pinned_bytes, helper_sizes)
        for companion in [variant for variant in variants if variant.is_companion]:
            text = sized[next(filter(companion.accompanies, variants))]
            taken = pinned_bytes if text.settings.pinned else pinned_bytes + _total_bytes([text])
            sized[companion] = _beside_text(sized[companion], text, self.bytes - taken)
        return sized

    def _helper_context(self, variant: Variant) -> int:
        as_small_model = _largest_context([variant], self._small_model_bytes)
        usable = min(_largest_context([variant], self.bytes), _USABLE)
        return max(as_small_model, usable, _STEP)

    def _fit_together(self, chats: list[Variant], free: int, helper_sizes: list[int]) -> dict[Variant, Variant]:
        """Gives chat models one context, at which all of them fit in the free bytes."""
        tuned = chats
        context = self._chat_context(tuned, free, helper_sizes)
        # Each slot has its own sliding window or recurrent state, and checkpoints of them. One slot that holds an
        # agent's prompt beats four that don't, and so does one that reads more of it again at a user's turn.
        for parallel, checkpoints in ((2, CHECKPOINTS), (1, CHECKPOINTS), (1, 1)):
            if context >= _ENOUGH_FOR_AN_AGENT:
                break
            narrower = [
                _tuned(each, parallel=each.settings.parallel or parallel, checkpoints=checkpoints) for each in chats
            ]
            longer = self._chat_context(narrower, free, helper_sizes)
            if _is_clearly_longer(longer, context):
                tuned = narrower
                context = longer
        sized = [variant.with_context(context or self._context_alone(variant)) for variant in tuned]
        return dict(zip(chats, sized, strict=True))

    def _chat_context(self, chats: list[Variant], free: int, helper_sizes: list[int]) -> int:
        least = _total_bytes(variant.with_context(_USABLE) for variant in chats)
        helper = max((size for size in helper_sizes if least + size <= free), default=0)
        beside_small_model = _largest_context(chats, free - max(helper, self._small_model_bytes))
        beside_helper = _largest_context(chats, free - helper)
        return max(beside_small_model, min(beside_helper, _USEFUL))

    def _context_alone(self, variant: Variant) -> int:
        """Returns the context for a variant that doesn't fit with all its replicas, or with those that stay loaded."""
        return min(_largest_context([_one_worker(variant)], self.bytes), _USEFUL) or _STEP

    def _context_notice(self, variant: Variant) -> str | None:
        """Warns of a chat model that has under 4,096 tokens only because no more fit."""
        engine = variant.adapter
        assert isinstance(engine, Engine)
        # The model's own limit may be shorter still.
        useful = variant.with_context(_USEFUL)
        if _is_helper(variant) or engine.context >= (useful.context or 0):
            return None
        return (
            f"It fits only with a context of {engine.context:,} tokens, which is too short for most chats and any "
            f"agent. With {useful.context:,} it would need {size_words(useful.footprint.of(1))}, and the memory budget "
            f"is {self}. Use a smaller quantisation, raise `memory`, or unpin other models."
        )

    def _too_large(self, variant: Variant) -> Unservable:
        needs = size_words(variant.footprint.of(1))
        if isinstance(variant.adapter, Engine) and not variant.settings.memory:
            needs += f" at a context of {variant.context:,}"
            advice = self._settings_that_fit(variant, variant.adapter) or self._build_that_fits(
                variant, variant.adapter
            )
        else:
            advice = "Raise the top-level `memory`, or lower the variant's."
        return variant.unservable(f"It needs {needs}, and the memory budget is {self}. {advice}", too_large=True)

    def _settings_that_fit(self, variant: Variant, engine: Engine) -> str | None:
        ways = []
        best = 0
        for change in ({}, {"kv_bits": 8}, {"parallel": 1}):
            context = _largest_context([_one_worker(_tuned(variant, **change))], self.bytes, engine.context)
            # A further way is worth naming only if it gives clearly more.
            if context > best * 1.2:
                best = context
                changes = "".join(f" with `{key}: {value}`" for key, value in change.items())
                ways.append(f"`context: {context}`{changes}")
        return f"It would fit at {', or at '.join(ways)}." if ways else None

    def _build_that_fits(self, variant: Variant, engine: Engine) -> str:
        info = engine.info
        narrowest = _tuned(variant, parallel=variant.settings.parallel or 1)
        beside_weights = narrowest.with_context(_USABLE).footprint.of(1) - info.weights_bytes
        affordable_bits = (self.bytes - beside_weights) * 8 / info.parameters
        for bits, gguf_name, mlx_bits in _BUILDS:
            if bits <= affordable_bits and bits <= info.bits_per_weight - 0.5:
                return f"Its {gguf_name} or {mlx_bits}-bit MLX build would fit. Use that, or raise `memory`."
        return "No usual quantisation of it would fit. Use a smaller model, or raise `memory`."


def _needs_a_context(variant: Variant) -> bool:
    return isinstance(variant.adapter, Engine) and not (variant.settings.context or variant.keeps_context)


def _beside_text(companion: Variant, text: Variant, free: int) -> Variant:
    """Takes a companion as it was fitted by itself, and fits it into what its text variant leaves, if that is wise."""
    if _needs_a_context(companion):
        alone = companion.context or 0
        beside = _largest_context([companion], free)
        if beside and not _is_clearly_longer(min(alone, text.context or 0), beside):
            companion = companion.with_context(min(beside, alone))
    return replace(companion, leaves_text=companion.footprint.of(1) <= free)


def _is_clearly_longer(longer: int, context: int) -> bool:
    """Says whether it is worth giving something up to get a longer context."""
    return context < _ENOUGH_FOR_AN_AGENT and (longer >= _ENOUGH_FOR_AN_AGENT or longer > context * 1.25)


def _is_cramped(wanted: Variant, sized: Variant) -> bool:
    """Says whether the budget left a variant fewer slots than it wanted, or a short context."""
    if not _needs_a_context(wanted):
        return False
    enough = wanted.with_context(_ENOUGH_FOR_AN_AGENT)
    return sized.concurrency != wanted.concurrency or (sized.context or 0) < (enough.context or 0)


def _is_roomier(plain: Variant, speculating: Variant) -> bool:
    has_more_slots = (plain.concurrency or 0) > (speculating.concurrency or 0)
    return has_more_slots or _is_clearly_longer(plain.context or 0, speculating.context or 0)


def _is_helper(variant: Variant) -> bool:
    return variant.info is not None and variant.info.task is not Task.CHAT


def _stays_loaded(variant: Variant) -> bool:
    return variant.settings.pinned or variant.settings.preload


def _tuned(variant: Variant, **changes: Any) -> Variant:
    """Returns an engine's variant with some of the engine's settings changed."""
    assert isinstance(variant.adapter, Engine)
    return variant.with_engine(replace(variant.adapter, **changes))


def _one_worker(variant: Variant) -> Variant:
    """Returns the variant with one replica, whose memory is the engine's estimate and not a `memory` setting."""
    return replace(variant, settings=replace(variant.settings, replicas=1, memory=None))


def _total_bytes(variants: Iterable[Variant]) -> int:
    return sum(variant.footprint.of(variant.settings.replicas) for variant in variants)


def _largest_context(variants: list[Variant], room: int, most: int | None = None) -> int:
    """Returns the largest context at which all the variants fit in so many bytes, or 0 if there is none."""
    most = most or max((_LARGEST[variant.info.task] for variant in variants if variant.info), default=0)
    contexts = range(_STEP, most + 1, _STEP)

    def needed_bytes(context: int) -> int:
        return _total_bytes(variant.with_context(context) for variant in variants)

    # Most models fit at the largest, which saves the search.
    if contexts and needed_bytes(contexts[-1]) <= room:
        return contexts[-1]
    return bisect_right(contexts, room, key=needed_bytes) * _STEP
