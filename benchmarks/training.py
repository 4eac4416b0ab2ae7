"""One training step on two ranks: abreast against DDP, Accelerate, Fabric and one process.

All figures are speed-ups over tuned DDP (see `rivals.py`). The one process takes the whole batch,
on both cores. The limit is two ranks that do not communicate at all, and have
abreast's setting of the heap.
"""

from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, goal, ratio, table

GOALS = {  # The most time over the limit.
    "small MLP": 1.35,
    "large MLP": 1.15,
    "embedding bag": 1.35,
    "transformer": 1.05,
    "conv net": 1.05,
}
LIMIT = "No communication"
RIVALS = {  # The function that makes the step, and the number of ranks.
    "DDP": (rivals.ddp, 2),
    "abreast": (rivals.ours, 2),
    LIMIT: (partial(rivals.with_our_heap, rivals.plain), 2),
    "Python path": (rivals.ours_in_python, 2),
    "Accelerate": (rivals.accelerate, 2),
    "Fabric": (rivals.fabric, 2),
    "One process": (rivals.plain, 1),
    "DDP, our heap": (partial(rivals.with_our_heap, rivals.ddp), 2),
}
OTHERS = list(RIVALS)[3:]

Times = dict[str, list[float]]


def row(name: str, times: Times, others: list[str]) -> list[object]:
    work, ddp, ours = WORKS[name], times["DDP"], times["abreast"]
    facts = [name, f"{work.weights() / 1e6:.2f} M", work.batch_size, duration(ddp), duration(ours)]
    verdict = [
        ratio(ddp, ours),
        ratio(ours, times[LIMIT]),
        goal(ours, times[LIMIT], most=GOALS[name]),
    ]
    return [*facts, *verdict, *(ratio(ddp, times[other]) for other in others)]


def main() -> None:
    peers = {"nargs": "*", "choices": OTHERS, "default": OTHERS, "help": "besides DDP"}
    options = command_line(__doc__, GOALS, rounds=31, peers=peers)
    others = options.peers

    def measure(name: str) -> list[object]:
        chosen = {label: RIVALS[label] for label in ("DDP", "abreast", LIMIT, *others)}
        jobs = {label: Rival(partial(make, name), n) for label, (make, n) in chosen.items()}
        return row(name, take_turns(jobs, options.rounds, seconds=0.12), others)

    header = [
        "Model",
        "Weights",
        "Batch",
        "DDP",
        "abreast",
        "Speed-up",
        "Over the limit",
        "Goal",
        *others,
    ]
    table(header, map(measure, options.cases))


if __name__ == "__main__":
    main()
