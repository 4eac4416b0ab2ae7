"""Count this host's GPUs without loading torch or a driver into the supervisor."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from itertools import takewhile


def count_gpus(environ: Mapping[str, str]) -> int:
    """Return how many NVIDIA GPUs a process with this environment would see."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30, env=environ
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return present

    def exists(name: str) -> bool:
        return int(name) < present if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA reads the list up to the first entry that names no device.
    names = (name.strip() for name in environ["CUDA_VISIBLE_DEVICES"].split(","))
    return len(list(takewhile(exists, names)))
