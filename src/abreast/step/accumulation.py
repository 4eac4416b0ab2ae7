"""This rank's part of one gradient, while autograd adds it up in `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from abreast.grad.layout import Gradients
from abreast.runtime.torch_private import (
    add_each,
    copy_each,
    gradient_version,
    multiply_each,
    zero_each,
)


class Accumulation:
    """With `sets_aside`, what `.grad` held is kept apart, and only the new part is exchanged.

    That part is `scale` times what `.grad` holds. Pieces of equal weight thus add up with no extra
    pass over the gradient, and its size stays that of a mean, which float16 needs.
    """

    def __init__(
        self,
        parameters: Mapping[int, Tensor],
        *,
        sets_aside: bool,
        on_tampering: Callable[[int], None] | None,
    ) -> None:
        self.parameters, self._sets_aside, self._on_tampering = parameters, sets_aside, on_tampering
        self.scale = 1.0
        self.used: set[int] = set()
        self._marks: dict[int, tuple[Tensor, int]] = {}
        """Each gradient as it was last seen, with its version."""
        self._found = {n: grad for n, p in parameters.items() if (grad := p.grad) is not None}
        self._earlier: Gradients = {}
        if self._found and sets_aside:
            self._earlier = {n: g for n, g in self._found.items() if parameters[n].requires_grad}
            self._stand_in()

    def _stand_in(self) -> None:
        # Zeros rather than None, so that clearing the earlier gradient shows.
        with torch.inference_mode(False):
            blanks = {
                number: torch.zeros_like(earlier)
                if earlier.is_sparse
                else torch.empty_like(earlier)
                for number, earlier in self._earlier.items()
            }
            zero_each([blank for blank in blanks.values() if not blank.is_sparse])
            for number, zeros in blanks.items():
                self.parameters[number].grad = zeros
                self._marks[number] = zeros, gradient_version(zeros)

    def record(self, number: int, gradient: Tensor) -> None:
        """Note that autograd has just added to a parameter's gradient."""
        now = gradient_version(gradient)
        if number in self._marks and self._on_tampering:
            earlier, then = self._marks[number]
            # Autograd adds in place, once, unless it builds a graph or the gradient is sparse.
            is_odd = earlier is not gradient or now > then + 1
            if is_odd and not (torch.is_grad_enabled() or earlier.is_sparse):
                self._report(number, gradient)
        self._marks[number] = gradient, now
        self.used.add(number)

    def check(self) -> None:
        """Report a gradient that anything but autograd has set or changed."""
        assert self._on_tampering is not None
        parameters, marks = self.parameters, self._marks
        for number, (gradient, then) in marks.items():
            if parameters[number].grad is not gradient or gradient_version(gradient) != then:
                self._report(number, parameters[number].grad)
        if len(marks) < len(parameters):
            for number in parameters.keys() - marks.keys() - self._found.keys():
                if number >= 0 and parameters[number].grad is not None:
                    self._on_tampering(number)

    def _report(self, number: int, now: Tensor | None) -> None:
        """Parameters that `torch.cat` joins get parts of one gradient, and share its version."""
        marked = self._marks[number][0]
        is_part = not marked.is_sparse and marked.untyped_storage().nbytes() > marked.nbytes
        if self._on_tampering and not (now is marked and is_part):
            self._on_tampering(number)

    def holds_any(self, parameters: list[Tensor] | None) -> bool:
        """Say whether any of these, or of all, has been added to and not cleared since."""
        wanted = None if parameters is None else set(map(id, parameters))
        used = (self.parameters[number] for number in self.used if number in self.parameters)
        return any(p.grad is not None and (wanted is None or id(p) in wanted) for p in used)

    def rescale(self, scale: float) -> None:
        """Express what has been added so far on another scale."""
        if self.used and scale != self.scale:
            gradients = self.gradients()
            multiply_each(list(gradients.values()), self.scale / scale)
            for number, gradient in gradients.items():
                self.parameters[number].grad = gradient
                self._marks[number] = gradient, gradient_version(gradient)
        self.scale = scale

    def gradients(self, numbers: Iterable[int] | None = None) -> Gradients:
        """Return what has been added, such that each gradient can be changed in place by itself."""
        gradients, addresses, parameters = {}, set(), self.parameters
        for number in sorted(self.used if numbers is None else numbers):
            if number not in parameters or (gradient := parameters[number].grad) is None:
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

    def take(self) -> Gradients:
        """Remove and return what has been added, and be ready for further pieces."""
        gradients = self.gradients()
        for number in self._marks:
            self.parameters[number].grad = None
        self.used, self._marks = set(), {}
        if self._earlier:
            self._stand_in()
        return gradients

    def finish(self, gradients: Gradients) -> None:
        """Leave `gradients` in `.grad`, added to what was set aside."""
        parameters, targets, terms = self.parameters, [], []
        for number, earlier in self._earlier.items():
            gradient = gradients.pop(number, None)
            if gradient is not None and (earlier.requires_grad or earlier.is_sparse):
                earlier = gradient + earlier.detach()
            elif gradient is not None and gradient.is_sparse:
                earlier.add_(gradient)
            elif gradient is not None:
                targets.append(earlier)
                terms.append(gradient)
            parameters[number].grad = earlier
        if targets:
            add_each(targets, terms)
            targets, terms = [], []
        for number, gradient in gradients.items():
            now = parameters[number].grad
            if now is gradient:
                continue
            if self._sets_aside or now is None or now.requires_grad or now.is_sparse:
                parameters[number].grad = gradient
            else:  # The user may hold on to that very tensor, as under DDP.
                targets.append(now)
                terms.append(gradient.to_dense())
        if targets:
            copy_each(targets, terms)

    def abort(self) -> None:
        """Leave in `.grad` what was set aside."""
        if self._sets_aside:
            for number in self._marks:
                self.parameters[number].grad = self._earlier.get(number)
