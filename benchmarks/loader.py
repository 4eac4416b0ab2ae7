"""`world.loader` against torch's `DataLoader`: shuffled epochs of one dataset, in one process.

abreast's time includes seeding each sample, and the loop over each batch.
"""

import time
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

import abreast
from benchmarks.jobs import Rival, Step, take_turns
from benchmarks.timing import command_line, duration, ratio, table

BATCH_SIZE = 64


class Case(NamedTuple):
    seconds: float | None
    """What a sample costs, or None for a table of rows."""
    workers: int
    batches: int
    is_arrow: bool = False


CASES = {
    "TensorDataset": Case(None, 0, 256),
    "Hugging Face": Case(None, 0, 64, is_arrow=True),
    "100 µs": Case(1e-4, 0, 16),
    "100 µs, 2 workers": Case(1e-4, 2, 32),
    "1 ms": Case(1e-3, 0, 2),
    "1 ms, 2 workers": Case(1e-3, 2, 4),
}


class Costly(Dataset):
    def __init__(self, rows: TensorDataset, seconds: float) -> None:
        self.rows, self.seconds = rows, seconds

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        end = time.perf_counter() + self.seconds
        sample = self.rows[index]
        while time.perf_counter() < end:
            pass
        return sample


def arguments(case: Case) -> dict[str, Any]:
    samples = case.batches * BATCH_SIZE
    rows = TensorDataset(torch.randn(samples, 64), torch.randint(10, (samples,)))
    dataset = rows if case.seconds is None else Costly(rows, case.seconds)
    if case.is_arrow:
        import datasets

        columns = dict(zip("xy", (tensor.numpy() for tensor in rows.tensors), strict=True))
        dataset = datasets.Dataset.from_dict(columns).with_format("torch")
    workers = {"num_workers": case.workers, "persistent_workers": case.workers > 0}
    if case.workers:  # Or they would start as this process did, from a fork server.
        workers["multiprocessing_context"] = "fork"
    return {"dataset": dataset, "batch_size": BATCH_SIZE, "shuffle": True, **workers}


def theirs(case: Case) -> Step:
    loader = DataLoader(**arguments(case))
    return lambda: sum(map(len, loader))


def ours(case: Case) -> Step:
    loader = abreast.init(seed=0).loader(**arguments(case), progress=False)
    return lambda: sum(len(piece) for batch in loader for piece in batch)


def measure(name: str, rounds: int) -> list[str]:
    case = CASES[name]
    jobs = {f.__name__: Rival(partial(f, case), ranks=1, cores=1) for f in (theirs, ours)}
    epochs = take_turns(jobs, rounds, seconds=0.1).values()
    times = [[seconds / case.batches for seconds in rival] for rival in epochs]
    return [name, *map(duration, times), ratio(*times)]


def main() -> None:
    options = command_line(__doc__, CASES, rounds=25)
    header = ["A sample", f"DataLoader, batch of {BATCH_SIZE}", "abreast", "Speed-up"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
