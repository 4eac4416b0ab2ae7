"""What it costs a steady step to be ready for a rescue, on two ranks.

The difference between two whole runs would drown in their noise, so the added work is timed itself:
taking the restore point, writing and reading its report, and pickling the step report.
"""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import abreast
from abreast.checkpoint.coordinator import Coordinator
from abreast.comm.signature import Signer
from benchmarks.models import EVERY_WORK, optimizer_for
from benchmarks.timing import table

SECONDS = 6.0
TIMED = [
    *((Coordinator, name) for name in ("after_batch", "point_report", "on_point_reports")),
    *((Signer, name) for name in ("dumps", "loads")),
]
CASES = [
    *((name, False) for name in ("conv net", "conv net, 3 norms", "transformer", "small MLP")),
    *((name, True) for name in ("conv net", "small MLP")),
]


def measure(folder: str) -> list[tuple[float, float]]:
    spent: Counter[str] = Counter()

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            spent["added"] += time.perf_counter() - start
            return result

        # Or the checkpointer would take it for a script that calls `next` by itself.
        wrapper.__code__ = wrapper.__code__.replace(co_filename=method.__code__.co_filename)
        return wrapper

    for owner, name in TIMED:
        setattr(owner, name, timed(getattr(owner, name)))
    world, results = abreast.init(seed=0, device="cpu"), []
    for name, has_more in CASES:
        work, meter = EVERY_WORK[name], world.meter()
        model = world.replicate(work.model())
        optimizer = optimizer_for(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        train = world.loader(work.dataset(), work.batch_size, steps=10**9, progress=False)
        state = {"model": model, "optimizer": optimizer, "train": train}
        state |= {"schedule": schedule, "meter": meter} if has_more else {}
        added, whole, began = [], [], time.perf_counter()
        with world.checkpointer(folder, state):
            last = began
            for batch in train:
                for x, y in batch:
                    (loss := F.cross_entropy(model(x), y)).backward()
                    meter.add({"loss": loss})
                is_over = train.step % 20 == 0 and world.max(last - began) > SECONDS
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if has_more and train.step % 20 == 0:
                    meter.mean()
                added.append(spent.pop("added", 0.0))
                whole.append(-last + (last := time.perf_counter()))
                if is_over:
                    break
        # The mean, since some steps take a copy and others no point.
        results.append((statistics.mean(added[5:]), statistics.median(whole[5:])))
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        by_work = zip(*abreast.launch(measure, folder, n=2), strict=True)
    rows = [
        (
            name + ", with a schedule, and a meter that is read after every 20th step" * has_more,
            f"{step * 1e3:.1f} ms",
            f"{added * 1e3:.2f} ms",
            f"{added / (step - added):.2%}",
        )
        for (name, has_more), (added, step) in zip(CASES, map(max, by_work), strict=True)
    ]
    table(["Model", "Step", "Added for a rescue", "Share"], rows)


if __name__ == "__main__":
    main()
