"""The Trainer. Every rank runs the stock loops as one process would, and only steps are shared."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from abreast.data.source import yes_or_no
from abreast.errors import ConfigError, whole_number
from abreast.integrations.starting import join_world, require_hooks
from abreast.integrations.transformers import refusals, sharded
from abreast.integrations.transformers.accelerator import WorldAccelerator, stand_alone
from abreast.integrations.transformers.cutting import make_plan
from abreast.integrations.transformers.loaders import (
    EvaluatedBatches,
    TrainingBatches,
    Turn,
    lengths_of,
)
from abreast.integrations.transformers.steps import Step
from abreast.order.seeds import derive
from abreast.runtime.log import say
from abreast.world import World

_HOOKS = """create_accelerator_and_postprocess set_initial_training_values get_resumed_dataloader
training_step evaluation_loop prediction_step _prepare_for_training _get_num_items_in_batch
_track_num_input_tokens _save _save_checkpoint _save_rng_state _save_optimizer_and_scheduler
_load_optimizer_and_scheduler _move_model_to_device"""
_STATE = "checkpoint-*/trainer_state.json"


class AbreastMixin:
    """Gives a subclass of `transformers.Trainer` the result of one process. Put it first:

        class Trainer(AbreastMixin, Seq2SeqTrainer): ...

    Args:
        batch_size: The samples in an optimizer step, on all processes together. By default it is
            what one process takes: `per_device_train_batch_size * gradient_accumulation_steps`.
        max_tokens: Sort each batch by length, and cut it so that no piece has more tokens than
            this, with its padding.
        bitwise: Give the same bits at any number of processes. A batch must then have a
            micro-batch for each of them.
        shard: Keep 1/N of the weights, gradients and optimizer state on each rank, as
            `world.shard_model` does. A model that you have given to that needs no flag.
    """

    args: Any
    accelerator: Any
    model: Any
    optimizer: Any
    state: Any
    current_flos: float
    is_in_train: bool
    prediction_step: Any
    preprocess_logits_for_metrics: Any

    def __init__(
        self,
        *arguments: Any,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        bitwise: bool | None = None,
        shard: bool = False,
        **options: Any,
    ) -> None:
        require_hooks("transformers", transformers.Trainer, _HOOKS)
        refusals.check_class(type(self), AbreastMixin)
        for name, number in ("batch_size", batch_size), ("max_tokens", max_tokens):
            if number is not None:
                whole_number(name, number, least=1)
        self._batch_size, self._max_tokens, self._bitwise = batch_size, max_tokens, bitwise
        self._batches: TrainingBatches | None = None
        self._shard = yes_or_no("shard", shard)
        self._placed: Any = None
        super().__init__(*arguments, **options)
        require_hooks("transformers", self, "_loss_shifts_labels")

    @property
    def world(self) -> World:
        return self.accelerator.world  # type: ignore[no-any-return]

    @property
    def _stock(self) -> Any:
        return super()

    # Setting up

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self.args)
        world = join_world(self.args.device.type, self._bitwise)
        stand_alone(self.args, world)
        self._stock.create_accelerator_and_postprocess()
        self.accelerator = WorldAccelerator(self.accelerator, world)
        self.gather_function = self.accelerator.gather_for_metrics

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:
            found = self.world.on_main(_latest_checkpoint, self.args.output_dir)
            resume_from_checkpoint = found or True  # The stock Trainer says that there is none.
        return self._stock.train(resume_from_checkpoint, *arguments, **options)

    def hyperparameter_search(self, *arguments: Any, **options: Any) -> Any:
        if self.world.size > 1:
            raise ConfigError(
                "`hyperparameter_search` would choose other trials in each process. Run it in one, "
                "or start a job for each trial."
            )
        return self._stock.hyperparameter_search(*arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """It is the first to see the loader, even if a subclass has made that."""
        world = self.world
        refusals.check_loader(dataloader)
        forward_size = getattr(dataloader, "batch_size", None) or args.train_batch_size
        size = self._batch_size or forward_size * args.gradient_accumulation_steps
        plan = make_plan(size, forward_size, self._max_tokens, world.size, world.bitwise)
        refusals.check_model(self.model, plan, world.size)
        lengths = None
        if self._max_tokens:
            name = getattr(self.model, "main_input_name", "input_ids")
            lengths = lengths_of(dataloader.dataset, args.length_column_name, name)
        is_first = self._batches is None
        self._batches = TrainingBatches(world, dataloader, plan, args, lengths)
        if is_first and world.is_main:
            say(
                f"each optimizer step takes {size} samples, on all {world.size} processes "
                "together. To change that, pass batch_size= to the Trainer."
            )
        return self._stock.set_initial_training_values(args, self._batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._batch_size or self._stock.get_total_train_batch_size(args)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader.without_first(num_batches)

    def _prepare_for_training(self, max_steps: int, _: Any, resume_from_checkpoint: Any) -> Any:
        self._place_model()
        if self.accelerator.scaler is not None:
            self.world.replicate(self.accelerator.scaler)
        return self._stock._prepare_for_training(max_steps, self._batches, resume_from_checkpoint)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        if not (self._shard or sharded.is_sharded(model)):  # All of it may not fit there.
            self._stock._move_model_to_device(model, self.world.device)

    def _place_model(self) -> None:
        if not sharded.is_sharded(self.model):
            (self.world.shard_model if self._shard else self.world.replicate)(self.model)
        self._placed = self.model

    # Training

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Run all pieces of a batch at its last turn, and return the whole loss on every rank."""
        if not isinstance(inputs, Turn):
            raise ConfigError("abreast's Trainer runs `training_step` only as part of `train()`.")
        loss = 0.0
        if inputs.batch is not None:
            assert self._batches is not None
            model.train()  # Also on a rank with no piece.
            loss, operations, tokens = Step(self, super(), inputs.batch, self._batches.plan).run(
                model
            )
            self.current_flos += operations
            self.state.num_input_tokens_seen += tokens
        return torch.tensor(loss, device=self.args.device)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """A turn has none. `training_step` has counted those of the pieces."""

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if self._placed is not self.model:
            self._place_model()
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        predict, shorten = self.prediction_step, self.preprocess_logits_for_metrics

        def step(inputs: Any) -> Any:
            loss, logits, labels = predict(
                self.model, inputs, prediction_loss_only, ignore_keys=ignore_keys
            )
            # Here rather than in the stock loop, so that less is sent.
            if shorten is not None and logits is not None:
                logits = shorten(logits, labels)
            return loss, logits, labels

        # Nothing is drawn in training, since a resumed run may evaluate once more or less.
        moment = self.state.global_step if self.is_in_train else int(torch.randint(2**62, ()))
        seed, has_inputs = derive(self.args.seed, moment), "inputs" in self.args.include_for_metrics
        batches = EvaluatedBatches(self.world, dataloader, step, seed, has_inputs)
        # For the length of the loop, this hides the method of any subclass, which has run already.
        self.prediction_step = lambda *_, **__: batches.result
        self.preprocess_logits_for_metrics = None
        try:
            return self._stock.evaluation_loop(
                batches, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            del self.prediction_step
            self.preprocess_logits_for_metrics = shorten

    # Saving. Rank 0 writes, and no rank goes on before it could read that.

    def save_model(self, *arguments: Any, **options: Any) -> None:
        self._stock.save_model(*arguments, **options)
        self.world.barrier()

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self._stock._save_checkpoint(*arguments, **options)
        self.world.barrier()

    def _save(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        if sharded.is_sharded(self.model):
            sharded.save_model(self, output_dir or self.args.output_dir)
        else:
            self._stock._save(output_dir, *arguments, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if sharded.is_sharded(self.model):
            sharded.save_optimizer(self, output_dir)
        else:
            self._stock._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not sharded.load_optimizer(self, checkpoint):
            self._stock._load_optimizer_and_scheduler(checkpoint)
            sharded.divide_state(self.optimizer)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # All ranks have the same.
            self._stock._save_rng_state(output_dir)


class Trainer(AbreastMixin, transformers.Trainer):
    """`transformers.Trainer` with the result of one process, on any number of them.

    It takes the stock arguments, and those of `AbreastMixin`.
    """


def _latest_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """A kill may have cut the last one short. The state's file is the last to be written."""
    steps = {path.parent.name.partition("-")[2]: path for path in Path(folder).glob(_STATE)}
    for step in sorted(filter(str.isdigit, steps), key=int, reverse=True):
        with suppress(ValueError):
            json.loads(steps[step].read_text())
            return str(steps[step].parent)
    return None
