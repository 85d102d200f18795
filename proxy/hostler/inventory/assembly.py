"""Builds a catalog from the settings, what is on the disk and what the servers list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hostler_backends.discovery import Skipped, discover
from hostler_backends.engines import able_engines
from hostler_backends.machine import APPLE_SILICON
from hostler_backends.models import describe
from hostler_backends.models.info import Format, ModelError
from hostler_backends.models.source import Repo

from .. import variants
from ..budget import Budget
from ..catalog import Catalog, Model
from ..config import Settings, VariantSettings, inherit
from ..upstream.listing import Listing
from ..variants import Variant
from .attached import listed_variants, on_server

DEFAULT_ORDER = ["mlx", "gguf"] if APPLE_SILICON else ["gguf", "mlx"]


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    budget: Budget
    listings: Mapping[str, Listing] = field(default_factory=dict)
    download_failures: Mapping[Repo, str] = field(default_factory=dict)
    running: Sequence[Variant] = ()

    def catalog(self) -> Catalog:
        """Reads files, so keep it off the event loop. A configured name hides the same name on the disk or a server."""
        models = {
            name: Model(
                name, _ranked([self._variant(name, each) for each in model.variants], model.prefer), model.aliases
            )
            for name, model in self.settings.models.items()
        }
        taken = {name.casefold() for model in models.values() for name in (model.name, *model.aliases)}
        found, skipped = self._discovered(taken)
        models |= found
        for name, remote in listed_variants(self.settings, self.listings).items():
            if name.casefold() not in taken:
                local = models.get(name, Model(name, ()))
                after = (replace(variant, rank=len(local.variants) + variant.rank) for variant in remote)
                models[name] = replace(local, variants=(*local.variants, *after))
        sized = self.budget.fit([variant for model in models.values() for variant in model.variants])
        fitted = (replace(model, variants=tuple(sized[each] for each in model.variants)) for model in models.values())
        return Catalog(fitted, skipped)

    def _variant(self, name: str, settings: VariantSettings) -> Variant:
        """One that has a worker outlives its files, which may be gone for a moment. A pinned one keeps its context."""
        variant = self._read(name, settings)
        earlier = next((each for each in self.running if (each.model, each.settings) == (name, settings)), None)
        if earlier and (variant.problem or (settings.pinned and variant.info == earlier.info)):
            return replace(earlier, settled=True)
        return variant

    def _read(self, name: str, settings: VariantSettings) -> Variant:
        if settings.command:
            return variants.from_command(name, settings, settings.command)
        if settings.server:
            return on_server(name, settings, settings.server, self.settings, self.listings)
        source = settings.source
        path = source.downloaded() if isinstance(source, Repo) else source
        try:
            if path:
                return variants.from_file(name, settings, describe(path), self.budget.machine.gpu)
            problem = f"{source} has not been downloaded yet."
        except ModelError as error:
            problem = str(error)
        if isinstance(source, Repo):
            problem = self.download_failures.get(source, problem)
        return variants.unusable(name, settings, problem)

    def _discovered(self, taken: set[str]) -> tuple[dict[str, Model], list[Skipped]]:
        if self.settings.discover is None:
            return {}, []
        groups, skipped = discover(self.settings.discover)
        # `preload` and `pinned` under `defaults` must not load everything that happens to be on the disk.
        defaults = replace(self.settings.defaults, preload=False, pinned=False)
        models = {}
        for name, group in groups.items():
            built = []
            for info in group.builds:
                if name in taken:
                    skipped.append(Skipped(info.path, f"would be {name}, and the configured model of that name wins."))
                elif not able_engines(info.format, info.task):
                    skipped.append(Skipped(info.path, f"can only {info.task}, and that needs a GGUF build."))
                else:
                    built.append(
                        variants.from_file(name, inherit(defaults, source=info.path), info, self.budget.machine.gpu)
                    )
            if built:
                aliases = tuple(a for a in group.aliases if a.casefold() not in taken and not {"*", "?"} & set(a))
                models[name] = Model(name, _ranked(built), aliases)
        return models, skipped


def _ranked(built: Sequence[Variant], prefer: Sequence[str] = ()) -> tuple[Variant, ...]:
    """By `prefer`, then by the listed order. Servers that know the model by the same name share a rank."""
    order = [kind for kind in prefer if kind in tuple(Format)] or DEFAULT_ORDER
    names = [(variant.settings.model or variant.model) if variant.server else variant for variant in built]
    places = [
        (order.index(variant.format) if variant.format in order else len(order), names.index(name))
        for variant, name in zip(built, names, strict=True)
    ]
    ranked = (
        replace(variant, rank=sorted(set(places)).index(place), by_speed="fastest" in prefer)
        for variant, place in zip(built, places, strict=True)
    )
    return tuple(sorted(ranked, key=lambda variant: variant.rank))
