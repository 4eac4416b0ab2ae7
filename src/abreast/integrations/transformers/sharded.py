"""Save and load what the stock Trainer expects rank 0 to hold whole.

The weights lie where they always do. The optimizer and the scheduler are a checkpoint of ours in
the folder `optimizer`, in which each rank writes its own slices.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import TRAINING_ARGS_NAME

from abreast.errors import CheckpointError
from abreast.model.replicate import is_distributed_tensor
from abreast.shard.slices import divide_like

_FOLDER = "optimizer"


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_distributed_tensor, model.parameters()))


def save_model(trainer: Any, folder: str) -> None:
    is_adapted = bool(getattr(trainer.model, "peft_config", None))
    trainer.world.export(trainer.model, folder, trainable_only=is_adapted)
    if trainer.world.is_main:
        tokenizer = trainer.processing_class
        if tokenizer is None:
            tokenizer = getattr(trainer.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        torch.save(trainer.args, Path(folder, TRAINING_ARGS_NAME))


def save_optimizer(trainer: Any, checkpoint: str) -> None:
    with _checkpointer(trainer, checkpoint) as saver:
        saver.save()


def load_optimizer(trainer: Any, checkpoint: str) -> bool:
    """Return False if a model that was not sharded has saved this checkpoint."""
    if not trainer.world.broadcast(Path(checkpoint, _FOLDER).is_dir()):
        return False
    with _checkpointer(trainer, checkpoint) as saver:
        if not saver.restore():
            raise CheckpointError(f"{checkpoint} lacks its optimizer. Resume from an earlier one.")
    return True


def divide_state(optimizer: Any) -> None:
    """Keep this rank's slices of a state that was loaded whole."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            is_whole = isinstance(value, Tensor) and not is_distributed_tensor(value)
            is_like = is_whole and name != "step" and value.shape == parameter.shape
            if is_like and is_distributed_tensor(parameter):
                state[name] = divide_like(parameter, value)


class _Names:
    """Shows the checkpointer the model, whose weights are saved elsewhere, and so that it is
    sharded. An optimizer's state goes by position, so the same parameters must be trained."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def state_dict(self) -> dict[str, Any]:
        return {"trained": [name for name, p in self.model.named_parameters() if p.requires_grad]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if differing := set(state["trained"]) ^ set(self.state_dict()["trained"]):
            raise CheckpointError(f"{min(differing)} is trained in only one of the two runs.")


def _checkpointer(trainer: Any, checkpoint: str) -> Any:
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # accelerate wraps it in each `train`.
        optimizer = optimizer.optimizer
    state = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
    state["parameters"] = _Names(trainer.model)
    return trainer.world.checkpointer(Path(checkpoint, _FOLDER), state, keep=1)
