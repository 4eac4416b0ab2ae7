"""Where a rank's time goes in a training step on two ranks: medians, by timers between the phases.

The exchange begins with the round that ends the loop, and so includes waiting for the other rank.
"""

from itertools import pairwise
from time import perf_counter

import torch.nn.functional as F

import abreast
from abreast.session import connect
from benchmarks.models import WORKS, optimizer_for
from benchmarks.timing import command_line, duration, table

PHASES = ["Loading, and the loop's start", "The model", "Packing and checks", "Exchange", "AdamW"]


def measure(name: str, steps: int) -> list[str]:
    world, work, rounds = abreast.init(seed=0, device="cpu"), WORKS[name], []
    connect().scope.heartbeat.round_began.append(lambda number, call: rounds.append(perf_counter()))
    model = world.replicate(work.model())
    optimizer, times = optimizer_for(model), []
    options = {"shuffle": True, "steps": steps, "progress": False}
    batches = iter(world.loader(work.dataset(), work.batch_size, **options))
    for _ in range(steps):
        marks = [perf_counter()]
        for x, y in next(batches):
            marks.append(perf_counter())
            F.cross_entropy(model(x), y).backward()
            marks.append(perf_counter())
            rounds.clear()
        marks += [rounds[0], perf_counter()]
        optimizer.step()
        optimizer.zero_grad()
        times.append([end - start for start, end in pairwise([*marks, perf_counter()])])
    return [name, *map(duration, zip(*times, strict=True))]


def main() -> None:
    options = command_line(__doc__, WORKS, rounds=60)
    rows = (abreast.launch(measure, name, options.rounds, n=2)[0] for name in options.cases)
    table(["Model", *PHASES], rows)


if __name__ == "__main__":
    main()
