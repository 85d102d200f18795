"""Variants on attached servers, from the servers' model lists."""

from collections.abc import Mapping
from dataclasses import replace

from hostler_backends.engines import adapter_for_listing
from hostler_backends.models.info import Format

from ..config import Settings, VariantSettings, inherit
from ..upstream.listing import Listed, Listing
from ..variants import Server, Variant


def listed_variants(settings: Settings, listings: Mapping[str, Listing]) -> dict[str, list[Variant]]:
    """Servers that list the same name share its load. Another Hostler's formats keep its order."""
    found: dict[str, list[Variant]] = {}
    for server, listing in listings.items():
        for name, listed in listing.models.items():
            formats = _formats(listed)
            for rank, remote in enumerate([f"{name}:{kind}" for kind in formats] if len(formats) > 1 else [name]):
                variant = on_server(
                    name, inherit(settings.defaults, server=server, model=remote), server, settings, listings
                )
                found.setdefault(name, []).append(replace(variant, rank=rank))
    return {name: sorted(each, key=lambda variant: variant.rank) for name, each in found.items()}


def on_server(
    name: str, own: VariantSettings, where: str, settings: Settings, listings: Mapping[str, Listing]
) -> Variant:
    server, remote = settings.servers[where], own.model or name
    listing = listings.get(where) or Listing(server.url)
    listed, stated = _find(listing, remote)
    adapter, implied = adapter_for_listing(remote, listed.owned_by if listed else None, own.continues)
    problem = listing.problem
    if problem is None and listed is None:
        problem = f"doesn't list {remote!r}. Set `model` to one that it does: {', '.join(list(listing.models)[:10])}"
    said = server.format or stated or (implied if implied is not Format.OTHER else None)
    kind = (said or own.format) if "format" in own.inherited else (own.format or said)
    return Variant(
        model=name,
        settings=own,
        format=kind or Format.OTHER,
        adapter=adapter,
        problem=problem and f"The server {where} {problem}.",
        server=Server(where, server, listing.base_url),
        parallel=own.parallel,
        context=own.context,
    )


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
