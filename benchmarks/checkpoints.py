"""What a resume and a periodic save cost.

    python -m benchmarks.checkpoints    # writes 1.5 GB under the working directory, and removes it

Resume: the time from `restore()` to the first batch, for checkpoints at the first and the last
batch of a shuffled epoch of 10 million samples. The goal is a ratio of 1.

Pause: how long training stands still for a periodic save of 500 MB in 125 tensors, against
`torch.save` with `fsync` of the same model. A checkpointer's first save also has to get the
memory for its copy, so it is shown apart. Each write ends before the next measurement begins.
The goal is at most half.

Memory: how far the process's peak rises over three periodic saves in a row, each of which comes
while the last is still being written. The goal is at most one copy of the state.
"""

import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import abreast
from benchmarks.timing import duration, ratio, table

SAMPLES, BATCH_SIZE = 10_000_000, 250
TENSORS, TENSOR_BYTES = 125, 4_000_000
ROUNDS = 5


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resumes(world, folder):
    loader = world.loader(range(SAMPLES), BATCH_SIZE, shuffle=True, progress=False)
    times = {"start": [], "end": []}
    with world.checkpointer(folder, {"train": loader}) as saver:
        for name, position in (("start", 0), ("end", SAMPLES - BATCH_SIZE)):
            loader.load_state_dict({**loader.state_dict(), "position": position})
            saver.save(name)
        for turn in range(20 * ROUNDS):
            for name in list(times)[:: -1 if turn % 2 else 1]:
                times[name].append(timed(lambda n=name: (saver.restore(n), next(iter(loader)))))
    return times


def periodic_saves(world, folder, model):
    """Return a checkpointer, and a call that takes one step, before which it saves."""
    shutil.rmtree(folder, ignore_errors=True)  # A new run leaves an earlier one's checkpoints.
    loader = world.loader(range(10), 1, progress=False)
    saver = world.checkpointer(folder, {"model": model, "train": loader}, every=1, keep=1)
    batches = iter(loader)
    next(batches)
    return saver, lambda: next(batches)


def extra_memory(world, folder, model):
    saver, step = periodic_saves(world, folder, model)
    before = psutil.Process().memory_info().rss
    with saver:
        for _ in range(3):
            step()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before


def pauses(world, folder, model):
    def plain():
        with open(folder / "plain.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    times = {"plain": [], "first": [], "later": []}
    for _ in range(ROUNDS):
        saver, step = periodic_saves(world, folder, model)
        with saver:
            times["first"].append(timed(step))
            saver.wait()
            times["plain"].append(timed(plain))
            (folder / "plain.pt").unlink()
            times["later"].append(timed(step))
    return times


def measure(folder):
    world = abreast.init(seed=0, device="cpu")
    model = torch.nn.ParameterList(torch.rand(TENSOR_BYTES // 4) for _ in range(TENSORS))
    resume = resumes(world, folder / "resume")
    memory = extra_memory(world, folder / "saves", model)
    return resume, memory, pauses(world, folder / "saves", model)


def main() -> None:
    # Not in the system's temporary folder, which may be memory and make `fsync` free.
    with tempfile.TemporaryDirectory(dir=".", prefix="checkpoints-") as folder:
        ((resume, memory, pause),) = abreast.launch(measure, Path(folder), n=1)
    size = TENSORS * TENSOR_BYTES

    def row(what, ours, baseline, theirs):
        return what, duration(ours), f"{baseline}: {duration(theirs)}", ratio(ours, theirs)

    plain = "`torch.save` with fsync", pause["plain"]
    table(
        ["", "abreast", "against", "ratio"],
        [
            row("resume at an epoch's end", resume["end"], "at its start", resume["start"]),
            row("pause for the first periodic save", pause["first"], *plain),
            row("pause for a later one", pause["later"], *plain),
            (
                "extra memory",
                f"{memory / 1e6:.0f} MB",
                f"the state: {size / 1e6:.0f} MB",
                f"{memory / size:.2f}x",
            ),
        ],
    )


if __name__ == "__main__":
    main()
