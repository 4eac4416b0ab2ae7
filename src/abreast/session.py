"""`init`: the one World of this process, and the settings that go with it."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from abreast import settings
from abreast.cluster.cores import user_threads
from abreast.comm.fingerprint import Call
from abreast.comm.rendezvous.connection import Connection
from abreast.errors import ConfigError, call_site, whole_number
from abreast.events import Events
from abreast.runtime.device import parse_device
from abreast.runtime.threads import Threads
from abreast.world import World


@dataclass
class _Process:
    """The only global state in abreast."""

    connection: Connection | None = None
    world: World | None = None
    timeout: float = settings.DEFAULT_TIMEOUT


_process = _Process()


def init(
    *,
    seed: int | None = None,
    device: str | torch.device | None = None,
    bitwise: bool | None = None,
    timeout: float | timedelta | None = None,
) -> World:
    """Join the other processes, under any launcher or none, and return the World.

    Args:
        seed: Seeds torch, NumPy and `random` alike on every rank. By default, rank 0's
            `torch.initial_seed()`.
        device: By default ABREAST_DEVICE, else this rank's accelerator, else the CPU.
        bitwise: Give the same bits at any number of processes. Loaders for training then need
            a `micro_batch_size`. By default, False.
        timeout: Seconds without any progress after which a waiting rank raises `Stalled`. By
            default ABREAST_TIMEOUT, else 1800.

    A second call returns the same World, and raises if an argument that it gives conflicts.
    """
    if seed is not None and whole_number("seed", seed, least=0) >= 2**64:
        raise ConfigError(f"seed must be below 2**64, not {seed}.")
    if bitwise not in (None, False, True):
        raise ConfigError(f"bitwise must be True or False, not {bitwise!r}.")
    if _process.world is not None:
        _refuse_conflicts(_process.world, seed, parse_device(device), bitwise, timeout)
        return _process.world

    connection = connect(device=device, timeout=timeout)
    _refuse_another_device(connection.scope.device, parse_device(device))
    _process.timeout = settings.timeout(timeout)
    connection.watch(_process.timeout, is_given=timeout is not None)
    facts = ("seed", str(seed)), ("bitwise", str(bool(bitwise)))
    call = Call("abreast.init()", facts, "Every rank must pass the same seed and bitwise.")
    common = connection.scope.world.agree(
        call, torch.initial_seed() if seed is None else int(seed)
    ).values[0]
    torch.manual_seed(common)
    np.random.seed(common % 2**32)
    random.seed(common)

    events = Events()
    if bitwise:
        _make_deterministic()
    threads = (
        Threads(connection.cores) if not bitwise and user_threads(os.environ) is None else None
    )
    _process.world = World(connection, events, threads, seed=common, bitwise=bool(bitwise))
    _let_commands_watch(connection, events, bool(bitwise))
    return _process.world


def connect(
    *,
    device: str | torch.device | None = None,
    timeout: float | timedelta | None = None,
    backend: str | None = None,
) -> Connection:
    """Return this process's connection, making it if there is none. It seeds and sets nothing."""
    if _process.connection is None:
        _process.connection = Connection(
            device=parse_device(settings.variable("ABREAST_DEVICE") if device is None else device),
            transport=settings.transport(),
            timeout=settings.timeout(timeout),
            backend=backend,
        )
    return _process.connection


def connected() -> Connection | None:
    """Return this process's connection if it has one. It never makes one."""
    return _process.connection


def _let_commands_watch(connection: Connection, events: Events, bitwise: bool) -> None:
    # Taken out of the environment, since a program that this one starts is no part of the run.
    if orders := os.environ.pop(settings.CHECK, None):
        from abreast.insight.check.probe import Probe

        Probe(connection.scope, events, orders, bitwise)
    if log := os.environ.pop(settings.TRACE, None):
        from abreast.insight.trace.tracer import Tracer

        Tracer(connection.scope, events, log)


def _refuse_conflicts(
    world: World,
    seed: int | None,
    device: torch.device | None,
    bitwise: bool | None,
    timeout: float | timedelta | None,
) -> None:
    _refuse_another_device(world.device, device)
    limit = None if timeout is None else settings.timeout(timeout)
    for name, given, current in (
        ("seed", seed, world.seed),
        ("bitwise", bitwise, world.bitwise),
        ("timeout", limit, _process.timeout),
    ):
        if given is not None and given != current:
            raise _conflict(name, given, current)


def _refuse_another_device(current: torch.device, given: torch.device | None) -> None:
    if given is not None and (given.type, given.index) not in (
        (current.type, None),
        (current.type, current.index or 0),
    ):
        raise _conflict("device", str(given), str(current))


def _conflict(name: str, given: object, current: object) -> ConfigError:
    return ConfigError(
        f"abreast.init({name}={given!r}) at {call_site()} conflicts with an earlier call, which "
        f"set {name}={current!r}. A process has one World: call `abreast.init()` to get it again."
    )


def _make_deterministic() -> None:
    # Sums within one operation are split among threads, so their number changes the bits.
    torch.set_num_threads(user_threads(os.environ) or 1)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That also fills every new tensor, which only matters to code that reads one unwritten.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined,unused-ignore]
    torch.backends.cudnn.benchmark = False
