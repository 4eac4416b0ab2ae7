"""`world.sum(t, out=t)` against gloo's and Open MPI's all-reduce, in the same two processes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import abreast
from benchmarks.timing import command_line, duration, goal, interleaved, ratio, table

SIZES = {  # Bytes, and the goals against gloo and against Open MPI.
    "4 KB": (2**12, 25, 0.5),
    "64 KB": (2**16, 25, None),
    "1 MB": (2**20, 6, 1),
    "16 MB": (2**24, 3, 1),
    "64 MB": (2**26, 3, 1),
}
MPIRUN = "mpirun.openmpi"

Results = dict[str, dict[str, list[float]]]


def measure(labels: list[str], rounds: int, with_mpi: bool) -> Results:
    world, results = abreast.init(device="cpu"), {}
    for label in labels:
        t = torch.zeros(SIZES[label][0] // 4)
        rivals = {"gloo": partial(dist.all_reduce, t), "ours": partial(world.sum, t, out=t)}
        if with_mpi:
            from mpi4py import MPI

            assert MPI.COMM_WORLD.size == world.size, "mpi4py is built for another MPI"
            rivals["mpi"] = partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, t.numpy())
        results[label] = interleaved(world, rivals, rounds, seconds=0.05)
    return results


def as_a_rank_of_mpirun(task: str) -> None:
    path, labels, rounds = json.loads(task)
    results = measure(labels, rounds, with_mpi=True)
    abreast.init().on_main(Path(path).write_text, json.dumps(results))


def under_mpirun(labels: list[str], rounds: int) -> Results:
    command = [MPIRUN, "-n", "2", "--bind-to", "none"]
    if os.geteuid() == 0:
        # It listens on every interface, so give it a network that has nothing but loopback.
        loopback = 'ip link set lo up; ip addr add 127.0.0.2/8 dev lo; exec "$@"'
        command += ["--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo"]
        command[:0] = ["unshare", "-n", "sh", "-ec", loopback, "sh"]
    rank = "import sys, benchmarks.collectives as c; c.as_a_rank_of_mpirun(sys.argv[1])"
    with tempfile.NamedTemporaryFile("r") as file:
        subprocess.run(
            [*command, sys.executable, "-c", rank, json.dumps([file.name, labels, rounds])],
            cwd=Path(__file__).parent.parent,
            env={**os.environ, "OMP_NUM_THREADS": "1", "MPI4PY_MPIABI": "openmpi"},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            timeout=600,
            check=True,
        )
        return json.load(file)


def what_is_missing() -> str | None:
    programs = [MPIRUN, *(["unshare", "ip"] if os.geteuid() == 0 else [])]
    missing = [program for program in programs if not shutil.which(program)]
    if not importlib.util.find_spec("mpi4py"):
        missing.append("mpi4py")
    return " and ".join(missing) or None


def row(label: str, times: dict[str, list[float]]) -> list[str]:
    cells, ours = [label, duration(times["ours"])], times["ours"]
    for rival, least in zip(("gloo", "mpi"), SIZES[label][1:], strict=True):
        if theirs := times.get(rival):
            verdict = goal(theirs, ours, least=least) if least else "none"
            cells += [duration(theirs), ratio(theirs, ours), verdict]
    return cells


def main() -> None:
    options = command_line(__doc__, SIZES, rounds=21)
    header = ["float32", "abreast", "gloo", "Speed-up", "Goal"]
    if missing := what_is_missing():
        print(f"Open MPI is left out, for want of {missing}.\n")
        results = abreast.launch(measure, options.cases, options.rounds, False, n=2)[0]
    else:
        header += ["Open MPI", "Speed-up", "Goal"]
        results = under_mpirun(options.cases, options.rounds)
    table(header, [row(label, times) for label, times in results.items()])


if __name__ == "__main__":
    main()
