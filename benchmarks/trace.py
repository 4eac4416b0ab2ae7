"""What `--trace` costs a step on two ranks.

The same processes take turns with the tracer listening and not, since the difference between two
whole runs would drown in their noise.
"""

import tempfile
import time
from collections.abc import Callable

import abreast
from abreast.events import Event
from abreast.insight.trace.log import TraceLog
from abreast.insight.trace.tracer import Tracer
from benchmarks.models import WORKS, our_step
from benchmarks.timing import command_line, duration, goal, interleaved, quartiles, table

CASES = ["small MLP", "large MLP", "conv net"]


def measure(case: str, log: TraceLog, rounds: int) -> dict[str, list[float]]:
    world = abreast.init(seed=0, device="cpu")
    step = our_step(world, WORKS[case])
    attributes = [*vars(world._events).values(), *vars(world._scope.heartbeat).values()]
    events = [found for found in attributes if isinstance(found, Event)]
    plain = [list(event) for event in events]
    Tracer(world._scope, world._events, log.pack())
    traced = [list(event) for event in events]

    def step_with(listeners: list[list[Callable[..., None]]]) -> None:
        for event, own in zip(events, listeners, strict=True):
            event[:] = own
        step()

    rivals = {"plain": lambda: step_with(plain), "traced": lambda: step_with(traced)}
    return interleaved(world, rivals, rounds, 0.03)


def row(case: str, rounds: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        log = TraceLog(folder, time.monotonic_ns(), chunk=2**14)
        log.create(2)
        times = abreast.launch(measure, case, log, rounds, n=2)[0]
    plain, traced = times["plain"], times["traced"]
    low, median, high = (ratio - 1 for ratio in quartiles(traced, plain))
    cost = f"{median:+.1%} ({low:+.1%} to {high:+.1%})"
    return [case, duration(plain), duration(traced), cost, goal(traced, plain, most=1.02)]


def main() -> None:
    options = command_line(__doc__, CASES, rounds=401)
    rows = (row(case, options.rounds) for case in options.cases)
    table(["Model", "A step", "Traced", "Cost (quartiles)", "Goal"], rows)


if __name__ == "__main__":
    main()
