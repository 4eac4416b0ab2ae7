"""What a step says of a loop that cannot give one process's gradient, with the code to write."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, name_ranks
from abreast.pieces import Loop

_MICRO_BATCHES = "    loader = world.loader(dataset, batch_size=256, micro_batch_size=32)"


def mixed_weightings(scope: Scope) -> ConfigError:
    return scope.refuse(
        f"the gradient at {call_site()} mixes `count=` with another weighting, but `count=` sets "
        "one denominator for all of it. For several denominators, give each loss its own:\n\n"
        "    tokens = batch.total(lambda piece: (piece['labels'] != -100).sum())\n"
        "    for piece in batch:\n"
        "        world.backward(summed_token_loss, weight=1 / tokens)\n"
        "        sample_loss.backward()"
    )


def not_bitwise(scope: Scope, loop: Loop) -> ConfigError:
    if not loop.dealt:
        return scope.refuse(
            f"the backward pass at {call_site()} cannot be bitwise: with world.batches, which "
            f"samples meet in a batch depends on the number of processes. Use:\n\n{_MICRO_BATCHES}"
        )
    return scope.refuse(
        f"the backward pass at {call_site()} cannot be bitwise, because the loader has no "
        "micro_batch_size, so its pieces depend on the number of processes. Fix them:\n\n"
        f"{_MICRO_BATCHES}"
    )


def tampering(scope: Scope, names: Mapping[int, str], number: int) -> NoReturn:
    raise scope.refuse(
        f"the gradient of {names[number]} was cleared or changed inside "
        f"`for ... in batch` (seen at {call_site()}). There it holds only some pieces' part, "
        "and a rank with no piece never gets there. Move `zero_grad()` and clipping out:\n\n"
        "    for batch in loader:\n"
        "        for x, y in batch:\n"
        "            loss_fn(model(x), y).backward()\n"
        "        optimizer.step()\n"
        "        optimizer.zero_grad()\n\n"
        "In place of setting `.grad` there, call `torch.autograd.backward(parameters, gradients)`."
    )


def left_early(sites: Mapping[int, str]) -> ConfigError:
    return ConfigError(
        f"{name_ranks(sites)} left `for ... in batch` early, near {next(iter(sites.values()))}, "
        "after a backward pass. Gradients are combined when that loop ends, so this batch's "
        "are lost. Use `continue` to skip a piece, and leave from the outer loop:\n\n"
        "    for batch in loader:\n"
        "        for x, y in batch:\n"
        "            ...\n"
        "        if finished:\n"
        "            break\n\n"
        "To skip the batch after an exception in the loop, let every rank get it:\n\n"
        "    try:\n"
        "        with world.raise_together():\n"
        "            for x, y in batch:\n"
        "                ...\n"
        "    except torch.OutOfMemoryError:\n"
        "        continue"
    )


def late_backward() -> str:
    return (
        f"the backward pass at {call_site()} comes after `for ... in batch`. Out there every rank "
        "counts alike, whatever its share of the batch, so the gradient of a piece's loss depends "
        "on the number of processes. Move it in:\n\n"
        "    for x, y in batch:\n"
        "        loss_fn(model(x), y).backward()\n\n"
        "For a plain mean over ranks, write `world.backward(loss, weight=1 / world.size)`."
    )
