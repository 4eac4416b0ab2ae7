"""Turn the ways of naming a device into the device that a tensor there would report."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from abreast.errors import ConfigError

Target = int | str | torch.device


def accelerator_type() -> str | None:
    """Return the type of this machine's accelerator, such as "cuda", if it has one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type


def resolve(target: Target) -> torch.device:
    """Return the device that `target` names.

    An int is the index of an accelerator, and an accelerator without an index is the current one.

    >>> resolve("cpu:0")
    device(type='cpu')
    """
    if not isinstance(target, (str, torch.device)):
        return _accelerator(operator.index(target))
    device = torch.device(target)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type != accelerator_type():
        raise RuntimeError(
            f"device '{device}' is not available: this machine's accelerator is "
            f"{accelerator_type() or 'missing'}. Pass 'cpu' to run without one."
        )
    index: int | None = device.index
    return _accelerator(torch.accelerator.current_device_index() if index is None else index)


def resolve_all(targets: Sequence[Target]) -> list[torch.device]:
    """Return the devices that `targets` name, of which there must be at least one."""
    if isinstance(targets, (int, str, torch.device)) or len(targets) == 0:
        raise ConfigError(
            f"expected a list of one or more devices, such as [0, 1] or ['cpu', 'cpu'], "
            f"not {targets!r}."
        )
    return [resolve(target) for target in targets]


def resolve_destination(target: Target) -> torch.device:
    """Return the device on which to gather. Here alone, -1 names the CPU."""
    return resolve("cpu" if target == -1 else target)


def _accelerator(index: int) -> torch.device:
    kind = accelerator_type()
    count = 0 if kind is None else torch.accelerator.device_count()
    if kind is None or not 0 <= index < count:
        raise RuntimeError(
            f"there is no accelerator with index {index}: this process sees {count}. "
            "An int always names an accelerator; for the CPU, pass 'cpu'."
        )
    return torch.device(kind, index)
