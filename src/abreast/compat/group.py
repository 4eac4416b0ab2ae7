"""The group that the drop-ins work in: abreast's, else torch's default one, else a group of one.

Only `join` starts a group. Everything else takes the one that is up.
"""

from __future__ import annotations

import os
from urllib.parse import parse_qs, urlsplit

import torch
import torch.distributed as dist

from abreast import session, settings
from abreast.cluster.detect import detect
from abreast.comm.group import Group
from abreast.comm.rendezvous.connection import Connection
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, warn
from abreast.runtime.device import device_in_use


def place() -> tuple[int, int]:
    """Return this process's rank and the group's size, without a word to the other ranks."""
    if connection := _connected():
        return connection.scope.rank, connection.scope.size
    return _torch_place() or (0, 1)


def enter(name: str) -> Scope:
    """Return the scope for the collective `name`, which every rank is about to call."""
    connection = _connected() or _adopt(None)
    scope = connection.scope if connection else Scope(Group(), torch.device("cpu"))
    scope.enter(name)
    return scope


def join(
    *, device: torch.device | None = None, backend: str | None = None, url: str | None = None
) -> Connection | None:
    """Connect to the other processes, with torch's default group up. Alone, return None.

    `backend` and `url` are those of `init_process_group`. A group that is up is kept as it is.
    """
    connection = _connected()
    if connection is None and _torch_place() is None:
        return _start(device, backend, url or "env://")
    connection = connection or _adopt(device)
    if connection is None or connection.size == 1:
        return None
    if _torch_place() is None:
        _restart_default_group(connection, backend)
    return connection


def _torch_place() -> tuple[int, int] | None:
    is_up = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_up else None


def _connected() -> Connection | None:
    connection, theirs = session.connected(), _torch_place()
    if connection and theirs and theirs != (connection.rank, connection.size):
        raise ConfigError(
            f"at {call_site()}, this process is rank {theirs[0]} of {theirs[1]} in torch's default "
            f"group, but it joined abreast earlier as rank {connection.rank} of {connection.size}. "
            "Start torch's group first, and abreast adopts it."
        )
    return connection


def _adopt(device: torch.device | None) -> Connection | None:
    theirs = _torch_place()
    if theirs is None or theirs[1] == 1:
        return None
    # Whoever started the group may have chosen a GPU too, which must stay the current one.
    return session.connect(device=device or settings.variable("ABREAST_DEVICE") or device_in_use())


def _start(device: torch.device | None, backend: str | None, url: str) -> Connection | None:
    parts = urlsplit(url)
    if "rank" in parse_qs(parts.query):
        dist.init_process_group(backend, init_method=url)
        return _adopt(device)

    variables = _rendezvous_at(url)
    placement = detect({**os.environ, **variables})
    if placement.size == 1:
        for message in placement.warnings:
            warn(message)
        return None
    if parts.scheme not in ("env", "tcp"):
        dist.init_process_group(backend, url, rank=placement.rank, world_size=placement.size)
        return _adopt(device)
    # Not through torch's own rendezvous, whose store listens on every interface.
    os.environ.update(
        variables, MASTER_ADDR=str(placement.address), MASTER_PORT=str(placement.port)
    )
    return session.connect(device=device, backend=backend)


def _rendezvous_at(url: str) -> dict[str, str]:
    """Return the variables that say what `url` says."""
    parts = urlsplit(url)
    if parts.scheme == "env":
        return {}
    if "://" in url and parts.scheme != "tcp":
        return {"MASTER_ADDR": url}  # The ranks meet there, so no host is missing.
    port = parts.netloc.rpartition(":")[2]
    if not (parts.scheme == "tcp" and parts.hostname and port.isdecimal()):
        raise ConfigError(
            f"dist_url={url!r} at {call_site()} says nowhere to meet. Write 'tcp://host:port', "
            "'file:///path' or 'env://'."
        )
    variables = {"MASTER_ADDR": parts.hostname, "MASTER_PORT": port}
    if port != settings.variable("MASTER_PORT"):
        variables["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # torchrun serves only its own port.
    return variables


def _restart_default_group(connection: Connection, backend: str | None) -> None:
    """Follow a `destroy_process_group()`, which abreast's own connection outlives."""
    assert connection.store is not None
    count = connection.store.add(f"restarts of the default group/{connection.rank}", 1)
    store = dist.PrefixStore(f"default {count}", connection.store)
    dist.init_process_group(backend, store=store, rank=connection.rank, world_size=connection.size)
