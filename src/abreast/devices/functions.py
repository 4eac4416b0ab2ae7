"""Four autograd functions that move tensors between devices.

They come in two pairs, each the other's backward, so they can be differentiated any number of
times. A gradient always returns to the device of its input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function

from abreast.devices.coalesce import copy_coalesced, move_coalesced
from abreast.devices.streams import copy_to
from abreast.devices.targets import Target, resolve_all, resolve_destination
from abreast.errors import ConfigError, warn


class Broadcast(Function):
    """Put every input on every device.

    The result is flat, device by device: `(a0, b0, a1, b1)`. On the first device, an input that
    is already there shares its storage with its output. All other outputs are copies, even if a
    device repeats. Backward sums, and an input none of whose outputs was used gets no gradient.
    """

    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]

    @staticmethod
    def forward(ctx: Any, devices: Sequence[Target], *inputs: Tensor) -> tuple[Tensor, ...]:
        first, *others = resolve_all(devices)
        rows = [move_coalesced(inputs, first), *copy_coalesced(inputs, others)]
        ctx.homes = [tensor.device for tensor in inputs]
        # Zeros in place of missing gradients would make sparse ones dense, and let weight decay
        # reach parameters that nothing used.
        ctx.set_materialize_grads(False)
        constant = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if not needed]
        ctx.mark_non_differentiable(*(row[i] for row in rows for i in constant))
        return tuple(tensor for row in rows for tensor in row)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.homes)
        terms = [[grad for grad in grads[i::count] if grad is not None] for i in range(count)]
        alike = defaultdict(list)
        for i, home in enumerate(ctx.homes):
            if terms[i]:
                alike[home, len(terms[i])].append(i)

        sums: dict[int, Tensor] = {}
        for (home, rows), members in alike.items():
            flat = [terms[i][row] for row in range(rows) for i in members]
            reduced = ReduceAddCoalesced.apply(home, len(members), *flat)
            sums.update(zip(members, reduced, strict=True))
        return None, *(sums.get(i) for i in range(count))


class ReduceAddCoalesced(Function):
    """Sum what `Broadcast` lays out.

    It returns `num_inputs` new tensors on `destination`, each added up in device order. A sum is
    sparse if all its terms are. Backward broadcasts.
    """

    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]

    @staticmethod
    def forward(
        ctx: Any, destination: Target, num_inputs: int, *terms: Tensor
    ) -> tuple[Tensor, ...]:
        device = resolve_destination(destination)
        if num_inputs == 0 and not terms:
            return ()
        _check_terms(terms, num_inputs)
        ctx.homes = [tuple(t.device for t in terms[i::num_inputs]) for i in range(num_inputs)]
        ctx.set_materialize_grads(False)

        # One device's terms at a time, so that the destination never holds them all.
        (sums,) = copy_coalesced(terms[:num_inputs], [device])
        for start in range(num_inputs, len(terms), num_inputs):
            for i, term in enumerate(move_coalesced(terms[start : start + num_inputs], device)):
                # torch adds a sparse tensor to a dense one, but not the other way round.
                sums[i] = sums[i] + term if sums[i].layout == torch.strided else term + sums[i]

        needed = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(
            *(total for i, total in enumerate(sums) if not any(needed[i::num_inputs]))
        )
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        alike = defaultdict(list)
        for i, homes in enumerate(ctx.homes):
            if grads[i] is not None:
                alike[homes].append(i)

        results: list[Tensor | None] = [None] * (len(grads) * len(ctx.homes[0]))
        for homes, members in alike.items():
            copies = Broadcast.apply(homes, *(grads[i] for i in members))
            for position, i in enumerate(members):
                results[i :: len(grads)] = copies[position :: len(members)]
        return None, None, *results


class Scatter(Function):
    """Give each device a copy of one piece.

    With `chunk_sizes=None` the pieces are those of `torch.chunk`, so there may be fewer than
    devices. Copies from the CPU to an accelerator go by a side stream. Backward gathers.
    """

    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]

    @staticmethod
    def forward(
        ctx: Any,
        devices: Sequence[Target],
        chunk_sizes: Sequence[int] | None,
        dim: int,
        input: Tensor,
    ) -> tuple[Tensor, ...]:
        targets = resolve_all(devices)
        if input.dim() == 0:
            raise RuntimeError(
                "a 0-d tensor cannot be split among devices. To give each the whole value, "
                "pass it as a Python number."
            )
        if chunk_sizes is None:
            pieces = input.chunk(len(targets), dim)
        elif len(chunk_sizes) == len(targets) and sum(chunk_sizes) == input.size(dim):
            pieces = input.split(list(chunk_sizes), dim)
        else:
            raise RuntimeError(
                f"chunk sizes {list(chunk_sizes)} do not fit: give one for each of the "
                f"{len(targets)} devices, adding up to {input.size(dim)}, the length of "
                f"dimension {dim}."
            )
        ctx.home, ctx.dim = input.device, dim
        # Copies even on the input's own device: views would share a version counter, so one
        # replica's in-place operation would break another's backward.
        return tuple(map(copy_to, pieces, targets))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, Gather.apply(ctx.home, ctx.dim, *grads)


class Gather(Function):
    """Concatenate tensors on one device.

    If all are 0-d and `dim` is 0, it warns and returns them as a vector. Backward scatters.
    """

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(ctx: Any, destination: Target, dim: int, *inputs: Tensor) -> Tensor:
        device = resolve_destination(destination)
        ndims = {tensor.dim() for tensor in inputs}
        ctx.scalars = ndims == {0} and dim == 0
        if ctx.scalars:
            warn(
                "All the tensors to gather are scalars, so the result is a vector with one "
                "entry per piece. Reduce it yourself, and mind that pieces may differ in size."
            )
            inputs = tuple(tensor.unsqueeze(0) for tensor in inputs)
        elif len(ndims) != 1 or ndims == {0}:
            raise RuntimeError(
                f"tensors of shapes {[tuple(tensor.shape) for tensor in inputs]} cannot be "
                f"gathered along dimension {dim}. Pass some that differ in that dimension only."
            )
        ctx.homes = [tensor.device for tensor in inputs]
        ctx.sizes, ctx.dim = [tensor.size(dim) for tensor in inputs], dim
        return torch.cat([tensor.to(device) for tensor in inputs], dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pieces = Scatter.apply(ctx.homes, ctx.sizes, ctx.dim, grad)
        return None, None, *(piece.squeeze(0) if ctx.scalars else piece for piece in pieces)


def _check_terms(terms: Sequence[Tensor], count: int) -> None:
    if count < 1 or not terms or len(terms) % count:
        raise ConfigError(
            f"{len(terms)} tensors do not make rows of num_inputs={count}. "
            "Pass all of the first device's tensors, then all of the second's, and so on."
        )
    for position, term in enumerate(terms):
        expected = terms[position % count].shape
        if term.shape != expected:
            raise ConfigError(
                f"the terms of sum {position % count} have shapes {tuple(expected)} and "
                f"{tuple(term.shape)}. Pass each device's tensors in the same order."
            )
