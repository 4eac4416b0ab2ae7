"""Data-parallel PyTorch training in which N processes give the answer that one process gives.

Start with `abreast.init()`, which returns the `World`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from abreast.errors import (
    AbreastError,
    AbreastWarning,
    CheckpointError,
    ConfigError,
    DataError,
    OutOfStep,
    RankFailed,
    Stalled,
)

# Not lazily: the function must take the name from the package that holds it.
from abreast.launch.call import launch

if TYPE_CHECKING:
    from abreast.checkpoint.checkpointer import Checkpointer
    from abreast.data.batch import Batch
    from abreast.data.loader import Loader
    from abreast.data.meter import Meter
    from abreast.data.shards.stream import ShardedStream
    from abreast.session import init
    from abreast.world import World

__all__ = [
    "AbreastError",
    "AbreastWarning",
    "Batch",
    "CheckpointError",
    "Checkpointer",
    "ConfigError",
    "DataError",
    "Loader",
    "Meter",
    "OutOfStep",
    "RankFailed",
    "ShardedStream",
    "Stalled",
    "World",
    "init",
    "launch",
]

# These import torch, which the supervisor must not.
_LAZY = {
    "Batch": "data.batch",
    "Checkpointer": "checkpoint.checkpointer",
    "Loader": "data.loader",
    "Meter": "data.meter",
    "ShardedStream": "data.shards.stream",
    "World": "world",
    "init": "session",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("compat", "devices"):
            return import_module(f"abreast.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'abreast' has no attribute {name!r}")
        return getattr(import_module(f"abreast.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
