"""One parameter as it is divided: views of each rank's elements, in the weights and their like."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from abreast.optim.division import Shard


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Return its dimensions from the outermost to the innermost, or None if it has gaps."""
    dimensions = tuple(range(tensor.dim()))
    if tensor.is_contiguous():
        return dimensions
    order = tuple(sorted(dimensions, key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


class Share:
    def __init__(self, parameter: Tensor, name: str, cuts: list[Shard], rank: int) -> None:
        self.parameter, self.cuts, self.is_cut = parameter, cuts, len(cuts) > 1
        self.own = next((cut for cut in cuts if cut.rank == rank), None)
        self._shape, self.order = parameter.shape, memory_order(parameter)
        self._strides = parameter.stride()
        self.has_gaps = self.order is None
        """Then it is not cut, and its rows are copies."""
        story = f"{parameter.dtype} {tuple(self._shape)} from rank {cuts[0].rank} on"
        if self.order != tuple(range(parameter.dim())):
            story += f", in the order {self.order}"
        self.fact = f"the update of {name}", f"{story} (cuts {zlib.crc32(repr(cuts).encode()):08x})"
        """What the ranks must agree on."""
        self.address: int | None = None
        """Where the weights were when `rows` were made."""
        self.rows: list[tuple[int, Tensor]] = []
        self._piece: Tensor | None = None

    def fits(self) -> bool:
        """Say whether the parameter's elements still lie as they did when it was divided."""
        parameter = self.parameter
        return parameter.shape == self._shape and memory_order(parameter) == self.order

    def bind(self) -> None:
        """Make the views of the weights."""
        with torch.inference_mode(False):
            weights = self.parameter.detach()
            self.rows = [] if self.has_gaps else self.split(weights)
            is_owned = self.is_cut and self.own is not None
            self._piece = self.own_part(weights) if is_owned else weights
        self.address = weights.data_ptr()

    def split(self, tensor: Tensor) -> list[tuple[int, Tensor]]:
        """Return each rank with its row of a tensor of the parameter's shape."""
        row = self._row(tensor)
        return [(cut.rank, row[cut.start : cut.stop]) for cut in self.cuts]

    def own_part(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of such a tensor: all of it, in its shape, unless it is cut."""
        assert self.own is not None
        if not self.is_cut:
            return tensor
        _, start, stop = self.own
        if tensor.stride() == self._strides:  # The same as below, in one call.
            return tensor.as_strided((stop - start,), (1,), int(tensor.storage_offset()) + start)
        return self._row(tensor)[start:stop]

    def piece(self, gradient: Tensor, *, copy: bool) -> Tensor:
        """Return this rank's weights, with its part of `gradient` (or a copy) for `.grad`."""
        assert self._piece is not None
        part = self.own_part(gradient)
        self._piece.grad = part.clone() if copy else part
        return self._piece

    def blank(self, dtype: torch.dtype) -> Tensor:
        """Return a new tensor that is laid out so that `split` gives views of it."""
        order, device = self.order or tuple(range(len(self._shape))), self.parameter.device
        return torch.empty_permuted(self._shape, order, dtype=dtype, device=device)

    def _row(self, tensor: Tensor) -> Tensor:
        if self.order is not None:
            tensor = tensor.permute(self.order)
        return tensor.contiguous().view(-1)
