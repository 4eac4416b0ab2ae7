"""What the doctor learns. Nothing here needs torch, since that may be what is broken."""

from __future__ import annotations

import os
import platform
import shutil
import socket
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from abreast.cluster.cores import affinity, cpu_quota, user_threads
from abreast.launch.gpus import count_gpus

SHARED_MEMORY = "/dev/shm"


class Host(NamedTuple):
    """A host as one process sees it."""

    name: str
    software: str
    cpus: int
    allowed: int
    """The CPUs on which the process may run."""
    quota: float | None
    threads: int | None
    """What OMP_NUM_THREADS asks for."""
    shared_memory: int | None
    """Its free bytes."""
    gpus: int
    """Those that NVIDIA's driver shows to the process."""


class Rank(NamedTuple):
    """One rank's account of the trial."""

    host: Host
    cores: float
    """Its share of the host's."""
    device: str
    """The kind, such as `cuda`."""
    model: str
    hardware: str
    """The same for ranks of a host that share a device."""
    is_chosen: bool
    """Whether ABREAST_DEVICE names the device."""
    operations: float
    """Those of a matrix product on the device, in a second."""
    is_right: bool
    """Whether every sum was."""
    warnings: list[str]


class Trial(NamedTuple):
    ranks: list[Rank]
    transport: str
    latency: float
    """The seconds for the sum of one number."""
    bandwidth: float
    """The bytes of a large tensor that are summed in a second."""
    is_compiled: bool = False
    """Whether sums through shared memory take the compiled path."""


def look_at_host() -> Host:
    free = None
    with suppress(OSError):
        free = shutil.disk_usage(SHARED_MEMORY).free
    versions = (f"{name} {_version(name)}" for name in ("abreast", "torch"))
    return Host(
        socket.gethostname(),
        ", ".join([*versions, f"Python {platform.python_version()}"]),
        os.cpu_count() or 1,
        len(affinity()),
        cpu_quota(),
        user_threads(os.environ),
        free,
        count_gpus(os.environ),
    )


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "(not installed)"
