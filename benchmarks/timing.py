"""Time rivals in turns, so that whatever else the machine does falls on all of them."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import abreast


def in_turns(
    bursts: Mapping[str, Callable[[int], float]], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Return each rival's result in each round. `burst(calls)` returns seconds per call."""
    calls = dict.fromkeys(bursts, 4)
    for _ in range(2):  # To warm up, and then to see how many calls fill a burst.
        calls = {name: max(2, round(seconds / bursts[name](n))) for name, n in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in bursts}
    for turn in range(rounds):
        for name in list(bursts)[:: -1 if turn % 2 else 1]:
            times[name].append(bursts[name](calls[name]))
    return times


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

    return in_turns({name: partial(burst, call) for name, call in rivals.items()}, rounds, seconds)


def duration(times: Sequence[float]) -> str:
    median = statistics.median(times)
    if median >= 1:
        return f"{median:.2f} s"
    return f"{median * 1e6:.0f} µs" if median < 1e-3 else f"{median * 1e3:.1f} ms"


def megabytes(sizes: Sequence[float]) -> str:
    return f"{statistics.median(sizes) / 1e6:.0f} MB"


def quartiles(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Those of the rounds' ratios: the lower, the median and the upper."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, median, high = quartiles(above, below)
    digits = 1 if median >= 5 else 2
    return f"{median:.{digits}f}x ({low:.{digits}f} to {high:.{digits}f})"


def goal(
    above: Sequence[float],
    below: Sequence[float],
    *,
    least: float | None = None,
    most: float | None = None,
) -> str:
    """State a bound on the median ratio, and whether it is met."""
    median = quartiles(above, below)[1]
    text, is_met = (f"≤ {most:g}x", median <= most) if most else (f"≥ {least:g}x", median >= least)
    return f"{text}: {'met' if is_met else '**missed**'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def command_line(
    about: str, cases: Collection[str], *, rounds: int, **more: Mapping[str, Any]
) -> argparse.Namespace:
    """Return the `cases` that were named (or else all), the `rounds`, and the options in `more`."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=rounds)
    for name, description in more.items():
        parser.add_argument(f"--{name}", **description)
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in cases]:
        parser.error(f"there is no case {unknown[0]!r}. Choose among: {', '.join(cases)}.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    options.cases = options.cases or list(cases)
    return options
