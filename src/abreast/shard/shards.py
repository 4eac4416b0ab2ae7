"""All sharded models of a World, and their part in a step.

Autograd gives a gathered parameter its gradient. That is taken at once, so FSDP has none to
reduce. When a block has all of its gradients they are weighted, and go to their owners. The owners'
sums reach `.grad` only when the step is done, so an aborted step leaves no trace.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.grad.layout import Gradients
from abreast.grad.reducer import Reduction, add_gradients, scaled
from abreast.runtime.torch_private import (
    add_each,
    after_backward,
    backward_pass_id,
    distribute_like,
    multiply_each,
    version,
)
from abreast.shard.block import Block
from abreast.shard.exchange import Exchange, Wait, travel_dtype
from abreast.shard.slices import local
from abreast.shard.sums import Leaf, Sums


class Weighting(NamedTuple):
    """How the backward pass under way counts."""

    scale: float
    piece: int | None = None
    """With a fixed order, the number of its micro-batch."""
    factor: Tensor | None = None
    """A further factor, which only the device knows. If it is 0, it wipes out NaN too."""


class Model(Protocol):
    def release(self) -> None:
        """Drop all that is gathered, and forget any pass that has not ended."""


class Shards:
    """`weigh` tells the step of a parameter and its gradient."""

    def __init__(
        self, scope: Scope, bitwise: bool, weigh: Callable[[Tensor, Tensor], Weighting]
    ) -> None:
        self._scope, self.bitwise, self._weigh = scope, bitwise, weigh
        self.exchange = Exchange(scope.world, scope.device)
        self._ranks = scope.size
        self.models: WeakSet[Model] = WeakSet()
        self.modules: WeakSet[nn.Module] = WeakSet()
        """Those that abreast has given to `fully_shard`."""
        self.replaced: Any = WeakTensorKeyDictionary()
        """The names of the parameters whose place a DTensor has taken."""
        self.dtypes: set[torch.dtype] = set()
        """Those in which gradients are computed."""
        self.squares: Gradients = {}
        """By block, the sum of the squares of what this rank has sent, for the health checks."""
        self._pending: dict[Block, Gradients] = {}
        self._weighting = Weighting(1.0)
        self._turns: Counter[tuple[int | None, int]] = Counter()
        self._used: set[int] = set()
        self._found: list[tuple[int, Tensor, Tensor, int]] = []
        self._awaited_pass = -1
        scope.serving = self.serving

    def parameters(self) -> dict[int, Tensor]:
        blocks = list(self.exchange.blocks.values())
        return {n: slot.parameter for block in blocks for n, slot in block.slots.items()}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Let each rank run the models as often as it likes in the block. This is a collective."""
        if self._scope.alone:
            yield
            return
        self.exchange.open(is_routine=False)
        try:
            yield
            self.exchange.wait(Wait.END)
        finally:
            self._close()

    # A step

    def begin(self, *, is_routine: bool) -> None:
        """A loop begins. Outside the loop all ranks make the same passes, and need no serving."""
        self.exchange.open(is_routine=is_routine)
        self._forget()
        found = ((n, p, p.grad) for n, p in self.parameters().items())
        self._found = [(n, p, g, version(g)) for n, p, g in found if g is not None]

    def next_piece(self) -> None:
        """Serve the other ranks until they too are through with their piece."""
        self.exchange.wait(Wait.PIECE)

    def tampered(self) -> int | None:
        """Return the number of a parameter whose `.grad` has been changed since `begin`."""
        changed = (n for n, p, g, then in self._found if p.grad is not g or version(g) != then)
        return next(changed, None)

    def end(self) -> None:
        """Serve the other ranks until all are through."""
        self._flush()
        self._used = self.exchange.wait(Wait.END, tuple(sorted(self._used)))
        if self.exchange.is_open:
            self._close()

    def finish(self, pieces: int, work: Reduction, divisor: float | Tensor) -> None:
        """Add the sums to `.grad`, scaled as the reducer scales those of `work`."""
        self.exchange.join()
        parameters, targets, terms = self.parameters(), [], []
        with torch.inference_mode(False), torch.no_grad():
            # The routine also sums zeros, where no rank has used a parameter.
            sums = {n: g for n, g in self.exchange.sums.total(pieces).items() if n in self._used}
            if work.subtrees is not None:
                sums = {number: scaled(total, work.scale) for number, total in sums.items()}
            elif isinstance(divisor, Tensor) or divisor != 1:
                multiply_each(list(sums.values()), 1 / divisor)
            for number, total in sums.items():
                if (parameter := parameters.get(number)) is None:
                    continue
                if parameter.grad is None:
                    parameter.grad = distribute_like(parameter, total.to(parameter.dtype))
                else:
                    targets.append(local(parameter.grad))
                    terms.append(total.to(parameter.dtype))
            add_each(targets, terms)
        self._forget()

    def abort(self) -> None:
        """Talks to no other rank."""
        self._close()
        self._forget()

    def report_leaving(self) -> None:
        """After `abort`, serve the ranks that are still in the loop."""
        self.exchange.wait(Wait.END)
        self._forget()

    def holds_any(self, parameters: list[Tensor] | None) -> bool:
        """Say whether any of these, or of all, has a gradient that is not yet in `.grad`."""
        used = {id(p) for number, p in self.parameters().items() if number in self._used}
        return bool(used) if parameters is None else not used.isdisjoint(map(id, parameters))

    # Backward passes

    def on_gradient(self, block: Block, number: int, gathered: Tensor) -> None:
        """The hook through which autograd tells of a gathered parameter's gradient."""
        gradient, gathered.grad = gathered.grad, None
        if gradient is None:
            return
        if self._scope.alone or self._scope.taking_turns or gradient.requires_grad:
            raise _cannot_train(gradient.requires_grad)
        if self._awaited_pass != backward_pass_id():
            self._awaited_pass = backward_pass_id()
            after_backward(self._flush)
        self._weighting = self._weigh(block.slots[number].parameter, gradient)
        if block not in self._pending and not block.is_root:
            # What is outside all blocks, such as an embedding and a head, waits for the end.
            for other in [other for other in self._pending if not other.is_root]:
                self._send(other)
        pending = self._pending.setdefault(block, {})
        add_gradients(pending, {number: gradient.to_dense()})
        self._used.add(number)
        if all(n in pending or not s.parameter.requires_grad for n, s in block.slots.items()):
            self._send(block)

    def _flush(self) -> None:
        for block in list(self._pending):
            self._send(block)

    @torch.no_grad()
    def _send(self, block: Block) -> None:
        pending, (scale, piece, factor) = self._pending.pop(block), self._weighting
        kinds: dict[tuple[torch.dtype, int], Gradients] = {}
        for number in sorted(pending):
            kind = block.slots[number].dtype, 0 if piece is None else self._turns[piece, number]
            kinds.setdefault(kind, {})[number] = pending.pop(number)
            self._turns[piece, number] += 1
        for (dtype, turn), gradients in kinds.items():
            dtype = travel_dtype(dtype, is_ordered=piece is not None)
            numbers, table = tuple(gradients), block.pack(gradients, dtype, scale, self._ranks)
            gradients.clear()
            if factor is not None:
                table.mul_(factor).masked_fill_(factor == 0, 0)
            square = torch.vdot(table.view(-1), table.view(-1)).real
            self.squares[block.number] = square + self.squares.get(block.number, 0)
            self.exchange.reduce(
                block, numbers, table, None if piece is None else Leaf(piece, turn)
            )

    def _close(self) -> None:
        self.exchange.close()
        self.exchange.join()
        for model in list(self.models):
            model.release()

    def _forget(self) -> None:
        self.exchange.sums, self._pending, self.squares = Sums(), {}, {}
        self._turns, self._used, self._found = Counter(), set(), []


def _cannot_train(creates_graph: bool) -> ConfigError:
    if creates_graph:
        return ConfigError(
            f"the backward pass at {call_site()} has create_graph=True, but a sharded model's "
            "gradients leave for other ranks without their graph. For a gradient penalty, write:"
            "\n\n    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)"
        )
    return ConfigError(
        f"the backward pass at {call_site()} would give a sharded model a gradient on one rank "
        "alone, inside world.map, on_main or main_first. Train it in `for ... in batch`. For the "
        "gradient of an input, write:\n\n    (slope,) = torch.autograd.grad(output.sum(), x)"
    )
