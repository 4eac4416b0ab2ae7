"""Say where this process stands before the World exists, and start those that `devices=` names."""

from __future__ import annotations

import os
import secrets
import sys

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from abreast.cluster.detect import StatedNumbers, stated_numbers
from abreast.errors import ConfigError
from abreast.launch.link import SECRET
from abreast.session import connected


def numbers(devices: int, nodes: int) -> StatedNumbers:
    """A launcher's numbers count. Without one, they are those that Lightning would give."""
    if connection := connected():
        return StatedNumbers(connection.local_rank, connection.rank, connection.size)
    if not _is_left_to_lightning(devices * nodes):
        return stated_numbers(os.environ)
    ours = LightningEnvironment()
    local_rank = ours.local_rank()
    return StatedNumbers(local_rank, ours.node_rank() * devices + local_rank, devices * nodes)


def start(devices: int, nodes: int) -> None:
    """Run the script again for each further device, as Lightning does, if no launcher has."""
    if not _is_left_to_lightning(devices * nodes):
        return
    if connection := connected():
        if connection.size > 1:
            return
        raise ConfigError(
            f"the Trainer is to start {devices * nodes} processes, but this one has already made a "
            "world by itself. Leave out `abreast.init()`, or pass devices=1, or start them with:"
            f"\n\n    abreast run -n {devices} train.py"
        )
    if not hasattr(sys.modules["__main__"], "__file__"):
        raise ConfigError(
            f"devices={devices} runs the script again, and a notebook has none. Pass devices=1, "
            f"or make the Trainer in a function, and call:\n\n    abreast.launch(fit, n={devices})"
        )
    place, environment = numbers(devices, nodes), LightningEnvironment()
    if not environment.creates_processes_externally:
        if nodes == 1:
            os.environ.setdefault(SECRET, secrets.token_hex(32))
        given, threads = "OMP_NUM_THREADS" in os.environ, torch.get_num_threads()
        _SubprocessScriptLauncher(environment, devices, nodes).launch(lambda: None)
        if not given:  # Lightning's number depends on N, and would pass for the user's.
            os.environ.pop("OMP_NUM_THREADS", None)
            torch.set_num_threads(threads)
    os.environ.update(
        RANK=str(place.rank), WORLD_SIZE=str(place.size), LOCAL_WORLD_SIZE=str(devices)
    )


def _is_left_to_lightning(wanted: int) -> bool:
    # Lightning's own processes get a WORLD_SIZE, and no RANK.
    others = {name: value for name, value in os.environ.items() if name != "WORLD_SIZE"}
    return wanted > 1 and "RANK" not in others and stated_numbers(others).size == 1
