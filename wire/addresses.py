"""Host and port handling."""

import errno
import ipaddress
import socket

from .errors import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_address(address: str, flag: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartupError(f"{flag} takes HOST:PORT, not '{address}'")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        address = join_address(host, port)
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"{address} is already in use; choose another --port") from error
        cause = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {address}: {cause}") from error
