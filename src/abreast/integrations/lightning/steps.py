"""Run a module's steps on this rank's share, and give Lightning the whole batch's outcome."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from abreast.data.batch import Batch
from abreast.errors import ConfigError
from abreast.integrations.lightning import hooks
from abreast.integrations.lightning.combining import Effects, detached, joined, loss_of, merge
from abreast.integrations.lightning.effects import Recorder
from abreast.integrations.lightning.metrics import Metrics
from abreast.integrations.starting import counting_advice
from abreast.nested import flatten, map_leaves
from abreast.world import World

_COUNT = """\
Say in `training_step` how many things the loss is a mean over:

    return {"loss": loss, "loss_count": (labels != -100).sum()}

With class weights, that is `weight[labels].sum()`. If each sample is meant to count alike, it is
`len(labels)`."""


class Outcome(NamedTuple):
    """What came of one piece in training, or of one batch in evaluation."""

    effects: Effects
    output: Any
    batch: Any = None


class Steps:
    """`prepare` does to a piece what Lightning does to a batch before a step."""

    def __init__(
        self,
        world: World,
        trainer: Any,
        prepare: Callable[[Any, int], Any],
        has_micro_batches: bool,
    ) -> None:
        self._world, self._trainer, self._prepare = world, trainer, prepare
        self._module = module = trainer.lightning_module
        self.metrics = Metrics(module, trainer.callbacks)
        self._recorder = Recorder(module, self.metrics)
        self._shares_passes = not has_micro_batches and world.size > 1
        self._has_backward = is_overridden("backward", module, LightningModule)
        self._wants = hooks.wants_of(world, module, trainer.callbacks)
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._at_hand: Any = None
        """The `Batch`, or the `Outcome` of an evaluation, that Lightning has come to."""
        self.is_in_the_loop = False

    def receive(self, batch: Batch | Outcome, stage: str) -> Any:
        """Return what the hooks around this batch are to see."""
        self._at_hand, wanted = batch, self._wants[stage].batch
        if isinstance(batch, Outcome):
            shown = batch.batch if wanted else hooks.blank(batch.effects.rows)
        elif wanted:
            pairs = batch.gather(lambda piece: (self._prepare(piece, 0), batch.piece_size))
            shown = joined(pairs, "the batch")
        else:
            shown = hooks.blank(batch.size)
        self._guard = hooks.ChangeGuard(shown)
        return shown

    # Training

    def train(self, step: Callable[[Any], Any], full_size: int | None) -> Any:
        """Run the forward and backward passes, and keep the gradient until `add_gradients`."""
        self._guard.check("train")
        # Lightning clears `.grad` between its forward and its backward pass, and so after ours.
        parameters = list(self._module.parameters())
        earlier = [parameter.grad for parameter in parameters]
        _assign(parameters, [None] * len(parameters))
        try:
            own = self._loop(step)
            self._gradients = [(p, p.grad) for p in parameters if p.grad is not None]
        finally:
            _assign(parameters, earlier)
        outcomes = [outcome for theirs in self._world.gather(own) or () for outcome in theirs]
        pieces = [outcome.effects for outcome in outcomes]
        self._recorder.repeat(pieces, full_size)
        if any(piece.loss is None for piece in pieces):  # The step skips the batch.
            self._gradients = []
            return None if self._world.size == 1 else torch.zeros((), device=self._world.device)
        return merge([outcome.output for outcome in outcomes], pieces, "the step's output")

    def add_gradients(self) -> None:
        for parameter, gradient in self._gradients:
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad += gradient
        self._gradients = []

    def _loop(self, step: Callable[[Any], Any]) -> list[Outcome]:
        batch, own = self._at_hand, []
        spanning = self.metrics.spanning_the_pass() if self._shares_passes else nullcontext()
        self.is_in_the_loop = True
        try:
            with spanning, counting_advice(_COUNT):
                for piece in batch:
                    run = partial(step, self._prepare(piece, 0))
                    output, effects = self._recorder.record(run, batch.piece_size)
                    loss, count = loss_of(output)
                    if output is not None:
                        self._backward(loss, count)
                    kept = output if self._wants["train"].outputs else loss
                    own.append(Outcome(effects, map_leaves(detached, kept)))
        finally:
            self.is_in_the_loop = False
        return own

    def _backward(self, loss: Any, count: Any) -> None:
        if not isinstance(loss, Tensor):
            raise ConfigError(
                "`training_step` must return a tensor, a dict with one under 'loss', or None."
            )
        if (batches := self._trainer.accumulate_grad_batches) > 1:
            loss = loss * (1 / batches)
        if scaler := getattr(self._trainer.precision_plugin, "scaler", None):
            loss = scaler.scale(loss)
        if count is None:
            self._module.backward(loss)
        elif self._has_backward:
            raise ConfigError(
                "the module has its own `backward`, which cannot weight by `loss_count`. Remove it."
            )
        else:
            self._world.backward(loss, count=count)

    # Evaluation

    def evaluate(self, stage: str, step: Callable[[Any], Any], batch: Any, index: int) -> Outcome:
        """Run one batch on this rank alone. `index` is its loader's."""
        batch, wants = self._prepare(batch, index), self._wants[stage]
        rows = next((len(x) for x in flatten(batch)[0] if isinstance(x, Tensor) and x.ndim), 1)
        output, effects = self._recorder.record(partial(step, batch), rows)
        output = map_leaves(detached, output) if wants.outputs or stage == "predict" else None
        return Outcome(effects, output, batch if wants.batch else None)

    def repeat(self, stage: str) -> Any:
        """Do on this rank what the step did where it ran, and return its output."""
        self._guard.check(stage)
        self._recorder.repeat([self._at_hand.effects], None)
        return self._at_hand.output


def _assign(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
