"""Weigh a backward pass by a count that only the device knows, and that may be 0 or large.

The weight is applied where the gradient reaches the parameters, so float16 activations never see
it, and the NaN of a mean over nothing is wiped out wherever it arose. To spare two launches for
each parameter, gradients are weighed a bucketful at a time, and only then reported to the step.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor

from abreast.comm.backends import Backend
from abreast.grad.layout import Gradients, one_bucket_each
from abreast.model.parameters import Parameters
from abreast.runtime.torch_private import add_each, copy_each


def run_backward(
    loss: Tensor,
    weight: Tensor,
    replicated: Parameters,
    parameters: Mapping[int, Tensor],
    **options: Any,
) -> None:
    """Add `weight` times the gradient of `loss`. With a weight of 0 that is 0, and never NaN."""
    with _Pass(weight, replicated, parameters) as backward_pass:
        if options.get("create_graph"):
            backward_pass.weigh_singly(parameters)
        else:
            backward_pass.set_aside()
        loss.backward(**options)
        backward_pass.flush()


class _Pass(ExitStack):
    def __init__(
        self, weight: Tensor, replicated: Parameters, parameters: Mapping[int, Tensor]
    ) -> None:
        super().__init__()
        self._weight, self._is_empty, self._parameters = weight, weight == 0, parameters
        self._earlier: Gradients = {}
        self._fresh: Gradients = {}
        self._nbytes = 0
        self._hooked: set[int] = set()
        self._tell, replicated.on_gradient = replicated.on_gradient, self._on_gradient
        self.callback(setattr, replicated, "on_gradient", self._tell)
        self.callback(self._put_back)

    def set_aside(self) -> None:
        """What `.grad` holds has been weighed, so keep it apart from what comes now."""
        for number, parameter in self._parameters.items():
            if parameter.grad is not None:
                self._earlier[number], parameter.grad = parameter.grad, None

    def weigh_singly(self, numbers: Mapping[int, object]) -> None:
        """Weigh whatever else comes for these parameters on its way to `.grad`."""
        for number in numbers:
            if (parameter := self._parameters[number]).requires_grad:
                self._hooked.add(number)
                self.callback(parameter.register_hook(self._weighed).remove)

    @torch.no_grad()
    def flush(self) -> Gradients:
        fresh, self._fresh, self._nbytes = self._fresh, {}, 0
        parameters, earlier = self._parameters, self._earlier
        plain = {}
        for number, gradient in fresh.items():
            before = earlier.get(number, gradient)
            if gradient.is_sparse or before.is_sparse or before.requires_grad:
                total = cast("Tensor", self._weighed(gradient))
                if number in earlier:
                    del earlier[number]
                    total = total + before if before.is_sparse else before.add_(total)
                parameters[number].grad = total
            else:
                plain[number] = gradient
        for bucket in one_bucket_each(plain):
            row, views = bucket.pack(plain)
            row.mul_(self._weight.to(row.device)).masked_fill_(self._is_empty.to(row.device), 0)
            pairs = [(slot.number, view) for slot, view in zip(bucket.slots, views, strict=True)]
            if new := [(plain[number], view) for number, view in pairs if number not in earlier]:
                copy_each(*zip(*new, strict=True))
            known = [(number, view) for number, view in pairs if number in earlier]
            add_each([earlier[number] for number, _ in known], [view for _, view in known])
            for number, _ in known:
                parameters[number].grad = earlier.pop(number)
        for number in fresh:
            self._tell(number, cast("Tensor", parameters[number].grad))
        return fresh

    def _on_gradient(self, number: int, gradient: Tensor) -> None:
        if number in self._hooked or number not in self._parameters:
            self._tell(number, gradient)
            return
        self._fresh[number] = gradient
        self._nbytes += 0 if gradient.is_sparse else gradient.nbytes
        if self._nbytes >= Backend.bucket_bytes:
            # Reentrant checkpointing may come to a parameter again.
            self.weigh_singly(self.flush())

    def _weighed(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if gradient.is_sparse:
            return torch.zeros_like(gradient) if self._is_empty else gradient * self._weight.item()
        weighed = gradient * self._weight.to(gradient.device, gradient.dtype)
        return weighed.masked_fill_(self._is_empty.to(gradient.device), 0)

    def _put_back(self) -> None:
        """Those that this pass has not reached, or that an error has left unweighed."""
        for number in self._fresh.keys() | self._earlier.keys():
            self._parameters[number].grad = self._earlier.get(number)
