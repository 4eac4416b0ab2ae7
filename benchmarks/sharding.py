"""A step with `world.shard_optimizer` on two ranks, against DDP with `ZeroRedundancyOptimizer`
and against abreast with the plain optimizer."""

from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Rival, started
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, in_turns, megabytes, ratio, table


def measure(name: str, rounds: int) -> list[str]:
    contest = {
        "sharded": Rival(partial(rivals.ours, name, sharded=True)),
        "ZeRO": Rival(partial(rivals.ddp, name, sharded=True)),
        "plain": Rival(partial(rivals.ours, name)),
    }
    with started(contest) as jobs:
        times = in_turns({label: job.time for label, job in jobs.items()}, rounds, seconds=0.1)
        peaks = " / ".join(megabytes([job.peak()]) for job in jobs.values())
    ours = times.pop("sharded")
    cells = [name, duration(ours)]
    for theirs in times.values():
        cells += [duration(theirs), ratio(theirs, ours)]
    return [*cells, peaks]


def main() -> None:
    options = command_line(__doc__, WORKS, rounds=31)
    header = ["Model", "Sharded", "DDP with ZeRO", "Speed-up", "Plain", "Speed-up"]
    header.append("Peak memory of each")
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
