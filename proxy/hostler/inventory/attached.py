"""The variants on other machines, made from the servers' model lists and from what other Hostlers offer."""

from collections.abc import Mapping
from dataclasses import replace

from hostler_backends.engines import adapter_for_listing
from hostler_backends.engines.peer import Peer, PeerEngine
from hostler_backends.models.info import Format
from hostler_backends.protocol.abilities import Ability

from ..config import Settings, VariantSettings, inherit
from ..upstream.feed import FarVariant
from ..upstream.listing import Listed, Listing
from ..variants import AnyVariant, Server, Variant


def listed_variants(settings: Settings, listings: Mapping[str, Listing]) -> dict[str, list[AnyVariant]]:
    """Returns a variant for all that the servers list, by name. Servers that list the same name share its load."""
    found: dict[str, list[AnyVariant]] = {}
    for server, listing in listings.items():
        if listing.offered is None:
            names = {name: _remote_names(name, listed) for name, listed in listing.models.items()}
        else:
            names = {far.model: [far.model] for far in listing.offered}
        for name, remote_names in names.items():
            variants = []
            for remote_name in remote_names:
                own = inherit(settings.defaults, server=server, model=remote_name)
                variants += on_server(name, own, server, settings, listings)
            found.setdefault(name, []).extend(replace(variant, rank=rank) for rank, variant in enumerate(variants))
    return {name: sorted(variants, key=lambda variant: variant.rank) for name, variants in found.items()}


def on_server(
    name: str, own: VariantSettings, server_name: str, settings: Settings, listings: Mapping[str, Listing]
) -> list[AnyVariant]:
    """Returns the variants of the model `name` on one server. There is one, unless it is a Hostler that has several."""
    server_settings = settings.servers[server_name]
    remote_name = own.model or name
    listing = listings.get(server_name) or Listing(server_settings.url)
    server = Server(server_name, server_settings, listing.base_url, listing.pin)
    offered = _offered_as(listing, remote_name, own)
    if offered:
        return [_on_hostler(name, own, server, far, offered) for far in offered]

    listed, listed_format = _find(listing, remote_name) if listing.offered is None else (None, None)
    adapter, implied_format = adapter_for_listing(remote_name, listed.owned_by if listed else None, own.continues)
    variant = Variant(
        model=name,
        settings=own,
        format=_choose_format(own, server_settings.format or listed_format or implied_format),
        adapter=adapter,
        server=server,
        concurrency=own.parallel,
        context=own.context,
        is_on_hostler=listing.is_hostler,
    )
    problem = listing.problem
    if problem is None and listed is None:
        known = listing.models if listing.offered is None else dict.fromkeys(far.model for far in listing.offered)
        problem = f"doesn't list {remote_name!r}. Set `model` to one that it does: {', '.join(list(known)[:10])}"
    return [variant.unservable(f"The server {server_name} {problem}.") if problem else variant]


def _offered_as(listing: Listing, remote_name: str, own: VariantSettings) -> list[FarVariant]:
    """Returns those of another Hostler's variants that a name selects, and of those the ones in a stated `format`."""
    offered = listing.offered_by_model.get(remote_name)
    if offered is None:
        stem, _, selector = remote_name.rpartition(":")
        offered = [far for far in listing.offered_by_model.get(stem, ()) if selector.lower() in far.selectors]
    if own.format and "format" not in own.inherited:
        return [far for far in offered if far.format is own.format] or offered
    return offered


def _on_hostler(
    name: str, own: VariantSettings, server: Server, far: FarVariant, all_far: list[FarVariant]
) -> AnyVariant:
    if len(all_far) > 1:
        # Its name in messages, and the key of its measured speed, must tell it from the others.
        shared = {selector for other in all_far if other is not far for selector in other.selectors}
        selector = next((each for each in far.selectors if each not in shared), far.id)
        own = replace(own, model=f"{far.model}:{selector}")
    abilities = {ability for ability in Ability if ability.name in far.abilities}
    if own.continues:
        abilities.add(Ability.CONTINUE)
    kind = PeerEngine if far.engine else Peer
    variant = Variant(
        model=name,
        settings=own,
        format=far.format if far.format is not Format.OTHER else _choose_format(own, server.settings.format),
        adapter=kind(model=far.model, variant_id=far.id, far_abilities=frozenset(abilities)),
        server=server,
        concurrency=own.parallel,
        context=far.context or own.context,
        is_on_hostler=True,
        far_selectors=far.selectors,
        far_quantization=far.quantization,
    )
    if far.problem is None:
        return variant
    return replace(variant.unservable(f"On {server.name}: {far.problem}"), planned=variant if abilities else None)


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
