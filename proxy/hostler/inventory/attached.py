"""The variants on attached servers, made from the servers' model lists."""

from collections.abc import Mapping
from dataclasses import replace

from hostler_backends.engines import adapter_for_listing
from hostler_backends.models.info import Format

from ..config import Settings, VariantSettings, inherit
from ..upstream.listing import Listed, Listing
from ..variants import AnyVariant, Server, Variant


def listed_variants(settings: Settings, listings: Mapping[str, Listing]) -> dict[str, list[AnyVariant]]:
    """Returns a variant for all that the servers list, by name. Servers that list the same name share its load."""
    found: dict[str, list[AnyVariant]] = {}
    for server, listing in listings.items():
        for name, listed in listing.models.items():
            for rank, remote_name in enumerate(_remote_names(name, listed)):
                own = inherit(settings.defaults, server=server, model=remote_name)
                variant = on_server(name, own, server, settings, listings)
                found.setdefault(name, []).append(replace(variant, rank=rank))
    return {name: sorted(variants, key=lambda variant: variant.rank) for name, variants in found.items()}


def on_server(
    name: str, own: VariantSettings, server_name: str, settings: Settings, listings: Mapping[str, Listing]
) -> AnyVariant:
    """Returns the variant of the model `name` on one server. It is unservable unless the server lists it now."""
    server = settings.servers[server_name]
    remote_name = own.model or name
    listing = listings.get(server_name) or Listing(server.url)
    listed, listed_format = _find(listing, remote_name)
    adapter, implied_format = adapter_for_listing(remote_name, listed.owned_by if listed else None, own.continues)
    variant = Variant(
        model=name,
        settings=own,
        format=_choose_format(own, server.format or listed_format or implied_format),
        adapter=adapter,
        server=Server(server_name, server, listing.base_url),
        concurrency=own.parallel,
        context=own.context,
    )
    problem = listing.problem
    if problem is None and listed is None:
        names = ", ".join(list(listing.models)[:10])
        problem = f"doesn't list {remote_name!r}. Set `model` to one that it does: {names}"
    return variant.unservable(f"The server {server_name} {problem}.") if problem else variant


def _choose_format(own: VariantSettings, of_server: Format | None) -> Format:
    """A variant's own `format` wins over what is known of its server, and that wins over an inherited `format`."""
    if own.format and "format" not in own.inherited:
        return own.format
    return of_server or own.format or Format.OTHER


def _remote_names(name: str, listed: Listed) -> list[str]:
    """Returns a name for each format in which another Hostler has the model, in that Hostler's order."""
    formats = _formats(listed)
    return [f"{name}:{kind}" for kind in formats] if len(formats) > 1 else [name]


def _formats(listed: Listed) -> list[Format]:
    if listed.owned_by != "hostler" or not isinstance(listed.formats, list):
        return []
    return [Format(kind) for kind in listed.formats if kind in tuple(Format)]


def _find(listing: Listing, remote_name: str) -> tuple[Listed | None, Format | None]:
    """Returns a server's entry for a name, and the format if the entry or the name's selector leaves only one."""
    listed = listing.models.get(remote_name) or listing.models.get(f"{remote_name}:latest")
    if listed:
        formats = _formats(listed)
        return listed, formats[0] if len(formats) == 1 else None
    stem, _, selector = remote_name.rpartition(":")
    listed = listing.models.get(stem)
    if listed and selector in _formats(listed):
        return listed, Format(selector)
    return None, None
