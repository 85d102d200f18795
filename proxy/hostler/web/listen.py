"""Opens the listening sockets."""

import errno
import ipaddress
import socket

from ..config import Address, ConfigError, Settings


def check_exposure(settings: Settings) -> None:
    if not (settings.api_keys or settings.open_to_network) and not all(
        ipaddress.ip_address(host).is_loopback for host in _hosts(settings.listen)
    ):
        raise ConfigError(
            f"{settings.listen_place}: {settings.listen} would let anyone on the network use your models. "
            "Set `api_keys` in the config, or `open_to_network: true` if that is what you want."
        )


def listen(address: Address) -> list[socket.socket]:
    sockets: list[socket.socket] = []
    for host in _hosts(address):
        port = sockets[0].getsockname()[1] if sockets else address.port  # port 0 takes any free one
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            sockets.append(socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::"))
        except OSError as error:
            if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue  # IPv6 is off on this machine
            reason = "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror
            raise ConfigError(
                f"Can't listen on {address}: {reason}. Choose another with --listen or `listen`."
            ) from None
    return sockets


def _hosts(address: Address) -> list[str]:
    if address.host == "localhost":
        return ["127.0.0.1", "::1"]
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"Can't listen on {address}: there is no such host. Use localhost or an IP address."
        ) from None
    return sorted({str(entry[4][0]) for entry in found}, key=lambda host: ":" in host)
