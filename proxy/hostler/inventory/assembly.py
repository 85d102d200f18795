"""Builds a catalog from the settings, what is on the disk and what the servers list."""

import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hostler_backends.engines import adapter_for_listing
from hostler_backends.models import describe
from hostler_backends.models.info import Format, ModelError
from hostler_backends.models.source import Repo

from .. import variants
from ..catalog import Catalog, Model
from ..config import ModelSettings, Settings, VariantSettings, inherit
from ..upstream.listing import Listed, Listing
from ..variants import Server, Variant

_APPLE_SILICON = sys.platform == "darwin" and platform.machine() == "arm64"
DEFAULT_ORDER = ["mlx", "gguf"] if _APPLE_SILICON else ["gguf", "mlx"]


@dataclass(frozen=True)
class Assembly:
    settings: Settings
    listings: Mapping[str, Listing] = field(default_factory=dict)
    download_failures: Mapping[Repo, str] = field(default_factory=dict)

    def catalog(self) -> Catalog:
        """Reads files, so keep it off the event loop. A configured name hides the same name on a server."""
        models = {name: self._configured(name, model) for name, model in self.settings.models.items()}
        taken = {*models, *(alias for model in models.values() for alias in model.aliases)}
        return Catalog([*models.values(), *(model for model in self._attached() if model.name not in taken)])

    def _configured(self, name: str, model: ModelSettings) -> Model:
        built = [self._variant(name, settings) for settings in model.variants]
        order = [kind for kind in model.prefer if kind in tuple(Format)] or DEFAULT_ORDER

        def place(variant: Variant) -> tuple[int, int]:
            twin = next(index for index, other in enumerate(built) if other is variant or _same_copy(variant, other))
            return order.index(variant.format) if variant.format in order else len(order), twin

        places = sorted(set(map(place, built)))
        ranked = (replace(variant, rank=places.index(place(variant))) for variant in built)
        return Model(name, tuple(sorted(ranked, key=lambda variant: variant.rank)), model.aliases)

    def _variant(self, name: str, settings: VariantSettings) -> Variant:
        if settings.command:
            return variants.from_command(name, settings, settings.command)
        if settings.server:
            return self._on_server(name, settings, settings.server)
        source = settings.source
        path = source.downloaded() if isinstance(source, Repo) else source
        try:
            if path:
                return variants.from_file(name, settings, describe(path))
            problem = f"{source} has not been downloaded yet."
        except ModelError as error:
            problem = str(error)
        if isinstance(source, Repo):
            problem = self.download_failures.get(source, problem)
        return variants.unusable(name, settings, problem)

    def _attached(self) -> list[Model]:
        """Servers that list the same name share its load. Another Hostler's formats keep its order."""
        found: dict[str, list[Variant]] = {}
        for server, listing in self.listings.items():
            for name, listed in listing.models.items():
                formats = _formats(listed)
                for rank, remote in enumerate([f"{name}:{kind}" for kind in formats] if len(formats) > 1 else [name]):
                    settings = inherit(self.settings.defaults, server=server, model=remote)
                    found.setdefault(name, []).append(replace(self._on_server(name, settings, server), rank=rank))
        return [Model(name, tuple(sorted(each, key=lambda variant: variant.rank))) for name, each in found.items()]

    def _on_server(self, name: str, settings: VariantSettings, server_name: str) -> Variant:
        server, remote = self.settings.servers[server_name], settings.model or name
        listing = self.listings.get(server_name) or Listing(server.url)
        listed, stated = _find(listing, remote)
        adapter, implied = adapter_for_listing(remote, listed.owned_by if listed else None)
        problem = listing.problem
        if problem is None and listed is None:
            problem = (
                f"doesn't list {remote!r}. Set `model` to one that it does: {', '.join(list(listing.models)[:10])}"
            )
        return Variant(
            model=name,
            settings=settings,
            format=settings.format or server.format or stated or implied,
            adapter=adapter,
            problem=problem and f"The server {server_name} {problem}.",
            server=Server(server_name, server, listing.base_url),
            parallel=settings.parallel,
            context=settings.context,
        )


def _same_copy(one: Variant, other: Variant) -> bool:
    on_servers = one.server and other.server and one.adapter and other.adapter
    return bool(on_servers) and (one.settings.model or one.model) == (other.settings.model or other.model)


def _formats(listed: Listed) -> list[Format]:
    stated = listed.formats if listed.owned_by == "hostler" and isinstance(listed.formats, list) else []
    return [Format(kind) for kind in stated if kind in tuple(Format)]


def _find(listing: Listing, remote: str) -> tuple[Listed | None, Format | None]:
    """A server's entry for a name, and its format if the server states just one."""
    if listed := listing.models.get(remote) or listing.models.get(f"{remote}:latest"):
        formats = _formats(listed)
        return listed, formats[0] if len(formats) == 1 else None
    base, _, pin = remote.rpartition(":")
    if (listed := listing.models.get(base)) and pin in _formats(listed):
        return listed, Format(pin)
    return None, None
