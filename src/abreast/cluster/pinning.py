"""On a large host, keep each rank's threads on cores of their own.

Linux takes a page from the memory node of the core that first writes to it, so a rank that stays
on one node has its memory there too.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from abreast.cluster.cores import cpu_quota, user_threads
from abreast.cluster.topology import Core, read_cores
from abreast.cluster.variables import Variables
from abreast.errors import ConfigError

LARGE_HOST = 16
"""Physical cores. With fewer, there is one memory node, and the kernel does as well."""

_MODES = {
    "auto": None,
    "on": True,
    "1": True,
    "true": True,
    "off": False,
    "0": False,
    "false": False,
}
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def pin_rank(position: int, affinities: Sequence[Collection[int]], device_type: str) -> None:
    """Pin this process where that helps. It is at `position` among its host's `affinities`."""
    if hasattr(os, "sched_setaffinity"):
        cpus = choose_cpus(position, affinities, device_type, os.environ)
        if cpus is not None:
            pin_threads(cpus)


def choose_cpus(
    position: int,
    affinities: Sequence[Collection[int]],
    device_type: str,
    environ: Mapping[str, str],
    root: Path = Path("/"),
) -> frozenset[int] | None:
    """Return the CPUs for one rank, or None to leave it as it is. All of a host's decide alike."""
    is_forced, ranks = _mode(environ), len(affinities)
    allowed = frozenset(affinities[position])
    launcher_has_pinned = any(frozenset(theirs) != allowed for theirs in affinities)
    if is_forced is False or ranks == 1 or launcher_has_pinned:
        return None
    cores = read_cores(allowed, root)
    if ranks > len(cores):
        return None
    if not is_forced and (
        # A rank with an accelerator belongs near that, which the order of ranks does not tell.
        device_type != "cpu"
        or len(cores) < LARGE_HOST
        # The host is shared, and the cores that are idle may be any.
        or (cpu_quota(root) or len(cores)) < len(cores)
        or (user_threads(environ) or 1) > len(allowed) // ranks
        or Variables(environ).first(*_OPENMP_BINDING)
    ):
        return None
    return share_of(cores, position, ranks)


def share_of(cores: Sequence[Core], position: int, ranks: int) -> frozenset[int]:
    """Return one of `ranks` runs of whole cores, which differ in length by at most one.

    Together they cover all cores, so two jobs on one host never crowd onto a part of it. They are
    equal even if one must then span two nodes, since each step waits for the slowest rank.

    >>> cores = [Core(node=n // 2, cache=0, cpus=(n, n + 4)) for n in range(4)]
    >>> sorted(share_of(cores, 1, 2))
    [2, 3, 6, 7]
    """
    run = cores[len(cores) * position // ranks : len(cores) * (position + 1) // ranks]
    return frozenset(cpu for core in run for cpu in core.cpus)


def pin_threads(cpus: Collection[int]) -> None:
    """Confine every thread of this process. Later threads and child processes inherit that."""
    done: set[str] = set()
    with suppress(OSError):  # No /proc. Pinning is for speed alone, so it never ends a run.
        # Until there is no new one: a thread may start another before its own turn.
        while threads := set(os.listdir("/proc/self/task")) - done:
            for thread in threads:
                with suppress(OSError):
                    os.sched_setaffinity(int(thread), cpus)  # type: ignore[attr-defined,unused-ignore]
            done |= threads


def _mode(environ: Mapping[str, str]) -> bool | None:
    typed = environ.get("ABREAST_PIN", "").strip().strip("'\"").strip() or "auto"
    if typed.lower() not in _MODES:
        raise ConfigError(f"ABREAST_PIN={typed!r} is not one of auto, on and off.")
    return _MODES[typed.lower()]
