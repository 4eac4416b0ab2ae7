"""Run the named benchmarks, or all: `make bench ARGS="collectives training"`."""

import importlib
import os
import platform
import sys

import torch

NAMES = ["collectives", "training", "checks", "bitwise", "faults", "checkpoints", "exactness"]

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"There is no benchmark {unknown.pop()!r}. Choose among: {', '.join(NAMES)}.")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {versions}")
    sys.argv[1:] = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        importlib.import_module(f"benchmarks.{name}").main()
