"""A training step on this host's CUDA devices, one rank on each, against tuned DDP over NCCL."""

from functools import partial

import torch

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, goal, ratio, table


def measure(name: str, ranks: int, rounds: int, device: str = "cuda") -> list[str]:
    makers = {"DDP": rivals.ddp, "ours": rivals.ours}
    jobs = {
        label: Rival(partial(make, name), ranks, ranks, device) for label, make in makers.items()
    }
    times = take_turns(jobs, rounds, seconds=0.1).values()
    return [name, *map(duration, times), ratio(*times), goal(*times, least=1)]


def main() -> None:
    options = command_line(__doc__, WORKS, rounds=15)
    if not (devices := torch.cuda.device_count()):
        print("There is no CUDA device here, so nothing was measured.")
        return
    ranks = max(n for n in (1, 2, 4, 8) if n <= devices)  # DDP needs equal shares of a batch.
    print(f"{ranks} x {torch.cuda.get_device_name()}\n")
    header = ["Model", "DDP", "abreast", "Speed-up", "Goal"]
    table(header, (measure(name, ranks, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
