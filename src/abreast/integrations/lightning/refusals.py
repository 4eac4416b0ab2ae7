"""What a Lightning script may do that could not give the result of one process."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from abreast.data.batch import Batch
from abreast.errors import ConfigError
from abreast.integrations.lightning.loaders import Result
from abreast.nested import flatten


def check_module(module: Any) -> None:
    trainer = module.trainer
    if trainer.state.fn == "fit" and not module.automatic_optimization:
        raise ConfigError(
            "manual optimization (`automatic_optimization = False`) steps inside `training_step`, "
            "where a process has only its piece of the gradient. Let Lightning step, or write the "
            "loop with abreast itself, as examples/gan.py does."
        )
    for stage in ("training", "validation", "test", "predict"):
        step = getattr(module, f"{stage}_step")
        if is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            raise ConfigError(
                f"`{stage}_step(self, dataloader_iter)` fetches batches itself, so they cannot be "
                f"divided. Write:\n\n    def {stage}_step(self, batch, batch_idx):"
            )
    for owner, base in (module, LightningModule), (trainer.datamodule, LightningDataModule):
        if is_overridden("on_before_batch_transfer", owner, base):
            raise ConfigError(
                "Lightning calls `on_before_batch_transfer` before a strategy can cut the batch. "
                "Move its code into `collate_fn`, or into the hook that runs on each piece:\n\n"
                "    def on_after_batch_transfer(self, batch, dataloader_idx):"
            )


def check_training(trainer: Any, bitwise: bool, micro_batch_size: int | None) -> None:
    if bitwise and micro_batch_size is None:
        raise ConfigError(
            "the same bits need the same pieces at any number of processes. Give their size:\n\n"
            "    AbreastStrategy(bitwise=True, micro_batch_size=16)"
        )
    if trainer.world_size > 1 and getattr(trainer, "_val_check_time_interval", None) is not None:
        raise ConfigError(
            "with a time as `val_check_interval`, each process would go by its own clock. Give a "
            "number of batches:\n\n    Trainer(val_check_interval=500)"
        )


def check_uncombined(batch: Any) -> None:
    if any(isinstance(leaf, (Batch, Result)) for leaf in flatten(batch)[0]):
        raise ConfigError(
            "a step takes batches from a list, a dict or a `CombinedLoader` of loaders, whose "
            "pieces would not match. Join the datasets, and give it one DataLoader:\n\n"
            "    DataLoader(torch.utils.data.StackDataset(a=first, b=second), batch_size=256)"
        )


def collective(name: str, ours: str) -> ConfigError:
    return ConfigError(
        f"`{name}` in `training_step` needs equal pieces on all processes, and they may be unequal "
        "or missing. This spans the whole batch, and carries gradients:\n\n"
        f"    whole = self.trainer.strategy.world.{ours}(x)"
    )
