"""Decide which runs it takes to give an answer, and give it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.insight.check import causes
from abreast.insight.check.partings import Parting, find_partings
from abreast.insight.check.runs import NoAnswer, Run, Runner, Supervise, processes
from abreast.launch.processes import Starter, spawn

# Sixteen roundings of float32: more than two orders of a sum differ by, far less than a mistake.
_LEAST_NUDGE = 2e-6


class Answer(NamedTuple):
    code: int
    text: str


def check(
    task: Sequence[str],
    counts: Sequence[int],
    steps: int,
    timeout: float,
    *,
    say: Callable[[str], None] = lambda text: None,
    start: Starter = spawn,
    supervise: Supervise = lambda supervisor, size: supervisor.run(),
) -> Answer:
    """Compare each of the later `counts` with the first. `say` hears of each run as it begins."""
    with tempfile.TemporaryDirectory(prefix="check-", ignore_cleanup_errors=True) as folder:
        runner = Runner(task, steps, timeout, Path(folder), start, supervise)
        try:
            return _Inquiry(runner, counts[0], say).answer(counts[1:], steps)
        except NoAnswer as problem:
            return Answer(problem.code, f"FAILED: {problem}")


def _require_learning(run: Run) -> None:
    """Runs that learn nothing agree, and that says nothing."""
    steps, who = [turn.main for turn in run.turns], f"with {processes(run.count)}"
    if spoilt := next((step for step in steps if step.are_weights_nan), None):
        raise NoAnswer(
            f"{who}, the weights are NaN after step {spoilt.number} ({spoilt.site}), so there is "
            "nothing to compare."
        )
    if not any(step.has_gradient for step in steps):
        raise NoAnswer(
            f"{who}, no step had a gradient ({steps[0].site}), so there is nothing to compare. "
            "Call `backward()` before `step()`, and `zero_grad()` after it."
        )


class _Inquiry:
    def __init__(self, runner: Runner, count: int, say: Callable[[str], None]) -> None:
        self._runner, self._say = runner, say
        say(f"running with {processes(count)}")
        self._reference = runner.run(count)
        _require_learning(self._reference)
        self._was_magnified = False

    def answer(self, counts: Sequence[int], steps: int) -> Answer:
        runs = []
        for count in counts:
            self._say(f"running with {processes(count)}")
            runs.append(self._runner.run(count))
            if (failure := self._examine(runs[-1])) is not None:
                return Answer(1, f"FAILED: {failure}")
        return Answer(0, f"PASSED: {self._summary(runs, steps)}")

    def _examine(self, run: Run) -> str | None:
        reference = self._reference
        partings = find_partings(reference, run)
        lengths = len(reference.turns), len(run.turns)
        if not partings and lengths[0] == lengths[1]:
            return None

        enough = next((p.place + 1 for p in partings if p.is_beyond_doubt), None)
        if enough is None and lengths[0] == lengths[1]:
            enough = partings[-1].place + 1
        repeat = run
        if run.count != reference.count:
            self._say(f"running with {processes(reference.count)} again, to see if it repeats")
            repeat = self._runner.run(reference.count, enough=enough)
        # A nudged run that does not repeat would excuse anything, so this comes first.
        if own := find_partings(reference, repeat):
            return self._explain(own[0], repeat, [causes.why_unrepeatable(own[0])])

        if partings and not partings[0].is_beyond_doubt:
            partings = self._unexcused(run, enough)
            self._was_magnified = True
        counts = reference.count, run.count
        if partings:
            return self._explain(partings[0], run, causes.likely_causes(partings[0], counts))
        if lengths[0] != lengths[1]:
            shorter, longer = sorted((reference, run), key=lambda either: len(either.turns))
            return (
                f"with {processes(shorter.count)}, the script ends after step "
                f"{shorter.turns[-1].main.number}, and with {processes(longer.count)} it goes on."
                f"\n\n{causes.present(causes.STEPS)}"
            )
        return None

    def _unexcused(self, run: Run, enough: int | None) -> list[Parting]:
        """A ReLU whose input is within rounding of zero tips over under one of two opposite nudges.

        Unless they happen to leave that input nearly as it is: hence a second pair.
        """
        reference, nudged = self._reference, list[Run]()
        nudge = max(_LEAST_NUDGE, *(turn.intake.epsilon for turn in reference.turns))
        for size in (nudge, 2 * nudge):
            self._say("running twice with the weights' last digits nudged, to see what that does")
            nudged += [
                self._runner.run(reference.count, enough=enough, nudge=n) for n in (size, -size)
            ]
            partings = find_partings(reference, run, nudged)
            if not partings or len(partings) > len(nudged[0].turns) / 2:
                break
        return partings

    def _explain(self, parting: Parting, run: Run, found: Sequence[str]) -> str:
        counts, step = (self._reference.count, run.count), parting.reference.main
        who = f"{counts[0]} and {counts[1]} processes"
        if counts[0] == counts[1]:
            who = f"two runs with {processes(run.count)}"
        facts = "\n".join(f"  {line}" for line in causes.what_differs(parting, counts))
        heading = f"{who} part at step {step.number} ({step.site})."
        return "\n\n".join([heading, facts, *map(causes.present, found)])

    def _summary(self, runs: Sequence[Run], steps: int) -> str:
        reference = self._reference
        taken = max(turn.main.number for turn in reference.turns)
        *rest, last = (str(run.count) for run in (reference, *runs))
        who = f"{', '.join(rest)} and {last} processes"
        if rest == [last]:
            who = f"two runs with {processes(reference.count)}"
        length = f"{taken} step{'s' * (taken != 1)}"
        if taken < steps:
            length += ", which is all that the script takes"
        size, (kind, name), number = max(
            (size, key, turn.main.number)
            for run in runs
            for turn in run.turns
            for key, size in turn.differences().items()
        )
        if reference.turns[0].main.bitwise:
            lines = [f"{who} agree bit for bit over {length}.", "The largest difference is 0."]
        else:
            where = f" of its size, in {causes.describe(kind, name)} at step {number}"
            lines = [
                f"{who} agree to rounding over {length}.",
                f"The largest difference is {f'{size:.1e}{where}' if size else 0}.",
            ]
        if self._was_magnified:
            lines.append(
                "The model magnifies rounding: nudging its weights' last digits does as much."
            )
        if (thinning := max(turn.main.thinning for turn in reference.turns)) > 1:
            lines.append(
                f"All weights were compared, but only 1 in {thinning} learnt at each step."
            )
        return "\n".join(lines)
