"""Name what a training step uses and no checkpointer saves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast.checkpoint.state import reach
from abreast.data.loader import Loader
from abreast.errors import call_site, warn
from abreast.model.parameters import parameters_of


def name_omissions(things: Iterable[Any], optimizer: Optimizer, loaders: list[Loader]) -> None:
    """Warn, and do not refuse: to save only the weights, or only an adapter, may be meant.

    `things` are those of all checkpointers, and `loaders` those that the step's batch came from.
    """
    found = reach(things)
    saved, kind = set(map(id, found)), type(optimizer).__name__
    missing = {}
    if loose := [p for p in parameters_of(optimizer) if p.requires_grad and id(p) not in saved]:
        shape = tuple(loose[0].shape)
        missing["model"] = f"the model ({len(loose)} parameters, the first of shape {shape})"
    if id(optimizer) not in saved:
        missing["optimizer"] = f"the optimizer ({kind})"
    has_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
    # `initial_lr` may also be the script's own, but only a scheduler wraps `step`.
    if has_scheduler and "step" in vars(optimizer):
        schedulers = (thing for thing in found if isinstance(thing, LRScheduler))
        if not any(scheduler.optimizer is optimizer for scheduler in schedulers):
            missing["scheduler"] = f"the scheduler of {kind}"
    if any(id(loader) not in saved for loader in loaders):
        missing["train"] = "the training loader"
    if missing:
        additions = ", ".join(f'"{name}": {name}' for name in missing)
        warn(
            f"optimizer.step() at {call_site()} uses what is in no checkpointer's state, and would "
            f"start afresh in a resumed run: {'; '.join(missing.values())}. Write:\n\n"
            f"    world.checkpointer(directory, {{..., {additions}}}, every=...)"
        )
