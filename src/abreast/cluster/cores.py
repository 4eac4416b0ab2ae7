"""Count the cores that this process may use, and share them among ranks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import psutil

from abreast.cluster.variables import natural


def available_cores() -> int:
    """Return how many cores this process can keep busy: its affinity, within any quota."""
    return usable_cores(len(affinity()), cpu_quota())


def usable_cores(allowed: int, quota: float | None) -> int:
    """Return the whole cores that fit both limits, and at least one.

    >>> usable_cores(16, 8.0), usable_cores(16, 2.5), usable_cores(16, 0.1), usable_cores(4, None)
    (8, 2, 1, 4)
    """
    # Rounded down: a thread too many gets all of them throttled.
    return max(1, allowed if quota is None else min(allowed, int(quota)))


def threads_per_rank(cores: int, ranks: int, workers: int = 0) -> int:
    """Return the threads for each of `ranks` that share `cores`, and at least one.

    Each of a rank's loader `workers` takes a core from that rank's share.

    >>> threads_per_rank(8, 4), threads_per_rank(16, 2, workers=3), threads_per_rank(2, 8)
    (2, 5, 1)
    """
    return max(1, cores // ranks - workers)


def user_threads(environ: Mapping[str, str]) -> int | None:
    """Return the thread count that `OMP_NUM_THREADS` asks for, or None if it asks for none.

    Of a list, the first entry counts: the others are for nested parallel regions. A value that
    OpenMP would ignore is ignored. torchrun sets the variable to 1 where the user has not,
    and since the two cannot be told apart, that counts as well.

    >>> [user_threads({"OMP_NUM_THREADS": text}) for text in ("3", "4,2", "", "0", "many")]
    [3, 4, None, None, None]
    """
    return natural(environ.get("OMP_NUM_THREADS", "").split(",")[0]) or None


def affinity() -> frozenset[int]:
    """Return the numbers of the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    if hasattr(psutil.Process, "cpu_affinity"):  # Windows and FreeBSD; macOS has no affinity.
        return frozenset(psutil.Process().cpu_affinity() or ())
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return the tightest quota, in cores, on this process's cgroups and their ancestors.

    It reads cgroups v1 and v2 in the file system under `root`. The result is None where there
    is no quota, or none that can be read, as on systems other than Linux.
    """
    quotas = (_quota_of(directory) for directory in _cgroup_directories(root))
    return min((quota for quota in quotas if quota is not None), default=None)


def _cgroup_directories(root: Path) -> Iterator[Path]:
    # Lines are `id:controllers:path`. Version 2 has one line, which names no controller.
    groups = {}
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or "cpu" in controllers.split(",")):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)

    # Lines are `id parent device subtree mount-point ... - type source options`.
    for line in read_or_empty(root / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(system) < 3 or system[0] not in groups:
            continue
        if system[0] == "cgroup" and "cpu" not in system[2].split(","):
            continue
        group, subtree = groups[system[0]], _unescape(mount[3])
        directory = root / _unescape(mount[4]).lstrip("/")
        yield directory
        # A container may be shown its own group alone, under a path that is the host's.
        if group.is_relative_to(subtree) and ".." not in group.parts:
            for name in group.relative_to(subtree).parts:
                directory /= name
                yield directory


def _quota_of(directory: Path) -> float | None:
    fields = read_or_empty(directory / "cpu.max").split() or [
        read_or_empty(directory / "cpu.cfs_quota_us"),
        read_or_empty(directory / "cpu.cfs_period_us"),
    ]
    # No limit is spelt "max" in version 2 and "-1" in version 1.
    quota, period = natural(fields[0]), natural(fields[-1])
    return quota / period if quota and period and len(fields) == 2 else None


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def read_or_empty(path: Path) -> str:
    """Return what a file of the kernel's holds, or nothing if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
