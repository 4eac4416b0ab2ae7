"""The ways in which ranks use accelerators: GPUs if there are any, or else the stand-in.

One card is enough. NCCL refuses two ranks on one GPU, unless it takes them for two hosts. So where
GPUs are too few, each rank names a host of its own, and NCCL joins them by sockets on loopback.
"""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import stand_in
from abreast.comm.rendezvous import default_group
from abreast.nested import map_leaves
from harness import launch
from stand_in import build

HAS_CUDA = torch.cuda.is_available()
KIND, BACKEND = ("cuda", "nccl") if HAS_CUDA else (stand_in.DEVICE, stand_in.BACKEND)
GPU = f"{KIND}:0"
ALONE, STAGED, NCCL = "alone", "staged through the host", "NCCL"
IS_THOROUGH = HAS_CUDA or bool(os.environ.get("ABREAST_TEST_MATRIX"))

_obstacle = None if HAS_CUDA else build.obstacle()
needs_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(bool(_obstacle), reason=str(_obstacle))]
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a CUDA device")
only_if_thorough = pytest.mark.skipif(not IS_THOROUGH, reason="runs with ABREAST_TEST_MATRIX=1")
needs_the_stand_in = pytest.mark.skipif(HAS_CUDA, reason="only the stand-in can show this")


def some(name, usual, others):
    """Parametrise a test by `usual`, and on a GPU or with ABREAST_TEST_MATRIX=1 by all."""
    return pytest.mark.parametrize(name, [*usual, *others] if IS_THOROUGH else usual)


every_way = pytest.mark.parametrize("way", [ALONE, STAGED, NCCL])
with_company = pytest.mark.parametrize("way", [STAGED, NCCL])


def on_gpus(way, fn, *args, n=3, run=launch):
    """Like `launch`, but the tensors that `fn` returns are moved to the CPU."""
    if not HAS_CUDA:
        build.library()
    has_enough = way == NCCL and (not HAS_CUDA or torch.cuda.device_count() >= n)
    settings = {"ABREAST_DEVICE": "auto" if has_enough else GPU, "NCCL_SOCKET_IFNAME": "lo"}
    poses = way == NCCL and not has_enough
    return run(_on_rank, poses, fn, args, n=1 if way == ALONE else n, env=settings)


def environment(device=GPU):
    """Return the variables for a command."""
    return {"ABREAST_DEVICE": device, **({} if HAS_CUDA else build.environment())}


def on_cpu(value):
    return map_leaves(lambda leaf: leaf.detach().cpu() if torch.is_tensor(leaf) else leaf, value)


def _on_rank(poses, fn, args):
    if not HAS_CUDA:
        stand_in.load()
    with _as_a_host_of_its_own() if poses else nullcontext():
        return on_cpu(fn(*args))


def _as_a_host_of_its_own():
    name = os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    return mock.patch.object(default_group, "identify", lambda device: name)
