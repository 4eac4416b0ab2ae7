"""The most memory that a rank has resident in its first steps, against tuned DDP.

It counts all that the process has touched: torch itself, the data, and shared memory.
"""

from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Job, Rival
from benchmarks.models import WORKS
from benchmarks.timing import command_line, megabytes, ratio, table

STEPS = 30  # DDP lays its buckets out anew in the first three, and heaps fragment for longer.


def measure(name: str, rounds: int) -> list[str]:
    ddp, ours = [], []
    for _ in range(rounds):
        for make, peaks in ((rivals.ddp, ddp), (rivals.ours, ours)):
            with Job(Rival(partial(make, name))) as job:
                job.time(STEPS)
                peaks.append(job.peak())
    return [name, megabytes(ddp), megabytes(ours), ratio(ours, ddp)]


def main() -> None:
    options = command_line(__doc__, WORKS, rounds=3)
    header = ["Model", "DDP", "abreast", "Ratio"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
