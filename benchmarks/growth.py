"""Ten times the model, the dataset or the steps, on two ranks: does anything grow faster?

Memory is a rank's peak, less what it held before it began. A step of ten times the model may cost
ten times as much, and one from a larger dataset or later in the run no more than before. Each
goal allows a tenth on top, for noise.
"""

import gc
from collections.abc import Iterator
from functools import partial

import psutil
import torch
from torch.utils.data import TensorDataset

import abreast
from benchmarks.jobs import Job, Rival, Step, started
from benchmarks.models import Work, mlp, our_step
from benchmarks.timing import command_line, duration, goal, in_turns, megabytes, ratio, table

SLACK = {"KB": 1024, "Python objects": 100, "files": 0, "threads": 0}
"""What a long run may gain, as caches fill and the heap settles."""


def job(layers: int = 0, samples: int = 10**3) -> Step:
    width = 1024 if layers else 8
    work = Work(lambda: mlp(*[width] * (layers + 1)), 32, lambda n: torch.randn(n, width))
    # One row over and over, so that the data takes no memory that could hide the loader's.
    rows = (t[:1].expand(samples, *t.shape[1:]) for t in work.dataset().tensors)
    return our_step(abreast.init(seed=0), work, dataset=TensorDataset(*rows))


def holdings(step: Step) -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    counts = len(gc.get_objects()), process.num_fds(), process.num_threads()
    return dict(zip(SLACK, (process.memory_info().rss // 1024, *counts), strict=True))


def compare(label: str, small: Job, large: Job, factor: int, rounds: int) -> Iterator[list[str]]:
    times = list(in_turns({"small": small.time, "large": large.time}, rounds, 0.1).values())
    sizes = [[job.peak() - job.footprint] for job in (small, large)]
    for what, show, (before, after) in (("step", duration, times), ("memory", megabytes, sizes)):
        verdict = goal(after, before, most=1.1 * factor)
        yield [label, what, show(before), show(after), ratio(after, before), verdict]


def main() -> None:
    cases = {
        "model": ("1 M to 10 M weights", partial(job, 1), partial(job, 10), 10),
        "dataset": ("10 M to 100 M samples", partial(job, 0, 10**7), partial(job, 0, 10**8), 1),
        "steps": ("{:,} to {:,} steps", job, job, 1),
    }
    steps = {"type": int, "default": 100_000, "help": "of the long run"}
    options = command_line(__doc__, cases, rounds=9, steps=steps)
    rows, leaks, tenth = [], [], options.steps // 10
    for case in options.cases:
        label, *makers, factor = cases[case]
        with started(dict(zip(("small", "large"), map(Rival, makers), strict=True))) as jobs:
            small, large = jobs.values()
            if case == "steps":
                small.time(tenth)
                large.time(tenth)
                before = large.ask(holdings)
                large.time(options.steps - tenth)
                ranks = list(zip(before, large.ask(holdings), strict=True))
                for kind, most in SLACK.items():
                    gain = max(late[kind] - early[kind] for early, late in ranks)
                    leaks.append(
                        [kind, gain, f"≤ {most}: {'met' if gain <= most else '**missed**'}"]
                    )
            rows += compare(
                label.format(tenth, options.steps), small, large, factor, options.rounds
            )
    table(["From", "A rank's", "Before", "After", "Ratio", "Goal"], rows)
    if leaks:
        print()
        table(["Held by a rank", f"Gain from step {tenth:,} to {options.steps:,}", "Goal"], leaks)


if __name__ == "__main__":
    main()
