"""Run all benchmarks, some of them, or one with its options.

make bench ARGS="collectives training"
make bench ARGS="training --help"
"""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from itertools import takewhile

NAMES = [
    *("collectives", "training", "sharding", "alone", "loader", "crowded", "startup", "memory"),
    *("growth", "hosts", "scaling", "gpu", "checks", "trace", "bitwise", "faults", "checkpoints"),
    *("batch_norm", "phases", "exactness", "lengths", "shards", "trainers", "shard_model"),
    "rescue",
]


def main() -> None:
    chosen = list(takewhile(NAMES.__contains__, sys.argv[1:]))
    options = sys.argv[1 + len(chosen) :]
    if options and len(chosen) != 1:
        sys.exit(f"There is no benchmark {options[0]!r}. Choose among: {', '.join(NAMES)}.")
    versions = f"Python {platform.python_version()}, torch {version('torch')}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {versions}")
    failed = []
    for name in chosen or NAMES:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"\nThese did not run to their end: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
