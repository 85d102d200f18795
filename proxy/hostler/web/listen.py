"""Opens the listening sockets, and checks that their address is safe to listen on."""

import errno
import ipaddress
import socket

from ..config import Address, ConfigError, Settings

_BACKLOG = 2048


def check_exposure(settings: Settings) -> None:
    """Refuses settings that would open Hostler to the network without a key, unless they ask for just that."""
    if settings.api_keys or settings.open_to_network:
        return
    if all(ipaddress.ip_address(ip).is_loopback for ip in _resolve(settings.listen)):
        return
    raise ConfigError(
        f"{settings.listen_place}: {settings.listen} would let anyone on the network use your models. "
        "Set `api_keys` in the config, or `open_to_network: true` if that is what you want."
    )


def listen(address: Address, setting: str = "--listen or `listen`") -> list[socket.socket]:
    """Opens a listening socket on each IP address of the host, all with the same port."""
    sockets: list[socket.socket] = []
    port = address.port
    for ip in _resolve(address):
        family = socket.AF_INET6 if _is_ipv6(ip) else socket.AF_INET
        try:
            listener = socket.create_server((ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=ip == "::")
        except OSError as error:
            if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue  # IPv6 is off on this machine, and the IPv4 socket is enough.
            reason = "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror
            message = f"Can't listen on {address}: {reason}. Choose another with {setting}."
            raise ConfigError(message) from None
        sockets.append(listener)
        # For port 0 the system has now chosen a free port, which the other sockets must share.
        port = listener.getsockname()[1]
    return sockets


def _resolve(address: Address) -> list[str]:
    """Returns the IP addresses of the host, with IPv4 before IPv6."""
    if address.host == "localhost":
        return ["127.0.0.1", "::1"]
    try:
        entries = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        message = f"Can't listen on {address}: there is no such host. Use localhost or an IP address."
        raise ConfigError(message) from None
    ips = {str(socket_address[0]) for *_, socket_address in entries}
    return sorted(ips, key=_is_ipv6)


def _is_ipv6(ip: str) -> bool:
    return ":" in ip
