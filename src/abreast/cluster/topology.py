"""Read from /sys which CPUs are threads of one core, and which memory node each core is on."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from abreast.cluster.cores import read_or_empty


class Core(NamedTuple):
    """One physical core. Cores sort so that those which share memory or a cache are together."""

    node: int
    cache: int
    """The lowest CPU that shares its third-level cache."""
    cpus: tuple[int, ...]


def read_cores(allowed: Collection[int], root: Path = Path("/")) -> list[Core]:
    """Return the cores that the `allowed` CPUs make up, in order.

    Where the file system under `root` does not say, each CPU is a core on node 0.
    """
    system = root / "sys/devices/system"
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in cpu_list(read_or_empty(folder / "cpulist"))
    }
    cores, left = [], set(allowed)
    while left:
        cpu = min(left)
        folder = system / f"cpu/cpu{cpu}"
        siblings = cpu_list(read_or_empty(folder / "topology/thread_siblings_list"))
        cache = cpu_list(read_or_empty(folder / "cache/index3/shared_cpu_list"))
        cpus = left & {cpu, *siblings}
        cores.append(Core(nodes.get(cpu, 0), min(cache, default=0), tuple(sorted(cpus))))
        left -= cpus
    return sorted(cores)


def cpu_list(text: str) -> list[int]:
    """Expand the kernel's notation for a set of CPUs.

    >>> cpu_list("0-2,8,10-11\\n"), cpu_list("\\n")
    ([0, 1, 2, 8, 10, 11], [])
    """
    runs = re.findall(r"([0-9]+)(?:-([0-9]+))?", text)
    return [cpu for low, high in runs for cpu in range(int(low), int(high or low) + 1)]
