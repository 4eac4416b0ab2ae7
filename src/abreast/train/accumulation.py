"""This rank's part of one gradient, while autograd adds it up in `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from abreast.torch_private import version


class Accumulation:
    """Sets aside what `.grad` held, so that only the new part is weighted and exchanged.

    The new part is `unit` times what `.grad` holds. Pieces of equal weight thus add up with no
    extra pass over the gradient, and its scale stays that of a mean, which float16 needs.
    """

    def __init__(self, parameters: Mapping[int, Tensor], on_tampering: Callable[[int], None]):
        self.parameters, self._on_tampering = parameters, on_tampering
        self.unit = 1.0
        self.used: set[int] = set()
        self._marks: dict[int, tuple[Tensor, int]] = {}
        self._found = {n: grad for n, p in parameters.items() if (grad := p.grad) is not None}
        self._earlier = {n: grad for n, grad in self._found.items() if parameters[n].requires_grad}
        self._stand_in()

    def _stand_in(self) -> None:
        # Zeros rather than None, so that clearing the earlier gradient shows.
        for number, earlier in self._earlier.items():
            self.parameters[number].grad = zeros = torch.zeros_like(earlier)
            self._marks[number] = zeros, version(zeros)

    def hear(self, number: int, gradient: Tensor) -> None:
        """Note that autograd has just added to a parameter's gradient."""
        now = version(gradient)
        if number in self._marks:
            earlier, then = self._marks[number]
            # Autograd adds in place, once, unless it builds a graph or the gradient is sparse.
            is_odd = earlier is not gradient or now > then + 1
            if is_odd and not (torch.is_grad_enabled() or earlier.is_sparse):
                self._on_tampering(number)
        self._marks[number] = gradient, now
        self.used.add(number)

    def check(self) -> None:
        """Report a gradient that anything but autograd has set or changed."""
        for number, (gradient, then) in self._marks.items():
            if self.parameters[number].grad is not gradient or version(gradient) != then:
                self._on_tampering(number)
        for number in self.parameters.keys() - self._marks.keys() - self._found.keys():
            if number >= 0 and self.parameters[number].grad is not None:
                self._on_tampering(number)

    def is_cleared(self) -> bool:
        return bool(self._marks) and all(self.parameters[n].grad is None for n in self._marks)

    def rebase(self, unit: float) -> None:
        """Express what has been added so far in another unit."""
        if unit != self.unit:
            for number, gradient in self._gradients().items():
                self.parameters[number].grad = gradient.mul_(self.unit / unit)
                self._marks[number] = gradient, version(gradient)
            self.unit = unit

    def take(self, *, more: bool = False) -> dict[int, Tensor]:
        """Remove and return what has been added. With `more`, be ready for further pieces."""
        gradients = self._gradients()
        for number in self._marks:
            self.parameters[number].grad = None
        self.used, self._marks = set(), {}
        if more:
            self._stand_in()
        return gradients

    def finish(self, gradients: Mapping[int, Tensor]) -> None:
        """Leave in `.grad` what it held before, plus `gradients`."""
        for number in self._marks:
            self.parameters[number].grad = None
        for number, earlier in self._earlier.items():
            self.parameters[number].grad = earlier
        for number, gradient in gradients.items():
            before = self._earlier.get(number)
            if before is None:
                self.parameters[number].grad = gradient
            elif before.requires_grad or before.is_sparse:
                self.parameters[number].grad = gradient + before.detach()
            else:
                before.add_(gradient)

    def _gradients(self) -> dict[int, Tensor]:
        return own_gradients(self.parameters, self.used)


def own_gradients(parameters: Mapping[int, Tensor], numbers: set[int]) -> dict[int, Tensor]:
    """Return these parameters' gradients, such that each can be changed in place by itself."""
    gradients, addresses = {}, set()
    for number in sorted(numbers):
        gradient = parameters[number].grad
        if gradient is None:
            continue
        if gradient.requires_grad:
            gradient = gradient.detach().clone()
        if gradient.is_conj():
            gradient = gradient.resolve_conj()
        if gradient.is_sparse:
            gradient = gradient.coalesce().clone()
        elif (address := gradient.data_ptr()) in addresses:
            # After `a.view(s) + b.view(s)`, autograd leaves both with the same memory.
            gradient = gradient.clone()
        else:
            addresses.add(address)
        gradients[number] = gradient
    return gradients
