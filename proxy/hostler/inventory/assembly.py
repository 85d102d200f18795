"""Builds a catalog from the settings, what is on the disk, and what the attached servers list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from hostler_backends.discovery import Skipped, discover
from hostler_backends.engines import able_engines
from hostler_backends.machine import APPLE_SILICON
from hostler_backends.models import describe
from hostler_backends.models.info import Format, ModelError, ModelInfo
from hostler_backends.models.source import Repo

from ..budget import Budget
from ..catalog import Catalog, Model
from ..config import ModelSettings, Settings, VariantSettings, inherit
from ..upstream.listing import Listing
from ..variants import AnyVariant, Unservable, Variant, engine_for, environment, from_command, from_file, unreadable
from .attached import listed_variants, on_server
from .presets import with_bases
from .speculation import SpeculationChooser
from .vision import with_companion

DEFAULT_ORDER = ["mlx", "gguf"] if APPLE_SILICON else ["gguf", "mlx"]


@dataclass(frozen=True)
class Assembly:
    """All that one catalog is built from."""

    settings: Settings
    budget: Budget
    listings: Mapping[str, Listing] = field(default_factory=dict)  # By the server's name.
    download_failures: Mapping[Repo, str] = field(default_factory=dict)
    running: Sequence[Variant] = ()  # The variants that have a process.

    def catalog(self) -> Catalog:
        """Builds the catalog. It reads files, so keep it off the event loop."""
        models = {}
        for name, configured in self.settings.models.items():
            variants = [each for settings in configured.variants for each in self._configured_variants(name, settings)]
            ranked = _ranked(variants, configured.prefer)
            models[name] = Model(name, ranked, configured.aliases, preset=configured.preset, base=configured.base)
        # A name in the config hides the same name on the disk or on a server.
        taken = {name.casefold() for model in models.values() for name in (model.name, *model.aliases)}
        discovered, skipped = self._discover(taken)
        models |= discovered
        self._add_remote_variants(models, taken)
        fitted = self.budget.fit([variant for model in models.values() for variant in model.variants])
        for name, model in models.items():
            models[name] = replace(model, variants=tuple(fitted[variant] for variant in model.variants))
        return Catalog(with_bases(models, self.settings, skipped), skipped)

    @cached_property
    def _speculation(self) -> SpeculationChooser:
        return SpeculationChooser(self.download_failures)

    def _add_remote_variants(self, models: dict[str, Model], taken: set[str]) -> None:
        """Adds what the other machines have. A paired one's builds join even a configured model of the same name."""
        names = {name.casefold(): name for name in models}
        for far_name, remote in listed_variants(self.settings, self.listings).items():
            paired = [variant for variant in remote if self.listings[variant.machine].pin]
            name = far_name if far_name in models or not paired else names.get(far_name.casefold(), far_name)
            configured = self.settings.models.get(name)
            if name.casefold() in taken and not (configured and configured.variants and paired):
                continue
            added = [
                self._joining(name, each) if each in paired else each for each in (paired if configured else remote)
            ]
            model = models.get(name, Model(name, ()))
            if configured:
                models[name] = replace(model, variants=_ranked([*model.variants, *added], configured.prefer))
            else:
                models[name] = _with_remote_variants(model, added)

    def _joining(self, name: str, variant: AnyVariant) -> AnyVariant:
        """Returns a paired machine's variant as one of this model's.

        Unless `resume` says otherwise, any variant may finish its replies, because its own is gone with the machine.
        """
        resume = self._stated_resume(name) or "any_variant"
        return replace(variant, model=name, settings=replace(variant.settings, resume=resume))

    def _stated_resume(self, name: str) -> str | None:
        """Returns the `resume` that the config gives for a model, if it gives one."""
        for own in self.settings.models.get(name, ModelSettings()).variants:
            if "resume" in own.stated:
                return own.resume
        return self.settings.defaults.resume if "resume" in self.settings.stated_defaults else None

    def _configured_variants(self, name: str, settings: VariantSettings) -> list[AnyVariant]:
        if settings.server:
            return on_server(name, settings, settings.server, self.settings, self.listings)
        return with_companion(self._configured_variant(name, settings), partial(self._configured_variant, name))

    def _configured_variant(self, name: str, settings: VariantSettings) -> AnyVariant:
        variant = self._speculation.apply(self._read_variant(name, settings))
        running = next((each for each in self.running if each.model == name and each.settings == settings), None)
        if running is None:
            return variant
        # A running variant outlives its files, which may be gone only for a moment. A pinned one keeps its context,
        # because a new one would restart it.
        if isinstance(variant, Unservable) or (settings.pinned and variant.info == running.info):
            return replace(running, keeps_context=True)
        return variant

    def _read_variant(self, name: str, settings: VariantSettings) -> AnyVariant:
        if settings.command:
            return from_command(name, settings, settings.command)
        source = settings.source
        path = source.downloaded() if isinstance(source, Repo) else source
        problem = f"{source} has not been downloaded yet."
        if path:
            try:
                return from_file(name, settings, describe(path, task=settings.task), self.budget.machine.gpu)
            except ModelError as error:
                problem = str(error)
        if isinstance(source, Repo):
            problem = self.download_failures.get(source, problem)
        return unreadable(name, settings, problem)

    def _discover(self, taken: set[str]) -> tuple[dict[str, Model], list[Skipped]]:
        """Returns the models on the disk whose names are not taken, and the files that were skipped."""
        if self.settings.discover is None:
            return {}, []
        found, skipped = discover(self.settings.discover, taken, self._refusal_of)
        # `preload` and `pinned` under `defaults` must not load everything that happens to be on the disk.
        defaults = replace(self.settings.defaults, preload=False, pinned=False)
        models = {}
        for name, group in found.items():
            variants = []
            for info in group.builds:
                if name in taken:
                    skipped.append(Skipped(info.path, f"would be {name}, and the configured model of that name wins."))
                elif not able_engines(info.format, info.task):
                    reason = f"can only {info.task}, and no engine does that with this format."
                    skipped.append(Skipped(info.path, reason, (name,)))
                else:
                    variant_for = partial(self._found_variant, name, info)
                    variants += with_companion(variant_for(inherit(defaults, source=info.path)), variant_for)
            # A file's name must not become a pattern.
            plain_aliases = [alias for alias in group.aliases if "*" not in alias and "?" not in alias]
            aliases = tuple(alias for alias in plain_aliases if alias.casefold() not in taken)
            if variants:
                models[name] = Model(name, _ranked(variants), aliases, group.qualified_names, group.preset)
        return models, skipped

    def _found_variant(self, name: str, info: ModelInfo, settings: VariantSettings) -> AnyVariant:
        return self._speculation.apply(from_file(name, settings, info, self.budget.machine.gpu))

    def _refusal_of(self, info: ModelInfo) -> str | None:
        """Returns the reason that a found model's engine has given for not loading it, if it has given one."""
        defaults = inherit(self.settings.defaults, source=info.path)
        try:
            measurement = engine_for(defaults, info).last_measurement(info.path, environment(defaults))
        except ModelError:
            return None
        return measurement.refusal if measurement and not defaults.args else None


def _with_remote_variants(model: Model, remote: Sequence[AnyVariant]) -> Model:
    """Adds the variants that servers list under a model's name, ranked after those on this machine."""
    after = [replace(variant, rank=len(model.variants) + variant.rank) for variant in remote]
    return replace(model, variants=(*model.variants, *after))


def _ranked(variants: Sequence[AnyVariant], prefer: Sequence[str] = ()) -> tuple[AnyVariant, ...]:
    """Ranks a model's variants by `prefer`, and then in their listed order.

    Servers that know the model by the same name share a rank, and so share the load.
    """
    names_a_format = any(word in tuple(Format) for word in prefer)
    order = prefer if names_a_format else [*prefer, *DEFAULT_ORDER]
    first_position: dict[str, int] = {}  # By the name that servers know the model by.
    places = []
    for position, variant in enumerate(variants):
        if variant.settings.server:
            position = first_position.setdefault(variant.settings.model or variant.model, position)
        own_words = (variant.format, "remote" if variant.settings.server else "local")
        # The first word that fits a variant decides, and any later one breaks a tie.
        misfits = tuple(word not in own_words for word in order)
        places.append((misfits, position))
    ranks = sorted(set(places))
    by_speed = "fastest" in prefer
    ranked = [
        replace(variant, rank=ranks.index(place), by_speed=by_speed, is_ranked_by_user=bool(prefer) and not by_speed)
        for variant, place in zip(variants, places, strict=True)
    ]
    return tuple(sorted(ranked, key=lambda variant: variant.rank))
