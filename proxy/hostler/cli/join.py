"""`hostler join`: takes a token that `hostler pair` printed, and from then on serves that machine's models here."""

import asyncio
import time
from argparse import Namespace
from contextlib import closing, suppress
from typing import Any

import msgspec

from ..config import load_settings
from ..logs import printable
from ..pairing.addresses import locate, short_host_name
from ..pairing.certificate import own_fingerprint
from ..pairing.invitations import Token, expired, free_name, plain_name
from ..pairing.store import Host, changing_pairings, read_pairings
from ..upstream.client import Client
from ..upstream.connection import Broken, WrongCertificate
from ..variants import Pin
from . import CommandError
from .remote import Remote

_ANSWER_SECONDS = 20
_MAX_NAMES_SHOWN = 10


def run(arguments: Namespace) -> None:
    token = Token.parse("".join(arguments.token))
    fingerprint = token.fingerprint.hex()
    if fingerprint == own_fingerprint():
        raise CommandError("This token is this machine's own. Run the line on the other machine.")
    # Whatever could fail here is done before the token is spent.
    remote = Remote(arguments)
    with changing_pairings() as pairings:
        earlier = next((host for host in pairings.hosts if host.fingerprint == fingerprint), None)
    name = _choose_name(arguments, token, earlier)

    address, key = asyncio.run(_redeem(token, earlier.key if earlier else ""))
    addresses = list(dict.fromkeys([address, *token.addresses]))
    with changing_pairings() as pairings:
        others = [host for host in pairings.hosts if host.fingerprint != fingerprint]
        pairings.hosts = [*others, Host(name, addresses, token.port, fingerprint, key, time.time())]
    print(f"Paired with {name}, at {address}.")
    print(_what_is_served(remote, name))


def _choose_name(arguments: Namespace, token: Token, earlier: Host | None) -> str:
    paired = {host.name for host in read_pairings().hosts if host != earlier}
    wanted = plain_name(arguments.name or token.name)
    if wanted in paired and (arguments.name or not earlier):
        fix = f"If it is the same machine, run `hostler pair --revoke {wanted}` first. If not, give another --name."
        raise CommandError(f"A machine called {wanted} is paired already, with another certificate. {fix}")
    taken = paired | {name.lower() for name in load_settings(arguments.config, only=("servers",)).servers}
    if arguments.name is None:
        return earlier.name if earlier else free_name(token.name, taken)
    if free_name(arguments.name, taken) != arguments.name.lower():
        rule = "It takes up to 40 letters, digits, - and _, and can't be a server's, a format or a quantisation."
        raise CommandError(f"{arguments.name!r} can't be the machine's name. {rule}")
    return str(arguments.name.lower())


async def _redeem(token: Token, earlier_key: str) -> tuple[str, str]:
    """Returns the address at which the host answered, and the key that it gave."""
    fingerprint = token.fingerprint.hex()
    body = msgspec.json.encode({"secret": token.secret, "name": short_host_name(), "earlier_key": earlier_key})
    try:
        address = await locate(token.addresses, token.port, fingerprint)
        client = Client(f"https://hostler:{token.port}", pin=Pin(fingerprint, address))
        async with asyncio.timeout(_ANSWER_SECONDS):
            with closing(await client.post("/hostler/join", [body], headers="")) as connection:
                answer = msgspec.json.decode(await connection.read_all(2**16))
    except WrongCertificate as broken:
        raise CommandError(f"The other machine {broken}. Nothing was sent to it.") from None
    except (Broken, TimeoutError) as broken:
        if token.expires_at <= time.time():
            raise expired() from None
        fix = "Check that its Hostler runs and that no firewall is in the way. The token may also have been withdrawn."
        raise CommandError(f"The other machine {str(broken) or 'gave no answer'}. {fix}") from None
    if "key" not in answer:
        raise CommandError(printable(answer["error"]["message"]))
    return address, answer["key"]


def _what_is_served(remote: Remote, name: str) -> str:
    def is_up(status: dict[str, Any]) -> bool:
        return any(each["name"] == name and not each["problem"] for each in status.get("machines", ()))

    with suppress(CommandError):
        status = remote.wait_for_status(is_up)
        if status is None:
            return f"The Hostler at {remote.url} doesn't have it yet. `hostler status` says why."
        models = [
            printable(model["name"])
            for model in status["models"]
            if any(variant["machine"] == name for variant in model["variants"])
        ]
        more = f" and {len(models) - _MAX_NAMES_SHOWN} more" if len(models) > _MAX_NAMES_SHOWN else ""
        return f"Served here now: {', '.join(models[:_MAX_NAMES_SHOWN])}{more}." if models else "It has no models yet."
    return "Its models will be served here once Hostler runs. Start it with `hostler serve`."
