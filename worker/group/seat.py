"""A process's place in its group."""

import asyncio
import logging
import socket
from dataclasses import dataclass

from ...wire.addresses import WILDCARDS, join_address, split_address

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    peers: list[str]  # addresses where other ranks may be found
    timeout: float
    neighbours: int = 1  # ranks that share this host's cores, itself included
    place: int = 0  # among those

    @property
    def leads_host(self) -> bool:
        """Whether it is the one that takes the ports given."""
        return self.place == 0


async def reachable_address(host: str, port: int, seat: Seat) -> str:
    """Where the others can call this rank: for a wildcard, its address on the way to them."""
    if host not in WILDCARDS:
        return join_address(host, port)
    family, warned = socket.AF_INET if host == "0.0.0.0" else socket.AF_UNSPEC, False
    while True:
        for peer in seat.peers:
            try:
                found = await asyncio.get_running_loop().getaddrinfo(
                    *split_address(peer), family=family, type=socket.SOCK_DGRAM
                )
                with socket.socket(found[0][0], socket.SOCK_DGRAM) as route:
                    route.connect(found[0][4])  # this sends nothing
                    return join_address(route.getsockname()[0], port)
            except OSError as error:  # a pod's name appears only some time after the pod
                if not warned:
                    log.warning("waiting for a route to %s: %s", peer, error)
                warned = True
        await asyncio.sleep(_RETRY_SECONDS)
