"""Say how finely an optimizer can be divided without a change in its result."""

from __future__ import annotations

import inspect
from typing import Any, Literal

from torch import optim

from abreast.errors import ConfigError, call_site

NAME = "world.shard_optimizer(optimizer)"

By = Literal["element", "parameter"]

_KNOWN: dict[Any, By] = {
    **dict.fromkeys([optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop], "element"),
    **dict.fromkeys([optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam], "element"),
    **dict.fromkeys([optim.Adadelta, optim.Adagrad], "element"),
    **dict.fromkeys([optim.Adafactor, optim.Muon, optim.SparseAdam], "parameter"),
}
_UNKNOWN = """\
does not know {name}, and cannot see whether its step can be divided. Say what the update of a \
weight depends on:

    world.shard_optimizer(optimizer, by="element")    # that weight alone, as in Adam or Lion
    world.shard_optimizer(optimizer, by="parameter")  # its own tensor, as in LARS or Shampoo

If it depends on other tensors, as through a norm of all gradients, leave it unsharded."""


def known_grain(optimizer: optim.Optimizer) -> By | None:
    """Return how its step can be divided, if that is the step of one of torch's optimizers."""
    step = inspect.unwrap(type(optimizer).step)
    return next((by for kind, by in _KNOWN.items() if inspect.unwrap(kind.step) is step), None)


def choose_grain(optimizer: Any, by: By | None) -> By:
    """Return how to divide it, or refuse it."""

    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{NAME} at {call_site()} {problem}")

    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise refuse(f"takes a torch.optim.Optimizer, not this {name}.")
    if by not in (None, "element", "parameter"):
        raise refuse(f'takes by="element" or by="parameter", not {by!r}.')
    if isinstance(optimizer, optim.LBFGS):
        raise refuse(f"cannot divide {name}, which moves all weights as one. Leave it unsharded.")
    if any(isinstance(value, optim.Optimizer) for value in vars(optimizer).values()):
        raise refuse(f"cannot divide {name}, which wraps another optimizer. Leave it unsharded.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise refuse(f"cannot divide {name} with differentiable=True. Leave it unsharded.")
    known = known_grain(optimizer)
    if (by, known) == ("element", "parameter"):
        raise refuse(f"can divide {name} only by whole parameter. Leave out `by`.")
    if (chosen := by or known) is None:
        raise refuse(_UNKNOWN.format(name=name))
    return chosen
