"""Copy from the CPU to an accelerator on a side stream, so that the copy overlaps its work."""

from __future__ import annotations

import functools

import torch

from abreast.devices.targets import accelerator_type, resolve


def side_stream(device: torch.device) -> torch.Stream | None:
    """Return the one stream for copies to `device`; None for the CPU, `meta` or no accelerator.

    A device of another type than this machine's accelerator raises an `AssertionError`.
    """
    kind = accelerator_type()
    if kind is None or device.type in ("cpu", "meta"):
        return None
    if device.type != kind:
        raise AssertionError(f"'{device}' has no stream here, where the accelerator is {kind}.")
    return _stream_of(resolve(device))


def copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a copy of `tensor` on `device`, which work on the current stream may use at once."""
    # MPS has one stream only.
    uploading = tensor.device.type == "cpu" and device.type != "mps"
    side = side_stream(device) if uploading else None
    if side is None:
        return tensor.to(device, copy=True)

    with torch.accelerator.device_index(device.index):
        main = torch.accelerator.current_stream()
        # Not `with side:`, which keeps what it must restore in the stream that threads share.
        torch.accelerator.set_stream(side)
        try:
            copy = tensor.to(device, non_blocking=True)
        finally:
            torch.accelerator.set_stream(main)
        main.wait_stream(side)
        # Its memory belongs to the side stream, which could reuse it while `main` still reads.
        copy.record_stream(main)
    return copy


# Cached because the allocator pools memory by stream: each new stream would start a new pool.
@functools.cache
def _stream_of(device: torch.device) -> torch.Stream:
    return torch.Stream(device=device)
