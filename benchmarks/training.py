"""One training step on two ranks: abreast, tuned DDP, and the same with no communication.

DDP has `gradient_as_bucket_view` and `static_graph`, and its batches are cut beforehand. Ours
come from the loader, and every check is on. All three run in the same two processes.
"""

import gc
from collections.abc import Callable
from itertools import cycle

import torch.nn.functional as F
from torch import nn

import abreast
from benchmarks.models import WORKS, Work, optimizer_for, our_step
from benchmarks.timing import duration, interleaved, ratio, table


def plain_step(world: abreast.World, work: Work, model: nn.Module) -> Callable[[], None]:
    optimizer = optimizer_for(model)
    cut = [t.split(work.batch_size // world.size) for t in work.dataset().tensors]
    batches = cycle(list(zip(*cut, strict=True))[world.rank :: world.size])

    def step() -> None:
        x, y = next(batches)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_one(world: abreast.World, name: str) -> list[object]:
    work = WORKS[name]
    ddp = nn.parallel.DistributedDataParallel(
        work.model(), gradient_as_bucket_view=True, static_graph=True
    )
    rivals = {
        "ddp": plain_step(world, work, ddp),
        "ours": our_step(world, work),
        "limit": plain_step(world, work, work.model()),
    }
    times = interleaved(world, rivals, rounds=21, seconds=0.12)
    weights = f"{sum(p.numel() for p in ddp.parameters()) / 1e6:.2f} M"
    gains = [ratio(times["ddp"], times[rival]) for rival in ("ours", "limit")]
    return [name, weights, work.batch_size, duration(times["ddp"]), duration(times["ours"]), *gains]


def measure() -> list[list[object]]:
    world, rows = abreast.init(seed=0, device="cpu"), []
    for name in WORKS:
        rows.append(measure_one(world, name))
        gc.collect()
    return rows


def main() -> None:
    header = ["Model", "Weights", "Batch", "DDP", "abreast", "Speed-up", "With no communication"]
    table(header, abreast.launch(measure, n=2)[0])


if __name__ == "__main__":
    main()
