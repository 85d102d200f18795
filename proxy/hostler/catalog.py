"""The catalog: from the name that a client asks for, and what its request needs, to the variants that may serve it.

A name is a model's name or alias, and may end in a selector such as `:mlx` or `:q4_k_m`, which narrows its variants.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from msgspec import Struct

from hostler_backends.discovery import Skipped
from hostler_backends.models.info import Format
from hostler_backends.models.names import QUANTIZATION
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.preset import Preset

from .config import Rights
from .errors import HostlerError, unavailable
from .variants import LOCAL, AnyVariant, Unservable, Variant

_NO_SELECTOR = "latest"  # This is Ollama's tag for a model's usual build.
_SELECTOR_WORDS = {*Format, _NO_SELECTOR, LOCAL}


@dataclass(frozen=True)
class Model:
    """A name that clients can ask for, and the ways to run it."""

    name: str
    variants: tuple[AnyVariant, ...]  # By rank.
    aliases: tuple[str, ...] = ()
    qualified_names: tuple[str, ...] = ()  # A found model's `OWNER/NAME`, which counts if nothing else matches.
    preset: Preset = field(default_factory=Preset)
    base: str | None = None  # The model whose variants it shares, if it is only a preset of that.

    @property
    def servable(self) -> list[Variant]:
        return _servable(self.variants)

    @property
    def is_listed(self) -> bool:
        """Whether the model list has it. What the config names always is, and anything else while it can be served."""
        is_configured = self.base is not None or any(variant.settings.place for variant in self.variants)
        return is_configured or bool(self.servable)

    @property
    def preloads(self) -> bool:
        return any(variant.settings.preload for variant in self.variants)


class Selection(Struct, frozen=True):
    """What a name means: a model, and those of its variants that the name's selector allows."""

    model: Model
    variants: Sequence[AnyVariant]
    has_selector: bool = False

    @property
    def servable(self) -> list[Variant]:
        return _servable(self.variants)

    def for_peer(self, variant_id: str) -> "Selection":
        """Narrows it for a request that another Hostler has forwarded, perhaps to a variant of its choice."""
        own = [variant for variant in self.variants if not variant.is_on_hostler]
        if not own:
            raise _not_found(f"{self.model.name} is only on a further Hostler, and a request is forwarded only once.")
        # A reload may have replaced the variant since the other Hostler chose it.
        chosen = [variant for variant in own if variant.id == variant_id]
        if variant_id and not chosen:
            raise HostlerError(400, "unsupported", f"That variant of {self.model.name} is gone. Try again.")
        return Selection(self.model, chosen or own, self.has_selector or bool(chosen))

    def can(self, needs: frozenset[Ability]) -> bool:
        return any(needs <= variant.adapter.abilities for variant in self.servable)

    def able_to(self, needs: frozenset[Ability], fields: Mapping[Ability, str] | None = None) -> list[Variant]:
        """Returns the variants that can serve a request with these needs, or raises the reason that none can.

        `fields` names the request's field behind a need, so that the reason can.
        """
        able = [variant for variant in self.servable if needs <= variant.adapter.abilities]
        if not able:
            raise self._why_unavailable(needs) or self._why_unable(needs, fields or {})
        return [variant for variant in able if not self._leaves_to_another(variant, able)]

    @staticmethod
    def _leaves_to_another(variant: Variant, able: list[Variant]) -> bool:
        """Says whether a variant is a companion for images, and the request is one for its text variant."""
        return variant.leaves_text and any(variant.accompanies(other) for other in able)

    def _why_unavailable(self, needs: frozenset[Ability]) -> HostlerError | None:
        """Returns the problems of the unservable variants that might otherwise have served the request, if any."""
        might_have = [
            variant
            for variant in _unservable(self.variants)
            if variant.planned is None or needs <= variant.planned.adapter.abilities
        ]
        if not might_have:
            return None
        problems = " ".join(dict.fromkeys(variant.problem for variant in might_have))
        if all(variant.too_large for variant in might_have):
            return HostlerError(400, "model_too_large", f"{self.model.name} doesn't fit. {problems}", param="model")
        return unavailable("model_unavailable", f"{self.model.name} can't be served now. {problems}", retry_after=5)

    def _why_unable(self, needs: frozenset[Ability], fields: Mapping[Ability, str]) -> HostlerError:
        reasons = []
        param = "model"
        for variant in self.servable:
            lacking = next(each for each in Ability if each in needs - variant.adapter.abilities)
            param = fields.get(lacking, param)
            deed = f"take `{param}`" if lacking in fields else lacking
            reasons.append(f"{variant.format} on {variant.adapter.name} can't {deed}")
        message = f"{self.model.name} can't serve this request: {'; '.join(dict.fromkeys(reasons))}."
        fixes = [variant.why_blind for variant in self.servable if Ability.IMAGES in needs]
        fix = next(filter(None, fixes), "Use another model or variant.")
        return HostlerError(400, "unsupported", f"{message} {fix}", param=param)


class Catalog:
    """Every model, at one moment. It never changes: the inventory builds a new one."""

    def __init__(self, models: Iterable[Model] = (), skipped: Sequence[Skipped] = ()) -> None:
        self.skipped = skipped
        self.models = {model.name: model for model in models}
        self._by_name = dict(self.models)  # With the aliases.
        self._by_pattern: list[tuple[str, Model]] = []
        for model in self.models.values():
            for alias in (*model.aliases, model.name.removesuffix(f":{_NO_SELECTOR}")):
                if alias != model.name and ("*" in alias or "?" in alias):
                    # Only * and ? are wildcards, so a bracket is escaped.
                    self._by_pattern.append((alias.casefold().replace("[", "[[]"), model))
                else:
                    self._by_name.setdefault(alias, model)
        # Names that differ only in case may be of different models, so each has all of them, by their own names.
        self._by_folded_name: defaultdict[str, dict[str, Model]] = defaultdict(dict)
        for name, model in self._by_name.items():
            self._by_folded_name[name.casefold()][model.name] = model

    @property
    def variants(self) -> list[AnyVariant]:
        return list(dict.fromkeys(variant for model in self.models.values() for variant in model.variants))

    @property
    def unservable(self) -> list[Unservable]:
        return _unservable(self.variants)

    def for_peer(self) -> "Catalog":
        """Returns it without the variants of other Hostlers."""
        models = []
        for model in self.models.values():
            own = tuple(variant for variant in model.variants if not variant.is_on_hostler)
            if own:
                models.append(replace(model, variants=own))
        return Catalog(models, self.skipped)

    def for_key(self, rights: Rights) -> "Catalog":
        """Returns it with only the models that a key may use."""
        if rights.models is None:
            return self
        return Catalog(model for model in self.models.values() if rights.allows(model.name, *model.aliases))

    def select(self, name: str) -> Selection:
        """Returns what a name means, or raises a 404 that says what may have been meant."""
        if name in self._by_name:
            model = self._by_name[name]
            return Selection(model, model.variants)
        model, selector = self._resolve(name)
        if selector == _NO_SELECTOR:
            return Selection(model, model.variants)
        selected: Sequence[AnyVariant] = [
            variant for variant in model.variants if selector in (*variant.selectors, variant.machine)
        ]
        if not selected:
            # A variant whose files can't be read has no known format, so it may be the one that was meant.
            selected = [variant for variant in _unservable(model.variants) if variant.format is Format.OTHER]
        if not selected:
            names = dict.fromkeys(f"{model.name}:{each}" for variant in model.variants for each in variant.selectors)
            fix = f"Ask for {model.name}, or for one of {', '.join(names)}."
            raise _not_found(f"{model.name} has no variant {selector!r}. {fix}")
        return Selection(model, selected, has_selector=True)

    def named(self, name: str) -> Sequence[AnyVariant]:
        """Returns the variants that a name selects, or none if there is no such name."""
        try:
            return self.select(name).variants
        except HostlerError:
            return ()

    def _resolve(self, name: str) -> tuple[Model, str]:
        """Returns a name's model and selector. It matches exactly, then in any case, then by the aliases' patterns."""
        readings = _readings(name)
        for stem, selector in readings:
            if stem in self._by_name:
                return self._by_name[stem], selector
        for stem, selector in readings:
            if stem.casefold() in self._by_folded_name:
                return _only(name, self._by_folded_name[stem.casefold()]), selector
        # A pattern's * would also match a selector, and a request that has one must never go to another variant.
        stem, selector = readings[-1]
        if not (selector in _SELECTOR_WORDS or QUANTIZATION.fullmatch(selector)):
            stem, selector = readings[0]
        models = self._matching(stem.casefold()) or self._qualified_as(stem.casefold())
        if not models:
            raise _not_found(f"There is no model {name!r}. {self._suggest(stem)}")
        return _only(name, models), selector

    def _matching(self, name: str) -> dict[str, Model]:
        """Returns the models whose patterns match. The narrower pattern wins: `claude-haiku-*` over `claude-*`."""
        matches = [(pattern, model) for pattern, model in self._by_pattern if fnmatchcase(name, pattern)]
        models = {}
        for pattern, model in matches:
            if not any(_is_narrower(other, pattern) for other, _ in matches):
                models[model.name] = model
        return models

    def _qualified_as(self, name: str) -> dict[str, Model]:
        return {model.name: model for model in self.models.values() if name in model.qualified_names}

    def _suggest(self, name: str) -> str:
        for file in self.skipped:
            if name.casefold() in file.names:
                return f"{file.path} {file.reason}"
        if not self.models:
            return "Hostler has no models. Get one with `hostler pull REPO`, or add one to the config."
        name = name.casefold()
        near = get_close_matches(name, self._by_folded_name)
        if not near:
            near = [known for known in self._by_folded_name if name in known][:3]
        if not near:
            return f"`hostler models` and GET /v1/models list them all, such as {', '.join(list(self.models)[:5])}."
        models = dict.fromkeys(model for known in near for model in self._by_folded_name[known])
        return f"Did you mean {' or '.join(models)}?"


def _readings(name: str) -> list[tuple[str, str]]:
    """Lists the ways to read a name as a model and a selector. The whole comes first: a model's may have a colon."""
    readings = [(name, _NO_SELECTOR)]
    stem, colon, suffix = name.rpartition(":")
    if not colon:
        return readings
    suffix = suffix.lower()
    size, _, quantization = suffix.rpartition("-")
    if size and QUANTIZATION.fullmatch(quantization):
        # Ollama writes qwen3-8b:q8_0 as qwen3:8b-q8_0.
        readings.append((f"{stem}-{size}", quantization))
    readings.append((stem, suffix))
    return readings


def _is_narrower(pattern: str, other: str) -> bool:
    return fnmatchcase(pattern, other) and not fnmatchcase(other, pattern)


def _servable(variants: Iterable[AnyVariant]) -> list[Variant]:
    return [variant for variant in variants if isinstance(variant, Variant)]


def _unservable(variants: Iterable[AnyVariant]) -> list[Unservable]:
    return [variant for variant in variants if isinstance(variant, Unservable)]


def _only(name: str, models: dict[str, Model]) -> Model:
    if len(models) > 1:
        raise _not_found(f"{name!r} could mean {' or '.join(models)}. Ask for one of them by its exact name.")
    return next(iter(models.values()))


def _not_found(message: str) -> HostlerError:
    return HostlerError(404, "model_not_found", message, param="model")
