"""`hostler pair`: invites another machine to use this one's models, or lists or revokes the pairings."""

import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from ..pairing import certificate
from ..pairing.addresses import short_host_name
from ..pairing.invitations import LIFETIME_SECONDS, Token, invite, plain_name
from ..pairing.store import changing_pairings, digest, read_pairings
from . import CommandError, Unreachable
from .remote import Remote
from .tables import console, table

_COLUMNS = ("MACHINE", "ROLE", "STATE", "ADDRESS", "PAIRED")


def run(arguments: Namespace) -> None:
    if arguments.list:
        _list(Remote(arguments))
    elif arguments.revoke:
        _revoke(plain_name(arguments.revoke), Remote(arguments))
    else:
        _invite(Remote(arguments))


def _invite(remote: Remote) -> None:
    try:
        remote.call("GET", "/hostler/status")
    except Unreachable:
        fix = "Start one with `hostler serve` or `hostler service install`, and run this again."
        raise CommandError(f"No Hostler is running at {remote.url}. {fix}") from None
    with changing_pairings() as pairings:
        certificate.create_if_missing()
        secret, expires_at = invite(pairings)
    fingerprint = certificate.own_fingerprint()

    def has_opened(status: dict[str, Any]) -> bool:
        pairing = status.get("pairing", {})
        knows_token = digest(secret)[:8] in pairing.get("invitations", ())
        return bool(
            pairing.get("problem") or (knows_token and pairing["port"] and pairing["fingerprint"] == fingerprint)
        )

    status = remote.wait_for_status(has_opened)
    problem = status["pairing"]["problem"] if status else _unnoticed(remote)
    if problem or not (status and fingerprint):
        with changing_pairings() as pairings:
            pairings.invitations = [each for each in pairings.invitations if each.secret_hash != digest(secret)]
        raise CommandError(problem)
    pairing = status["pairing"]
    token = Token(
        short_host_name(), pairing["addresses"], pairing["port"], bytes.fromhex(fingerprint), secret, expires_at
    )
    print(f"Run this on the machine that is to use these models. It works once, for {LIFETIME_SECONDS // 60} minutes.")
    print(f"\nhostler join {token}\n")
    print(f"That machine must be able to reach port {pairing['port']} here.")


def _unnoticed(remote: Remote) -> str:
    return f"The Hostler at {remote.url} didn't notice the token. Run this as the user that it runs as, or restart it."


def _list(remote: Remote) -> None:
    pairings = read_pairings()
    states = {}
    with suppress(CommandError):
        machines = remote.call("GET", "/hostler/status").get("machines", ())
        states = {machine["name"]: machine["problem"] or "up" for machine in machines}
    rows: list[tuple[object, ...]] = []
    for host in pairings.hosts:
        rows.append(
            (host.name, "its models are served here", states.get(host.name), host.addresses[0], _day(host.paired_at))
        )
    for guest in pairings.guests:
        rows.append((guest.name, "may use this machine's models", None, None, _day(guest.paired_at)))
    if rows:
        console().print(table(_COLUMNS, rows))
    else:
        print("No machine is paired. Run `hostler pair` on the one that has the models.")


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _revoke(name: str, remote: Remote) -> None:
    with changing_pairings() as pairings:
        names = sorted({each.name for each in pairings.hosts} | {each.name for each in pairings.guests})
        if name not in names:
            fix = f"The paired machines are {', '.join(names)}." if names else "No machine is paired."
            raise CommandError(f"There is no pairing with {name!r}. {fix}")
        pairings.hosts = [host for host in pairings.hosts if host.name != name]
        pairings.guests = [guest for guest in pairings.guests if guest.name != name]

    def has_forgotten(status: dict[str, Any]) -> bool:
        pairing = status.get("pairing", {})
        return name not in (*pairing.get("guests", ()), *pairing.get("hosts", ()))

    with suppress(CommandError):
        remote.wait_for_status(has_forgotten)
    print(f"The pairing with {name} has ended here. To have {name} forget it too, revoke it there.")
