"""The port for paired machines. It is open only while there is one, or a token that one could still use."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

import msgspec

from .. import descriptors
from ..config import Address, ConfigError
from ..errors import HostlerError
from ..inventory import Inventory
from ..pairing import certificate
from ..pairing.addresses import Beacon, own_addresses
from ..pairing.invitations import invitation_for, redeem
from ..pairing.store import Guest, PairingError, Pairings, changing_pairings, digest, read_pairings
from .feed import Feeds
from .listen import listen

log = logging.getLogger("hostler")

_POLL_SECONDS = 0.5
# The second one keeps a guest that is asleep from holding up a stop.
_TLS_TIMEOUTS = {"ssl_handshake_timeout": 10, "ssl_shutdown_timeout": 3}


class JoinRequest(msgspec.Struct):
    """The body of POST /hostler/join."""

    secret: str
    name: str
    earlier_key: str = ""


class Guests:
    """Follows the file of pairings: it opens and closes the port, knows the guests' keys, and hands the hosts on."""

    new_connection: Callable[[], asyncio.Protocol]
    """Makes the protocol for a guest's connection. It must be set before `run` is called."""

    def __init__(self, address: Address, inventory: Inventory, feeds: Feeds) -> None:
        self.address = address  # It is `pair_listen`, which a reload may change.
        self.pairings = Pairings()
        self.port: int | None = None  # It is None while the port is closed.
        self.fingerprint: str | None = None  # That of the certificate with which the port was opened.
        self.problem: str | None = None
        self._inventory = inventory
        self._feeds = feeds
        self._opened_for: tuple[Address, str | None] | None = None
        self._listeners: list[asyncio.Server | asyncio.DatagramTransport] = []
        self._reading = asyncio.Lock()

    def status(self) -> dict[str, object]:
        """Says what `hostler pair` needs to know. The start of a hash tells it that its token has been noticed."""
        return {
            "port": self.port,
            "addresses": self._feeds.addresses if self.port else (),
            "fingerprint": self.fingerprint,
            "guests": [guest.name for guest in self.pairings.guests],
            "hosts": [host.name for host in self.pairings.hosts],
            "invitations": [each.secret_hash[:8] for each in self.pairings.invitations if not each.is_used],
            "problem": self.problem,
        }

    def guest_with(self, key: str) -> Guest | None:
        # Only hashes are compared, so the time that this takes says nothing about a key.
        key_hash = digest(key)
        return next((guest for guest in self.pairings.guests if guest.key_hash == key_hash), None)

    async def admit(self, request: JoinRequest) -> dict[str, str]:
        """Exchanges a token's secret for a key."""
        try:
            # A wrong secret is refused without touching the disk.
            invitation_for(self.pairings, request.secret)
            async with self._reading:
                name, key, self.pairings = await asyncio.to_thread(_redeem, request)
        except PairingError as error:
            raise HostlerError(401, "invalid_token", str(error)) from None
        log.info("the machine %s has paired, and may use this one's models", name)
        return {"name": name, "key": key}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                await self.refresh()
        finally:
            self.close()

    async def refresh(self) -> None:
        """Reads the pairings, and acts on them. If they can't be read, the last ones stay."""
        problem = None
        try:
            async with self._reading:
                self.pairings = await asyncio.to_thread(read_pairings)
            await self._inventory.follow(self.pairings.hosts)
            await self._open_or_close()
        except (PairingError, ConfigError) as error:
            problem = str(error)
        if problem and problem != self.problem and not descriptors.are_exhausted():
            log.error("pairing: %s", problem)
        self.problem = problem

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()
        self.port = None
        self._opened_for = None

    async def _open_or_close(self) -> None:
        if not self.pairings.expects_guests:
            self.close()
            return
        with suppress(OSError):
            self._feeds.addresses = tuple(await asyncio.to_thread(own_addresses, self.address.host))
        fingerprint = await asyncio.to_thread(certificate.own_fingerprint) or self.fingerprint
        if self._opened_for != (self.address, fingerprint):
            self.close()
            await self._open(fingerprint)

    async def _open(self, fingerprint: str | None) -> None:
        loop = asyncio.get_running_loop()
        context = await asyncio.to_thread(certificate.server_context)
        sockets = listen(self._with_usable_host(), setting="`pair_listen`")
        port = sockets[0].getsockname()[1]
        for each in sockets:
            options = {"sock": each, "ssl": context, **_TLS_TIMEOUTS}
            self._listeners.append(await loop.create_server(self.new_connection, **options))  # type: ignore[call-overload]
        if self.address.host in ("0.0.0.0", "::"):
            # Without it, guests still find this machine by the addresses and the name that they know.
            with suppress(OSError):
                beacon, _ = await loop.create_datagram_endpoint(lambda: Beacon(fingerprint or ""), ("0.0.0.0", port))
                self._listeners.append(beacon)
        self.port = port
        self.fingerprint = fingerprint
        self._opened_for = (self.address, fingerprint)
        log.info("paired machines can connect on port %d", port)

    def _with_usable_host(self) -> Address:
        if self.address.host == "::" and not socket.has_dualstack_ipv6():
            return Address("0.0.0.0", self.address.port)
        return self.address


def _redeem(request: JoinRequest) -> tuple[str, str, Pairings]:
    with changing_pairings() as pairings:
        name, key = redeem(pairings, request.secret, request.name, request.earlier_key)
    return name, key, pairings
