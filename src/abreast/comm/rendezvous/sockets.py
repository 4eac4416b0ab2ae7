"""The sockets on which rank 0 waits for the others."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from abreast.cluster.network import is_loopback
from abreast.errors import ConfigError
from abreast.launch import link

_USUAL_FILES = 1024
_SOCKETS_PER_RANK = 4  # The store, the watchdog, and gloo's groups.


def allow_sockets(ranks: int) -> None:
    """Raise the limit on open files as far as a job of this size needs, and the system allows."""
    try:
        import resource
    except ImportError:  # Windows has no such limit.
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _USUAL_FILES + _SOCKETS_PER_RANK * ranks
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_listening(address: str, port: int) -> bool:
    try:
        with socket.create_connection((address, port), timeout=1) as probe:
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False


def listen_for(address: str, port: int) -> socket.socket:
    """Listen on loopback alone if `address` is loopback, and otherwise on every interface."""
    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(
        ("", port),
        family=socket.AF_INET6 if both else socket.AF_INET,
        dualstack_ipv6=both,
        backlog=socket.SOMAXCONN,
    )


def listen_for_store(address: str, port: int) -> socket.socket:
    """Left to itself, TCPStore listens on every interface, whatever address it is given."""
    try:
        if link.is_supervised() and link.STORE_SOCKET in os.environ:
            reserved = socket.socket(fileno=int(os.environ.pop(link.STORE_SOCKET)))
            if reserved.getsockname() == (address, port):
                reserved.listen(socket.SOMAXCONN)
                return reserved
            reserved.close()
        return listen_for(address, port)
    except OSError as error:
        raise ConfigError(
            f"rank 0 cannot listen on port {port} ({error.strerror}). If another job has it, set "
            "MASTER_PORT to a free one. If this job does, several processes claim to be rank 0."
        ) from None
