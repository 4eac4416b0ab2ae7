"""What the safety checks cost, as a share of a step of the conv net on two ranks.

The difference between two whole runs would drown in their noise, so each check is timed itself.
The search for NaN is not listed: it is part of the copy into shared memory.
A fingerprint is charged the whole time of a barrier, which is more than it adds to a round.
"""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import abreast
from abreast.comm.watchdog.heartbeat import Heartbeat
from abreast.step.accumulation import Accumulation
from abreast.step.guard import OptimizerGuard
from abreast.step.health import Health
from benchmarks.models import WORKS, our_step
from benchmarks.timing import interleaved, table

STEPS = 300
TIMED = {
    "drift": [(Health, "examine"), (Health, "judge")],
    "mistakes in the loop": [
        (Accumulation, "record"),
        (Accumulation, "check"),
        (OptimizerGuard, "_before_step"),
    ],
    "rounds": [(Heartbeat, "enter")],
}


def measure() -> dict[str, float]:
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()

    def timed(label: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            seconds[label] += time.perf_counter() - start
            calls[label] += 1
            return result

        return wrapper

    for label, methods in TIMED.items():
        for owner, name in methods:
            setattr(owner, name, timed(label, getattr(owner, name)))

    def watchdog_seconds() -> float:
        threads = [t for t in threading.enumerate() if t.name.startswith("abreast")]
        assert threads
        return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads)

    world = abreast.init(seed=0, device="cpu")
    step = our_step(world, WORKS["conv net"])
    barrier = statistics.median(interleaved(world, {"": world.barrier}, 5, 0.02)[""])
    for _ in range(10):
        step()
    seconds.clear()
    calls.clear()
    start, watched = time.perf_counter(), watchdog_seconds()
    for _ in range(STEPS):
        step()
    whole = time.perf_counter() - start
    seconds["watchdog threads"] = watchdog_seconds() - watched
    seconds["fingerprints"] = calls["rounds"] * barrier + seconds.pop("rounds")
    return {label: spent / whole for label, spent in seconds.items()}


def main() -> None:
    shares = max(abreast.launch(measure, n=2), key=lambda own: sum(own.values()))
    shares["all together"] = sum(shares.values())
    table(["Check", "Share of a step"], [(name, f"{part:.2%}") for name, part in shares.items()])


if __name__ == "__main__":
    main()
