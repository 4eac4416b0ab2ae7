"""A training step of eight ranks on two cores, against tuned DDP."""

import os
from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.timing import command_line, duration, goal, ratio, table

MODELS = ["small MLP", "transformer", "conv net"]


def measure(name: str, rounds: int) -> list[str]:
    makers = {"DDP": rivals.ddp, "ours": rivals.ours}
    jobs = {label: Rival(partial(make, name), ranks=8) for label, make in makers.items()}
    times = take_turns(jobs, rounds, seconds=0.2).values()
    return [name, *map(duration, times), ratio(*times), goal(*times, least=1)]


def main() -> None:
    options = command_line(__doc__, MODELS, rounds=5)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    else:
        print(f"This system cannot confine them, so the ranks have {os.cpu_count()} cores.\n")
    header = ["Model", "DDP", "abreast", "Speed-up", "Goal"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
