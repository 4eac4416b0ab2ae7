"""A training step on this host's CUDA devices, one rank on each, against tuned DDP over NCCL."""

from functools import partial

import torch

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import FOR_GPUS, WORKS
from benchmarks.timing import command_line, duration, goal, ratio, table


def measure(name: str, ranks: int, rounds: int) -> list[str]:
    makers = {"DDP": rivals.ddp, "ours": rivals.ours}
    if ranks > 1:
        makers["DDP, rounded"] = partial(rivals.ddp, bfloat16=True)
        makers["ours, rounded"] = partial(rivals.ours, reduce_dtype=torch.bfloat16)
    jobs = {key: Rival(partial(make, name), ranks, ranks, "cuda") for key, make in makers.items()}
    ddp, ours, *rounded = take_turns(jobs, rounds, seconds=0.1).values()
    verdict = [ratio(ddp, ours), goal(ddp, ours, least=1)]
    return [name, duration(ddp), duration(ours), *verdict, ratio(*rounded) if rounded else ""]


def main() -> None:
    options = command_line(__doc__, WORKS | FOR_GPUS, rounds=9)
    if not (devices := torch.cuda.device_count()):
        print("There is no CUDA device here, so nothing was measured.")
        return
    ranks = max(n for n in (1, 2, 4, 8) if n <= devices)  # DDP needs equal shares of a batch.
    print(f"{ranks} x {torch.cuda.get_device_name()}\n")
    header = ["Model", "DDP", "abreast", "Speed-up", "Goal", "Both reducing in bfloat16"]
    table(header, (measure(name, ranks, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
