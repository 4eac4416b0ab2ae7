"""What the command tells the ranks of one run, and what they write down for it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

# What is compared, in the order in which a step brings it about.
START = "starting value"
GRADIENT = "gradient"
STEPPED = "gradient that the optimizer sees"
WEIGHT = "value"
BUFFER = "buffer"

FLOAT32_EPSILON = 2.0**-23


class Orders(NamedTuple):
    """They travel in one environment variable."""

    folder: str
    """Where this run's ranks write."""
    reference: str
    """Where the reference run keeps its tensors. For that run, it is `folder`."""
    ranks: int
    timeout: float
    """The seconds without a step after which the run is ended."""
    steps: int
    """Stop once one optimizer has taken this many."""
    enough: int | None = None
    """Or once all of them together have taken this many."""
    nudge: float = 0.0
    """Move each weight up or down by this share of itself, before the first step."""

    def pack(self) -> str:
        return json.dumps(self)

    @classmethod
    def unpack(cls, text: str) -> Orders:
        return cls(*json.loads(text))

    def log(self, rank: int) -> Path:
        """It exists once the rank has joined, and gets a line for each step."""
        return Path(self.folder, f"rank{rank}.jsonl")

    def stack(self, rank: int) -> Path:
        """Where the rank shows what it is doing, once a step is nearly overdue."""
        return Path(self.folder, f"rank{rank}.stack")

    def receipt(self, rank: int) -> Path:
        """It exists once the rank has taken all steps that were asked for."""
        return Path(self.folder, f"rank{rank}.done")


class Intake(NamedTuple):
    """What went into a gradient on one rank."""

    samples: int = 0
    indices: int = 0
    """A sum of the samples' digests, so that it adds up over ranks."""
    content: float = 0.0
    """The sum of the squares of their numbers."""
    source: str = "outside"
    """`loader`, `batches`, or `outside` for a backward pass outside any loop."""
    draws: bool = False
    """Whether random numbers were drawn for a piece whose size depends on the count."""
    epsilon: float = FLOAT32_EPSILON
    """That of the coarsest dtype in use."""


class StepRecord(NamedTuple):
    """One rank's account of one optimizer step."""

    number: int
    site: str
    seed: int
    bitwise: bool
    is_replicated: bool
    has_gradient: bool
    is_gradient_nan: bool
    are_weights_nan: bool
    thinning: int
    intake: Intake
    settings: dict[str, Any]
    """The optimizer's, such as `lr`."""
    differences: dict[str, dict[str, float]]
    """From the reference run, as a share of each tensor's size: by kind, then by name."""
    faint: list[str]
    """The parameters whose gradients are far smaller than the others'."""
    whole: list[float]
    """The whole gradient, folded into one short row."""
    parts: list[list[float]]
    """Each of this rank's pieces' own gradients, folded alike."""

    def append_to(self, log: Path) -> None:
        with log.open("a") as file:
            print(json.dumps(self), file=file)


def read_steps(log: Path) -> list[StepRecord]:
    steps = [StepRecord(*json.loads(line)) for line in log.read_text().splitlines()]
    return [step._replace(intake=Intake(*step.intake)) for step in steps]
