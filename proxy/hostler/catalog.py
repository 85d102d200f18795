"""From a name and a request's needs to the variants that may serve it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

from hostler_backends.discovery import Skipped
from hostler_backends.models.info import Format
from hostler_backends.models.names import QUANTIZATION
from hostler_backends.protocol.abilities import Ability

from .errors import HostlerError, unavailable
from .variants import Variant

_NO_PIN = "latest"
_PIN_WORDS = {*Format, _NO_PIN}
_ABILITY_ORDER = list(Ability)


@dataclass(frozen=True)
class Model:
    name: str
    variants: tuple[Variant, ...]  # by rank
    aliases: tuple[str, ...] = ()

    @property
    def usable(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.problem is None]

    @property
    def offered(self) -> bool:
        """Whether the model list has it. What the config names is always there; a server's own, while it is up."""
        return any(variant.problem is None or variant.settings.place for variant in self.variants)

    @property
    def preloads(self) -> bool:
        return any(variant.settings.preload for variant in self.variants)


@dataclass(frozen=True)
class Choice:
    """What a name means: a model, and those of its variants that the pin allows."""

    model: Model
    variants: Sequence[Variant]
    pinned: bool = False

    def can(self, needs: frozenset[Ability]) -> bool:
        return any(each.adapter and not each.problem and needs <= each.adapter.abilities for each in self.variants)

    def able_to(self, needs: frozenset[Ability]) -> list[Variant]:
        usable = [(variant, variant.adapter) for variant in self.variants if variant.adapter and not variant.problem]
        if able := [variant for variant, adapter in usable if needs <= adapter.abilities]:
            return able
        if hopes := [v for v in self.variants if v.problem and (v.adapter is None or needs <= v.adapter.abilities)]:
            problems = " ".join(dict.fromkeys(str(variant.problem) for variant in hopes))
            if all(variant.too_large for variant in hopes):
                raise HostlerError(400, "model_too_large", f"{self.model.name} doesn't fit. {problems}", param="model")
            raise unavailable("model_unavailable", f"{self.model.name} can't be served now. {problems}", retry_after=5)
        lacks = (
            f"{variant.format} on {adapter.name} can't {min(needs - adapter.abilities, key=_ABILITY_ORDER.index)}"
            for variant, adapter in usable
        )
        message = f"{self.model.name} can't serve this request: {'; '.join(dict.fromkeys(lacks))}."
        raise HostlerError(400, "unsupported", f"{message} Use another model or variant.", param="model")


class Catalog:
    def __init__(self, models: Iterable[Model] = (), skipped: Sequence[Skipped] = ()) -> None:
        self.skipped = skipped
        self.models = {model.name: model for model in models}
        self._exact = dict(self.models)
        self._patterns: list[tuple[str, Model]] = []
        for model in self.models.values():
            for alias in (*model.aliases, model.name.removesuffix(f":{_NO_PIN}")):
                if alias != model.name and ("*" in alias or "?" in alias):
                    self._patterns.append((alias.casefold().replace("[", "[[]"), model))
                else:
                    self._exact.setdefault(alias, model)
        self._folded: defaultdict[str, dict[str, Model]] = defaultdict(dict)
        for name, model in self._exact.items():
            self._folded[name.casefold()][model.name] = model

    @property
    def variants(self) -> list[Variant]:
        return [variant for model in self.models.values() for variant in model.variants]

    def choose(self, name: str) -> Choice:
        model, pin = (self._exact[name], _NO_PIN) if name in self._exact else self._resolve(name)
        if pin == _NO_PIN:
            return Choice(model, model.variants)
        # A variant whose files can't be read has no known format, so it may be the one that was meant.
        unknown = [v for v in model.variants if v.problem and v.format is Format.OTHER]
        if pinned := [variant for variant in model.variants if pin in variant.pins] or unknown:
            return Choice(model, pinned, pinned=True)
        pins = dict.fromkeys(f"{model.name}:{each}" for variant in model.variants for each in variant.pins)
        raise _not_found(f"{model.name} has no variant {pin!r}. Ask for {model.name}, or pin {', '.join(pins)}.")

    def named(self, name: str) -> Sequence[Variant]:
        """Like `choose`, with nothing for a name that is not found."""
        try:
            return self.choose(name).variants
        except HostlerError:
            return ()

    def _resolve(self, name: str) -> tuple[Model, str]:
        """A name may hold a colon itself, so each way of matching tries it whole before splitting off a pin."""
        base, colon, pin = name.rpartition(":")
        pin = pin.lower()
        readings = [(name, _NO_PIN), (base, pin)] if colon else [(name, _NO_PIN)]
        tag, _, quantization = pin.rpartition("-")
        if colon and tag and QUANTIZATION.fullmatch(quantization):  # Ollama's way to write qwen3-8b:q8_0
            readings.insert(1, (f"{base}-{tag}", quantization))
        for stem, suffix in readings:
            if stem in self._exact:
                return self._exact[stem], suffix
        for stem, suffix in readings:
            if models := self._folded.get(stem.casefold()):
                return _only(name, models), suffix
        # A pattern would swallow a pin, and a pinned request must never go elsewhere.
        stem, suffix = readings[-1] if pin in _PIN_WORDS or QUANTIZATION.fullmatch(pin) else readings[0]
        if models := self._matching(stem.casefold()):
            return _only(name, models), suffix
        raise _not_found(f"There is no model {name!r}. {self._suggest(stem)}")

    def _matching(self, name: str) -> dict[str, Model]:
        """A pattern yields to one that it covers: `claude-*` to `claude-haiku-*`."""
        hits = [(pattern, model) for pattern, model in self._patterns if fnmatchcase(name, pattern)]
        narrowest = [
            model
            for pattern, model in hits
            if not any(fnmatchcase(other, pattern) and not fnmatchcase(pattern, other) for other, _ in hits)
        ]
        return {model.name: model for model in narrowest}

    def _suggest(self, name: str) -> str:
        if not self.models:
            return "Hostler has no models. Get one with `hostler pull REPO`, or add one to the config."
        name = name.casefold()
        near = get_close_matches(name, self._folded) or [known for known in self._folded if name in known][:3]
        if near:
            return f"Did you mean {' or '.join(dict.fromkeys(m for known in near for m in self._folded[known]))}?"
        return f"GET /v1/models lists them all, such as {', '.join(list(self.models)[:5])}."


def _only(name: str, models: dict[str, Model]) -> Model:
    if len(models) > 1:
        raise _not_found(f"{name!r} could mean {' or '.join(models)}. Ask for one of them by its exact name.")
    return next(iter(models.values()))


def _not_found(message: str) -> HostlerError:
    return HostlerError(404, "model_not_found", message, param="model")
