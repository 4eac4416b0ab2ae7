"""`shard_model`: check the model, see that all ranks have the same one, and divide it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.comm.fingerprint import Call
from abreast.comm.leaves import describe_tensor
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, name_ranks
from abreast.model import replicate
from abreast.model.replicas import Replicas
from abreast.runtime.heap import return_freed_memory
from abreast.runtime.introspection import instances_of
from abreast.shard import choice
from abreast.shard.choice import NAME, Blocks, Weight
from abreast.shard.filling import Filler, Init
from abreast.shard.shards import Shards
from abreast.shard.slices import divide_state
from abreast.shard.weight_files import WeightFiles
from abreast.shard.wrapping import wrap

_SAME_MODEL = "Every rank must build the same model, and shard it alike."
_LARGE_BYTES = 2**30
"""From here on, a model's memory counts for more than the page faults that saving it costs."""


def shard_model(
    scope: Scope,
    replicas: Replicas,
    expect_shards: Callable[[], Shards],
    model: Any,
    blocks: Blocks,
    param_dtype: torch.dtype | None,
    path: str | os.PathLike[str] | None,
    init: Init | None,
) -> None:
    group = scope.enter(NAME)
    _refuse_the_unfit(scope, replicas, model, param_dtype, init)
    root, problem = choice.divide(model, blocks), None
    try:
        filler = Filler(scope, root, None if path is None else WeightFiles(path, model), init)
    except ConfigError as error:  # The files may be there for some ranks only.
        problem = str(error)
    facts = (
        *((name, _describe(t)) for name, t in (*model.named_parameters(), *model.named_buffers())),
        ("blocks", ", ".join(unit.name for unit in root.walk() if unit.name)),
        ("param_dtype", str(param_dtype)),
        ("weights and init", str((path is not None, init is not None))),
    )
    draws = not problem and filler.may_draw
    seed = int(torch.randint(2**62, (), device="cpu")) if draws else 0
    gathered = group.agree(Call(NAME, facts, _SAME_MODEL), (seed, problem))
    if problems := gathered.select(lambda pair: pair[1]).by_rank():
        where = "" if len(problems) == scope.size else f"on {name_ranks(problems)}, "
        raise ConfigError(where + next(iter(problems.values())))
    filler.seed, shards = gathered.values[0][0], expect_shards()

    weights = {id(w.get()): w for unit in root.walk() for w in unit.weights}
    if scope.device.type == "cpu" and sum(p.nbytes for p in model.parameters()) >= _LARGE_BYTES:
        return_freed_memory()
    entries = _entries_of_optimizers(weights)
    for weight in weights.values():
        shards.replaced[weight.get()] = weight.names[0]
    wrap(scope, shards, replicas.parameters, root, param_dtype, filler)
    for optimizer, parameters, place, weight in entries:
        old, parameters[place] = parameters[place], weight.get()
        if old in optimizer.state:
            optimizer.state[weight.get()] = optimizer.state.pop(old)
    for optimizer in {optimizer for optimizer, *_ in entries}:
        divide_state(optimizer)
    replicas.follow(model, sync_batch_norm=True, rules=None)


def _entries_of_optimizers(
    weights: dict[int, Weight],
) -> list[tuple[Optimizer, list[Tensor], int, Weight]]:
    """An optimizer that was made before holds the parameters that are about to be replaced."""
    return [
        (optimizer, group["params"], place, weights[id(parameter)])
        for optimizer in instances_of((Optimizer,))
        for group in vars(optimizer).get("param_groups", ())
        for place, parameter in enumerate(group["params"])
        if id(parameter) in weights
    ]


def _describe(tensor: Tensor) -> str:
    return describe_tensor(tensor.dtype, tensor.shape) + " on meta" * tensor.is_meta


def _refuse_the_unfit(
    scope: Scope, replicas: Replicas, model: Any, param_dtype: Any, init: Any
) -> None:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"{NAME} at {call_site()} {problem}")

    if scope.alone:
        raise refuse("is inside world.on_main or world.map, but it takes all ranks. Move it out.")
    if not isinstance(model, nn.Module):
        raise refuse(
            f"takes a module, not this {type(model).__name__}. For a loose parameter or a "
            "GradScaler, there is `world.replicate`."
        )
    if param_dtype is not None and getattr(param_dtype, "is_floating_point", None) is not True:
        raise refuse(f"takes a param_dtype such as torch.bfloat16, not {param_dtype!r}.")
    if init is not None and not callable(init):
        raise refuse(f"takes a function of a module for `init`, not {init!r}.")
    if not choice.can_run(model):
        raise refuse(
            f"cannot take a {type(model).__name__}, which has no `forward`. Shard each part."
        )
    for name, module in model.named_modules():
        if problem := replicate.problem_of(name, module, sync_batch_norm=True):
            raise refuse(problem)
    for name, parameter in model.named_parameters():
        if replicate.is_distributed_tensor(parameter):
            raise refuse(f"cannot take {name}, a DTensor: it is sharded already.")
        if nn.parameter.is_lazy(parameter):
            raise refuse(f"cannot take {name}, which has no shape yet. Run the model once first.")
        if parameter in replicas.parameters:
            raise refuse(f"takes the place of `world.replicate`, but {name} is replicated already.")
        if type(parameter) is not nn.Parameter or parameter.layout is not torch.strided:
            raise refuse(f"cannot cut {name} into rows: it is no plain, dense parameter.")
