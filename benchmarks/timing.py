"""Time rivals in turns, so that whatever else the machine does falls on all of them."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import abreast


def interleaved(
    world: abreast.World, rivals: dict[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Return each rival's seconds per call in each round: the slowest rank's mean over a burst."""

    def burst(call: Callable[[], object], calls: int) -> float:
        world.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return world.max(time.perf_counter() - start) / calls

    for call in rivals.values():
        burst(call, 5)
    calls = {name: max(2, round(seconds / burst(call, 5))) for name, call in rivals.items()}
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            times[name].append(burst(rivals[name], calls[name]))
    return times


def duration(times: Sequence[float]) -> str:
    median = statistics.median(times)
    return f"{median * 1e6:.0f} µs" if median < 1e-3 else f"{median * 1e3:.1f} ms"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    digits = 1 if median >= 5 else 2
    return f"{median:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
