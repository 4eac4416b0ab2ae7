"""The module `torch.standin`, and the counters."""

import ctypes
import functools
import types

import torch

from stand_in import DEVICE, build

_COUNT = 4


@functools.cache
def compiled():
    return ctypes.CDLL(str(build.library()))


def variable(name):
    """Return `launches`, `waits` or `is_blocked` of `device.cpp`."""
    return (ctypes.c_bool if name == "is_blocked" else ctypes.c_long).in_dll(compiled(), name)


def on_host(tensor):
    """Return the same memory as a tensor on the CPU. That is neither a launch nor a wait."""
    return torch.ops.stand_in.on_host(tensor.detach())


generator = torch.Generator()


def _index(device):
    index = torch.device(device).index if isinstance(device, torch.device | str) else device
    return torch.accelerator.current_device_index() if index is None else index


def _properties(device=None):
    return types.SimpleNamespace(name="stand-in", uuid=f"stand-in-{_index(device)}")


def register():
    compiled()
    torch.utils.rename_privateuse1_backend(DEVICE)
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: _COUNT,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
        get_device_properties=_properties,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module(DEVICE, module)
    torch.ops.stand_in.draw_from(generator)
