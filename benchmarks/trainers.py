"""Lightning and the `transformers` Trainer: a step's time, and the distance from one process.

Both are measured under the trainer's own DDP and under abreast's adapter.
"""

import multiprocessing
from functools import partial
from typing import Any

from benchmarks.jobs import Job, Rival, started
from benchmarks.timing import command_line, duration, goal, ratio, table

MODELS = {
    "Lightning": ("small MLP", "large MLP"),
    "transformers": ("small GPT-2", "larger GPT-2"),
}
SIDES = ("DDP", "abreast")


def prepare(trainer: str) -> Any:
    from benchmarks.trainer_jobs import run

    return partial(run, trainer)


def call(run: Any, *arguments: Any) -> Any:
    return run(*arguments)


def speeds(trainer: str, rounds: int) -> list[list[str]]:
    rows = []
    with started(dict.fromkeys(SIDES, Rival(partial(prepare, trainer)))) as jobs:
        for model in MODELS[trainer]:
            times: dict[str, list[float]] = {side: [] for side in SIDES}
            for turn in range(rounds):
                for side in SIDES[:: -1 if turn % 2 else 1]:
                    times[side].append(max(jobs[side].ask(call, True, side, model)))
            pair = times["DDP"], times["abreast"]
            rows.append([trainer, model, *map(duration, pair), ratio(*pair), goal(*pair, least=1)])
    return rows


def distances(trainer: str) -> list[list[str]]:
    def train(side: str, ranks: int) -> Any:
        with Job(Rival(partial(prepare, trainer), ranks, ranks)) as job:
            return job.ask(call, False, side)[0]

    (weights, loss), rows = train("alone", 1), []
    for side in SIDES:
        theirs, their_loss = train(side, 3)
        largest = max(abs(a - b) for a, b in zip(weights, theirs, strict=True))
        rows.append([trainer, side, f"{largest:.1e}", f"{abs(loss - their_loss):.1e}"])
    return rows


def main() -> None:
    options = command_line(__doc__, ["speed", "distance"], rounds=5)
    multiprocessing.set_forkserver_preload(["benchmarks.trainer_jobs"])
    if "speed" in options.cases:
        print("One step on 2 processes, with its loader and its logging.\n")
        header = ["Trainer", "Model", *SIDES, "Speed-up", "Goal"]
        table(header, [row for trainer in MODELS for row in speeds(trainer, options.rounds)])
    if "distance" in options.cases:
        print("\nThe distance of 3 processes from the stock trainer in one, in float64, after")
        print("3 epochs of 100 samples in order, in batches of 24.\n")
        header = ["Trainer", "Under", "Largest in the weights", "In the evaluation's loss"]
        table(header, [row for trainer in MODELS for row in distances(trainer)])


if __name__ == "__main__":
    main()
