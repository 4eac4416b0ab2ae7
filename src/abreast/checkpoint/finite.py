"""Tell a checkpoint of a run that has diverged from one that is worth going on from."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from abreast.comm.codec import is_plain

_SUMMABLE = (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128)


def is_finite(tensor: Tensor) -> bool:
    if not is_plain(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    with torch.no_grad():
        # A finite sum settles it in one pass, with no memory. Any other may be an overflow.
        if tensor.dtype in _SUMMABLE and tensor.sum().isfinite():
            return True
        wide = tensor.float() if tensor.element_size() == 1 else tensor
        return bool(wide.isfinite().all())


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(map(is_finite, tensors))
