"""The ways in which ranks use GPUs. One card is enough for all of them.

NCCL refuses two ranks on one GPU, unless it takes them for two hosts. So where GPUs are too few,
each rank names a host of its own, and NCCL joins them by sockets on the loopback interface.
"""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from abreast.comm.rendezvous import connection
from abreast.nested import map_leaves
from harness import launch

GPU = "cuda:0"
ALONE, STAGED, NCCL = "alone", "staged through the host", "NCCL"

needs_a_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
every_way = pytest.mark.parametrize("way", [ALONE, STAGED, NCCL])
with_company = pytest.mark.parametrize("way", [STAGED, NCCL])


def on_gpus(way, fn, *args, n=3, run=launch):
    """Like `launch`, but the tensors that `fn` returns are moved to the CPU."""
    has_enough = way == NCCL and torch.cuda.device_count() >= n
    settings = {"ABREAST_DEVICE": "cuda" if has_enough else GPU, "NCCL_SOCKET_IFNAME": "lo"}
    poses = way == NCCL and not has_enough
    return run(_on_rank, poses, fn, args, n=1 if way == ALONE else n, env=settings)


def on_cpu(value):
    return map_leaves(lambda leaf: leaf.detach().cpu() if torch.is_tensor(leaf) else leaf, value)


def _on_rank(poses, fn, args):
    with _as_a_host_of_its_own() if poses else nullcontext():
        return on_cpu(fn(*args))


def _as_a_host_of_its_own():
    name = os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    return mock.patch.object(connection, "identify", lambda device: name)
