"""Run the script once, out of sight and away from its checkpoints, and read what it did."""

from __future__ import annotations

import re
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from abreast import settings
from abreast.errors import AbreastError, is_users, rank_table
from abreast.insight.check.records import Intake, Orders, StepRecord, read_steps
from abreast.insight.starting import with_variables
from abreast.launch.processes import Starter
from abreast.launch.supervisor import Outcome, Supervisor

_LINES_SHOWN = 10
_TICK = 0.1
_FRAME = re.compile(r'File "(.*)", line (\d+)')

Supervise = Callable[[Supervisor, int], Outcome]
"""Runs a supervisor of that many ranks to its end."""


class NoAnswer(AbreastError):
    """The script cannot be compared with itself, and so does not pass."""

    def __init__(self, *paragraphs: str, code: int = 1) -> None:
        super().__init__("\n\n".join(filter(None, paragraphs)))
        self.code = code


def processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"


class Turn(NamedTuple):
    """All ranks' accounts of one optimizer step."""

    ranks: Sequence[StepRecord]

    @property
    def main(self) -> StepRecord:
        return self.ranks[0]

    @property
    def intake(self) -> Intake:
        own = [step.intake for step in self.ranks]
        return Intake(
            sum(intake.samples for intake in own),
            sum(intake.indices for intake in own),
            sum(intake.content for intake in own),
            next((intake.source for intake in own if intake.source != "outside"), "outside"),
            any(intake.draws for intake in own),
            max(intake.epsilon for intake in own),
        )

    def differences(self) -> dict[tuple[str, str], float]:
        """Return, by kind and name, the largest on any rank."""
        found: dict[tuple[str, str], float] = {}
        for step in self.ranks:
            for kind, by_name in step.differences.items():
                for name, difference in by_name.items():
                    found[kind, name] = max(difference, found.get((kind, name), 0.0))
        return found


class Run(NamedTuple):
    count: int  # type: ignore[assignment]
    turns: list[Turn]


class Runner:
    """The first run that it makes is the reference for all later ones."""

    def __init__(
        self,
        task: Sequence[str],
        steps: int,
        timeout: float,
        folder: Path,
        start: Starter,
        supervise: Supervise,
    ) -> None:
        self._task, self._steps, self._timeout, self._folder = task, steps, timeout, folder
        self._start, self._supervise = start, supervise
        self._made = 0

    def run(self, count: int, *, enough: int | None = None, nudge: float = 0.0) -> Run:
        folder = self._folder / str(self._made)
        folder.mkdir()
        self._made += 1
        reference = str(self._folder / "0")
        orders = Orders(str(folder), reference, count, self._timeout, self._steps, enough, nudge)
        outcome = self._launch(orders)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)

        if outcome.stopped:
            raise NoAnswer("the check was stopped.", code=outcome.code or 1)
        # Once all are through, one rank may yet take another's sudden end for a failure.
        if outcome.code and not all(orders.receipt(rank).exists() for rank in range(count)):
            problem = f"the script failed with {processes(count)}."
            raise NoAnswer(problem, _tail(folder), outcome.report)
        if not all(orders.log(rank).exists() for rank in range(count)):
            raise NoAnswer(
                f"with {processes(count)}, the script ended without calling `abreast.init()`, so "
                "there is nothing to compare.",
                _tail(folder),
            )
        by_rank = [read_steps(orders.log(rank)) for rank in range(count)]
        if not by_rank[0]:
            raise NoAnswer(
                f"with {processes(count)}, the script took no step, so there is nothing to "
                "compare. A step is a call of `step()` on a torch optimizer, outside "
                "`world.on_main`. Give the script arguments that make it train.",
                _tail(folder),
            )
        if len(set(map(len, by_rank))) > 1:
            raise NoAnswer(
                f"with {processes(count)}, the ranks took different numbers of steps: "
                f"{', '.join(str(len(steps)) for steps in by_rank)}. Every rank must call "
                "`optimizer.step()`, also one that had no piece of the batch."
            )
        return Run(count, list(map(Turn, zip(*by_rank, strict=True))))

    def _launch(self, orders: Orders) -> Outcome:
        variables = {
            settings.CHECK: orders.pack(),
            settings.CHECKPOINT_SANDBOX: str(Path(orders.folder, "checkpoints")),
            "ABREAST_PROGRESS": "off",
            "NVIDIA_TF32_OVERRIDE": "0",  # TF32 rounds as float16 does, and would hide mistakes.
        }
        start = with_variables(self._start, variables)
        output = Path(orders.folder, "output").open("w", errors="replace")  # noqa: SIM115
        with output, redirect_stdout(output), redirect_stderr(output):
            supervisor = Supervisor(self._task, orders.ranks, start=start)
            with _ended_if_stuck(supervisor, orders):
                return self._supervise(supervisor, orders.ranks)


@contextmanager
def _ended_if_stuck(supervisor: Supervisor, orders: Orders) -> Iterator[None]:
    is_over, is_stuck = threading.Event(), threading.Event()

    def watch() -> None:
        before, waited = None, 0.0
        while not is_over.wait(_TICK):
            written = orders.log(0).stat().st_size if orders.log(0).exists() else None
            before, waited = written, waited + _TICK if written == before else 0.0
            if waited > orders.timeout:
                is_stuck.set()
                supervisor.stop(signal.SIGKILL)
                return

    watcher = threading.Thread(target=watch, name="abreast check")
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    if is_stuck.is_set():
        places = {rank: _place(orders.stack(rank)) for rank in range(orders.ranks)}
        problem = f"with {processes(orders.ranks)}, no step came for {orders.timeout:g} s."
        advice = "If the script is only slow, raise --timeout."
        raise NoAnswer(problem, rank_table(places), _tail(Path(orders.folder)), advice)


def _place(stack: Path) -> str:
    if not stack.exists():
        return "has not come through `abreast.init()`"
    main_thread = stack.read_text(errors="replace").rpartition("\nThread ")[2]
    sites = (f"{Path(file).name}:{n}" for file, n in _FRAME.findall(main_thread) if is_users(file))
    return f"was at {next(sites, 'an unknown place')}"


def _tail(folder: Path) -> str:
    with (folder / "output").open(errors="replace") as output:
        lines = deque((line.rstrip() for line in output if line.strip()), _LINES_SHOWN)
    return "\n".join(
        ["The last that it printed:", *(f"  {line}" for line in lines)] if lines else []
    )
