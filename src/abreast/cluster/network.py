"""Find the network interface on which the other hosts of a job can reach this one."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Callable

import psutil

_ANY_PORT = 9


def is_loopback(address: str) -> bool:
    """Whether `address` means "this host" wherever it is used. A host's own name never does.

    >>> [is_loopback(address) for address in ("LocalHost", "127.0.1.1", "::1", "127.example.org")]
    [True, True, True, False]
    """
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def choose_interface(rank_0_address: str, first: Callable[[str | None], str | None]) -> str | None:
    """Return the interface that leads to rank 0, or from rank 0's host to another.

    Every rank must call it: `first` returns the argument of the lowest rank that has one. The
    result is None where no route leaves this host.

    Left to itself, gloo offers its peers whatever address the host's own name has. On Debian
    and Ubuntu that is a loopback address, and so then is rank 0's, as its own host sees it.
    """
    own = source_address(rank_0_address)
    outward = first(own)
    address = own or (outward and source_address(outward))
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def source_address(host: str) -> str | None:
    """Return the address from which packets go to `host`, unless that is loopback. None are sent.

    >>> source_address("127.0.0.1") is None
    True
    """
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, target in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                address: str = probe.getsockname()[0]
        except OSError:
            continue
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return None
