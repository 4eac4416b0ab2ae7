"""What a script may ask of the Trainer that could not give the result of one process."""

from __future__ import annotations

import inspect
from typing import Any

import transformers
from torch import nn

from abreast.errors import ConfigError
from abreast.integrations.transformers.cutting import Plan

_INSTEAD = {
    "deepspeed": "To shard the model, pass `shard=True` to the Trainer.",
    "fsdp": "To shard the model, pass `shard=True` to the Trainer.",
    "parallelism_config": "To shard the model, pass `shard=True` to the Trainer.",
    "auto_find_batch_size": "Lower `per_device_train_batch_size`, and keep the batch as it is "
    "with `batch_size=`.",
}


def check_class(kind: type, mixin: type) -> None:
    bases = kind.__mro__
    if transformers.Trainer not in bases[bases.index(mixin) :]:
        raise ConfigError(
            "the mixin must come before a Trainer:\n\n"
            f"    class {kind.__name__}(AbreastMixin, Trainer):"
        )
    for base in bases[: bases.index(transformers.Trainer)]:
        if base is mixin or "training_step" not in vars(base):
            continue
        # One that comes after the mixin runs on each piece, and may wrap the stock step.
        code = inspect.unwrap(vars(base)["training_step"]).__code__
        only_wraps = "training_step" in code.co_names and "backward" not in code.co_names
        if bases.index(base) < bases.index(mixin) or not only_wraps:
            raise ConfigError(
                f"`{base.__name__}.training_step` is a training step of its own, so abreast cannot "
                "run it on each piece and weight its loss. Compute the loss here instead:\n\n"
                "    def compute_loss(self, model, inputs, return_outputs=False, "
                "num_items_in_batch=None):"
            )


def check_arguments(args: Any) -> None:
    for name, advice in _INSTEAD.items():
        if getattr(args, name, None):
            raise ConfigError(f"`{name}` cannot be used with abreast's Trainer. {advice}")
    if "lomo" in args.optim or "layerwise" in args.optim:
        raise ConfigError(
            f"optim={args.optim.value!r} steps during the backward pass, where a process has only "
            "its piece of the gradient. Choose an optimizer that steps after it."
        )


def check_loader(loader: Any) -> None:
    if getattr(loader, "batch_size", 1) is None:
        raise ConfigError(
            "the training DataLoader has a `batch_sampler`, as with 'batch_rebalance', so its "
            "batches have no one size. Give it `batch_size` and a `sampler`. To spare padding:\n\n"
            "    Trainer(..., max_tokens=4096)"
        )


def check_model(model: nn.Module, plan: Plan, ranks: int) -> None:
    is_cut_further = plan.micro_batch_size not in (None, plan.forward_size)
    if is_cut_further and any("BatchNorm" in type(m).__name__ for m in model.modules()):
        raise ConfigError(
            "the model has BatchNorm, whose statistics would change if its micro-batches were cut "
            f"among the processes. {plan.remedy(ranks)}"
        )
