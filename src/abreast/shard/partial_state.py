"""Keep a script from saving one rank's slices as if they were the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from abreast.errors import ConfigError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.runtime.introspection import argument_of_caller


def only_a_slice(how: str, where: str) -> ConfigError:
    return ConfigError(
        f"the state of a sharded model is used at {call_site()}, {how}, but each rank has only a "
        f"slice of it. Call one of these {where}:\n\n"
        "    world.export(model, directory)\n"
        "    saver.save()"
    )


def mark_slices(model: nn.Module, state: dict[str, Any], *rest: Any) -> None:
    """A hook for `state_dict`. A tensor's attributes are pickled and deep-copied with it."""
    for value in state.values():
        if is_distributed_tensor(value) and not isinstance(value, nn.Parameter):
            vars(value)["is_a_slice"] = _Mark()


class _Mark:
    def __deepcopy__(self, memo: Any) -> _Mark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if argument_of_caller(torch.save, "obj") is not None:
            raise only_a_slice("by torch.save", "on every rank")
        return bool, (True,)
