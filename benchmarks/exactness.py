"""How far three processes end from one, under abreast, DDP, Accelerate and Fabric.

Each library runs the same jobs on the same global batches of scikit-learn's digits: 10 epochs of
batches of 24, SGD with momentum and weight decay, float64, on the CPU with one thread a process.
It runs them twice, with its usual loop and with its remedies on (`exactness_peers.run`). A
distance is the largest absolute difference in any weight or buffer, on any rank, from a plain
PyTorch loop in one process. For random numbers and for float32 rounding, it is from the same
library's own run in one process. Nothing here is timed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.exactness_jobs import JOBS, Result, plain

RANKS = 3
LIBRARIES = ("abreast", "DDP", "Accelerate", "Fabric")
TABLES = {"": "With the usual loop", "+": "With each library's remedies"}

Outcomes = dict[str, list[Result | str]]
"""For each case, each rank's result or error."""


def launch(library: str, n: int, cases: list[str]) -> Outcomes:
    print(f"{library} on {n}: {len(cases)} cases", file=sys.stderr)
    if library == "abreast":
        launcher = ["abreast", "run", "-n", str(n)]
    else:
        launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append(f"--nproc-per-node={n}")
    with tempfile.TemporaryDirectory() as folder:
        rank = ["-m", "benchmarks.exactness_rank", library, folder, *cases]
        run = subprocess.run(
            [sys.executable, "-m", *launcher, *rank],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "OMP_NUM_THREADS": "1", "ABREAST_DEVICE": "cpu"},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            sys.exit(f"{library} failed on {n} processes:\n{run.stdout}{run.stderr}")
        return {c: [torch.load(Path(folder, f"{c}.{r}.pt")) for r in range(n)] for c in cases}


def outcomes(library: str, n: int, numbers: list[int]) -> Outcomes:
    cases = [f"{number}{remedies}" for number in numbers for remedies in TABLES]
    if library != "abreast":
        return launch(library, n, cases)
    # `bitwise` holds for a whole process, so those cases get processes of their own.
    bitwise = [f"{number}+" for number in numbers if JOBS[number].is_about_bits]
    return launch(library, n, [c for c in cases if c not in bitwise]) | launch(library, n, bitwise)


def distance(results: list[Result], reference: Result) -> float:
    gaps = [(result[k] - reference[k]).abs().max() for result in results for k in reference]
    return torch.tensor(gaps, dtype=torch.float64).max().item()  # Unlike `max`, this keeps a NaN.


def column(library: str, references: dict[str, Result]) -> tuple[dict[str, str], list[str]]:
    """Return each case's cell, and the first sentence of each error."""
    own = outcomes(library, 1, [n for n, job in enumerate(JOBS) if job.is_its_own_reference])
    cells, errors = {}, []
    for case, ranks in outcomes(library, RANKS, list(range(len(JOBS)))).items():
        job = JOBS[int(case.rstrip("+"))]
        reference = own[case][0] if job.is_its_own_reference else references[job.name]
        if error := next((r for r in [*ranks, reference] if isinstance(r, str)), None):
            cells[case] = "raises"
            errors.append(f"- {library}, {job.name}: {error.splitlines()[0].split('. ')[0]}")
        else:
            gap = distance(ranks, reference)
            cells[case] = f"{gap:.1e}" if gap else "0"
    return cells, errors


def main() -> None:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)  # As in the ranks: initial weights depend on it.
    references = {job.name: plain(job) for job in JOBS if not job.is_its_own_reference}
    columns = [column(library, references) for library in LIBRARIES]
    for remedies, title in TABLES.items():
        print(f"{title}:\n\n| Job | {' | '.join(LIBRARIES)} |\n|---|{'--:|' * len(LIBRARIES)}")
        for number, job in enumerate(JOBS):
            row = " | ".join(cells[f"{number}{remedies}"] for cells, _ in columns)
            print(f"| {job.name} | {row} |")
        print()
    print(*(error for _, errors in columns for error in errors), sep="\n", end="\n\n")
    packages = "abreast", "torch", "accelerate", "lightning-fabric"
    print(", ".join(f"{name} {version(name)}" for name in packages))


if __name__ == "__main__":
    main()
