"""`clip_grad_norm_`: a norm that is the same however the rows are divided among ranks.

A row is never divided. So each row's sum of squares is taken by the rank that holds it, and all
ranks then add up the same vector, as they do for a replicated model.
"""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.runtime.torch_private import multiply_each
from abreast.shard.slices import is_by_rows, local, rows_of

NAME = "world.clip_grad_norm_(parameters, max_norm)"

_ELEMENTS_AT_ONCE = 2**24
_SAME = "Every rank must clip the same parameters."


@torch.no_grad()
def clip_grad_norm_(
    scope: Scope, parameters: list[Tensor], max_norm: float, bitwise: bool
) -> Tensor:
    group = scope.enter(NAME)
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return torch.zeros((), device=scope.device)
    dtype, own, sums, sliced = _widest(gradients), [], list[Tensor](), set[int]()
    for gradient in gradients:
        if not is_distributed_tensor(gradient):
            own.append(gradient)
            sums.append(_row_squares(gradient, dtype, bitwise))
            continue
        own.append(local(gradient))
        rows = _rows_held(scope, gradient)
        if rows is None:
            whole: Any = gradient
            sums.append(_row_squares(whole.full_tensor(), dtype, bitwise))
        else:
            sliced.add(len(sums))
            squares = _row_squares(own[-1], dtype, bitwise)
            sums.append(torch.nn.functional.pad(squares, (rows.start, len(gradient) - rows.stop)))
    row = torch.cat([part.to(scope.device) for part in sums])
    if sliced:
        for place, part in enumerate(row.split(list(map(len, sums)))):
            if scope.rank and place not in sliced:  # What every rank holds must count once.
                part.zero_()
        # Only one rank has anything but 0 in each place, so this sum rounds nothing.
        group.all_reduce(Call(NAME, (("rows", str(len(row))),), _SAME), row, row)
    norm = _fold(row[None])[0].sqrt()
    multiply_each(own, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def checked(parameters: Tensor | Iterable[Tensor], max_norm: Any, replaced: Any) -> list[Tensor]:
    """Return the parameters as a list. `replaced` names those whose place a DTensor has taken."""

    def refuse(problem: str) -> ConfigError:
        return ConfigError(
            f"{NAME} at {call_site()} {problem}:\n\n"
            "    world.clip_grad_norm_(model.parameters(), 1.0)"
        )

    is_one = isinstance(parameters, Tensor) or not isinstance(parameters, Iterable)
    found: list[Any] = [parameters] if is_one else list(parameters)
    if strange := [thing for thing in found if not isinstance(thing, Tensor)]:
        raise refuse(f"takes parameters, not a {type(strange[0]).__name__}")
    if not isinstance(max_norm, Real) or not float(max_norm) >= 0:
        raise refuse(f"takes a max_norm of 0 or more, not {max_norm!r}")
    if stale := [replaced[p] for p in found if replaced and p.grad is None and p in replaced]:
        raise refuse(f"was given {stale[0]} as it was before `shard_model`. Ask the model again")
    return found


def _rows_held(scope: Scope, gradient: Any) -> slice | None:
    """Return this rank's rows, if all ranks divide the rows among them. Each rank finds alike."""
    if scope.alone:
        raise ConfigError(
            f"{NAME} at {call_site()} is inside world.on_main or world.map, but a sharded "
            "gradient takes all ranks. Move it out."
        )
    is_sliced = is_by_rows(gradient, scope.size)
    return rows_of(len(gradient), scope.rank, scope.size) if is_sliced else None


def _widest(gradients: list[Tensor]) -> torch.dtype:
    is_double = any(g.dtype in (torch.float64, torch.complex128) for g in gradients)
    return torch.float64 if is_double else torch.float32


def _row_squares(gradient: Tensor, dtype: torch.dtype, bitwise: bool) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.resolve_conj())
    if gradient.ndim < 2 or not gradient.numel():
        return gradient.reshape(-1).to(dtype).square()
    rows = gradient.flatten(1)
    if not bitwise:
        return torch.square(torch.linalg.vector_norm(rows, dim=1, dtype=dtype))
    # A kernel may add in another order when it is given fewer rows.
    stretches = rows.split(max(_ELEMENTS_AT_ONCE // rows.shape[1], 1))
    return torch.cat([_fold(stretch.to(dtype).square()) for stretch in stretches])


def _fold(rows: Tensor) -> Tensor:
    """Return each row's sum, by adding its halves again and again. This uses the rows up."""
    width = rows.shape[1]
    while width > 1:
        half = width // 2
        rows[:, :half].add_(rows[:, width - half : width])
        width -= half
    return rows[:, :1].sum(1)
