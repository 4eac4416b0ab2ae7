"""Models with BatchNorm on two ranks, in each of abreast's three ways, against tuned DDP.

DDP normalises each rank's piece by itself and leaves the running statistics apart, since its
`SyncBatchNorm` does not run on the CPU. So it does less, and gives another result.
"""

from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import NORMALISED
from benchmarks.timing import command_line, duration, ratio, table


def measure(name: str, rounds: int) -> list[str]:
    half = NORMALISED[name].batch_size // 2
    ways = [{}, {"micro_batch_size": half}, {"sync_batch_norm": False}]
    makers = [rivals.ddp, *(partial(rivals.ours, **options) for options in ways)]
    jobs = {str(number): Rival(partial(make, name)) for number, make in enumerate(makers)}
    ddp, *ours = take_turns(jobs, rounds, seconds=0.12).values()
    return [name, duration(ddp), *(ratio(ddp, times) for times in ours)]


def main() -> None:
    options = command_line(__doc__, NORMALISED, rounds=31)
    header = ["Model", "DDP", "Synchronised", "In micro-batches", "`sync_batch_norm=False`"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
