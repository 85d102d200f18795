"""Where a host can be reached, and how a guest finds one whose address has changed.

A guest first tries every address and name that it knows. If none answers, it broadcasts the host's fingerprint on its
own networks, to the host's port, and the host answers by repeating it. Anybody could give that answer, so it is only
another address to try: the certificate decides.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

import psutil

from ..upstream.client import Client
from ..upstream.connection import Broken, WrongCertificate
from ..variants import Pin

_EVERYWHERE = ("0.0.0.0", "::")
_MAX_ADDRESSES = 8
_ANSWER_SECONDS = 0.5
_SEARCH_SECONDS = 3


def short_host_name() -> str:
    return socket.gethostname().partition(".")[0]


def own_addresses(listening_on: str) -> list[str]:
    """Lists the addresses, and then the name, by which other machines may reach a port on this host."""
    if listening_on not in _EVERYWHERE:
        return [listening_on]
    families = (socket.AF_INET,) if listening_on == "0.0.0.0" else (socket.AF_INET, socket.AF_INET6)
    interfaces = [each for family in families for each in _interfaces(family)]
    return [*(str(each.ip) for each in interfaces[:_MAX_ADDRESSES]), f"{short_host_name()}.local"]


def _interfaces(family: int) -> list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]:
    found = []
    statistics = psutil.net_if_stats()
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == family and name in statistics and statistics[name].isup:
                mask = f"/{entry.netmask}" if family == socket.AF_INET and entry.netmask else ""
                found.append(ipaddress.ip_interface(entry.address.partition("%")[0] + mask))
    # An IPv6 address on the link means nothing without the other machine's name for that link.
    return [each for each in found if not (each.is_loopback or (each.version == 6 and each.is_link_local))]


async def locate(addresses: Iterable[str], port: int, fingerprint: str) -> str:
    """Returns an address at which the holder of this certificate answers, or raises Broken."""
    addresses = list(addresses)
    failures: list[Broken] = []
    found: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def attempt(address: str) -> None:
        try:
            await Client(f"https://hostler:{port}", pin=Pin(fingerprint, address)).connect_and_close()
        except Broken as broken:
            failures.append(broken)
        else:
            if not found.done():
                found.set_result(address)

    async def search() -> None:
        await asyncio.sleep(_ANSWER_SECONDS)
        if not all(map(_is_loopback, addresses)):
            await asyncio.gather(*map(attempt, await _ask_the_network(port, fingerprint)))

    attempts = asyncio.gather(*map(attempt, addresses), search())
    try:
        endings: list[asyncio.Future[Any]] = [found, attempts]
        await asyncio.wait(endings, timeout=_SEARCH_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        attempts.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.wait([attempts])
            attempts.exception()
    if found.done():
        return found.result()
    wrong = [failure for failure in failures if isinstance(failure, WrongCertificate)]
    raise wrong[0] if wrong else Broken(f"doesn't answer on port {port} of {', '.join(addresses)}")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _question(fingerprint: str) -> bytes:
    return f"hostler? {fingerprint[:16]}".encode()


def _answer(fingerprint: str) -> bytes:
    return f"hostler! {fingerprint[:16]}".encode()


async def _ask_the_network(port: int, fingerprint: str) -> list[str]:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.setblocking(False)
        for interface in _interfaces(socket.AF_INET):
            with suppress(OSError):
                sender.sendto(_question(fingerprint), (str(interface.network.broadcast_address), port))
        await asyncio.sleep(_ANSWER_SECONDS)
        return [address for data, address in _received(sender) if data == _answer(fingerprint)]
    return []


def _received(receiver: socket.socket) -> Iterator[tuple[bytes, str]]:
    with suppress(OSError):
        for _ in range(_MAX_ADDRESSES):
            data, (address, _) = receiver.recvfrom(100)
            yield data, address


class Beacon(asyncio.DatagramProtocol):
    """Answers the guests that look for this host, and nobody else."""

    def __init__(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.DatagramTransport, transport)

    def datagram_received(self, data: bytes, sender: tuple[str, int]) -> None:
        if data == _question(self._fingerprint):
            self._transport.sendto(_answer(self._fingerprint), sender)
