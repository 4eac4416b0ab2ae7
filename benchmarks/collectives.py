"""`world.sum(t, out=t)` against gloo's `all_reduce(t)`, in the same two processes."""

from functools import partial

import torch
import torch.distributed as dist

import abreast
from benchmarks.timing import duration, interleaved, ratio, table

SIZES = {"4 KB": 2**12, "64 KB": 2**16, "1 MB": 2**20, "16 MB": 2**24, "64 MB": 2**26}


def measure() -> list[list[str]]:
    world, rows = abreast.init(device="cpu"), []
    for label, size in SIZES.items():
        t = torch.zeros(size // 4)
        rivals = {"gloo": partial(dist.all_reduce, t), "ours": partial(world.sum, t, out=t)}
        times = interleaved(world, rivals, rounds=21, seconds=0.05)
        rows.append([label, *map(duration, times.values()), ratio(times["gloo"], times["ours"])])
    return rows


def main() -> None:
    table(["float32", "gloo", "abreast", "Speed-up"], abreast.launch(measure, n=2)[0])


if __name__ == "__main__":
    main()
