"""Choose the device that a rank computes on, and the backend that reduces on it."""

from __future__ import annotations

import torch
import torch.distributed as dist

from abreast.errors import ConfigError


def parse_device(typed: str | int | torch.device | None) -> torch.device | None:
    """Read a device as people type it. None, a blank and `auto` leave the choice to us."""
    if isinstance(typed, str):
        typed = typed.strip().lower()
    if typed is None or typed in ("", "auto"):
        return None
    try:
        return torch.device(typed)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"{typed!r} is not a device. Pass `device=` or set ABREAST_DEVICE to one such as "
            "'cpu', 'cuda' or 'cuda:0'."
        ) from None


def is_accelerator(device: torch.device) -> bool:
    """MPS does not count: it has no float64 and no streams, and there is one for all ranks."""
    return device.type not in ("cpu", "meta", "mps")


def choose_device(wanted: torch.device | None, local_rank: int) -> torch.device:
    """Return this rank's device, and make it the current one."""
    if wanted is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        wanted = found if found is not None and is_accelerator(found) else torch.device("cpu")
    if wanted.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, wanted.type, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    index = wanted.index if wanted.index is not None else 0 if count == 1 else local_rank
    if index >= count:
        raise ConfigError(
            f"local rank {local_rank} needs {wanted.type}:{index}, but this process sees {count} "
            f"{wanted.type} devices. Start fewer processes, or pass device='cpu'."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(wanted.type, index)


def device_in_use() -> torch.device | None:
    """Return the current accelerator, if the program has begun to use one."""
    found = torch.accelerator.current_accelerator()
    if found is None or not is_accelerator(found):
        return None
    if not getattr(torch.get_device_module(found), "is_initialized", bool)():
        return None
    return torch.device(found.type, torch.accelerator.current_device_index())


def backend_for(device: torch.device) -> str | None:
    """Return the backend that reduces on `device` itself, if this torch has one."""
    name = dist.Backend.default_device_backend_map.get(device.type)
    if name is None or name in ("gloo", "fake") or not dist.is_backend_available(name):
        return None
    return name


def identify(device: torch.device) -> str:
    """Name the hardware, since with CUDA_VISIBLE_DEVICES every rank may call its own `cuda:0`."""
    describe = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    return str(getattr(describe and describe(device), "uuid", device))
