"""Refuse a step that an optimizer cannot take on a sharded model's slices."""

from __future__ import annotations

from torch import optim

from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.optim.kinds import known_grain
from abreast.shard.shards import Shards


def refuse_the_unfit(scope: Scope, shards: Shards, optimizer: optim.Optimizer) -> None:
    def refuse(problem: str) -> ConfigError:
        return ConfigError(f"optimizer.step() at {call_site()} {problem}")

    sharded, name = set(map(id, shards.parameters().values())), type(optimizer).__name__
    for group in vars(optimizer).get("param_groups", ()):
        own = [parameter for parameter in group["params"] if id(parameter) in sharded]
        others = [parameter for parameter in group["params"] if id(parameter) not in sharded]
        if stale := [shards.replaced[p] for p in others if p in shards.replaced]:
            raise refuse(
                f"would move {stale[0]} as it was before `shard_model`, which the model no longer "
                "uses. Ask the model for its parameters after that:\n\n"
                "    model = world.shard_model(model)\n"
                "    optimizer = torch.optim.AdamW(model.parameters())"
            )
        if not own:
            continue
        if scope.alone:
            raise refuse("is inside world.on_main or world.map, and would move one rank's slices.")
        if isinstance(optimizer, optim.LBFGS):
            raise refuse("cannot move a sharded model: LBFGS needs all weights as one vector.")
        if isinstance(optimizer, optim.Adafactor):
            raise refuse("cannot move a sharded model: torch's Adafactor fails on divided rows.")
        if not shards.bitwise:
            continue
        if known_grain(optimizer) == "parameter":
            raise refuse(
                f"cannot be bitwise: {name} sums over whole tensors, which are divided by the "
                "number of processes. Use one such as AdamW, or `world.replicate(model)`."
            )
        if group.get("fused") and scope.device.type == "cpu":
            raise refuse(
                "cannot be bitwise: the fused kernel rounds the end of a slice in another way, and "
                "the slices depend on the number of processes. Leave out `fused=True`."
            )
