"""The device's own backend is started and tried in `init`, or the user hears why it is not."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import abreast
from abreast.comm.backends.distributed import Accelerator
from tests.gpu.ways import BACKEND, KIND, NCCL, STAGED, needs_a_gpu, needs_the_stand_in, on_gpus

pytestmark = needs_a_gpu


def start(named="no group"):
    """Return the sums on the device in `init`, the broadcasts in `replicate`, and the warnings."""
    if named != "no group":
        dist.init_process_group(named)
    with (
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts,
        mock.patch.object(dist, "init_process_group", wraps=dist.init_process_group) as starts,
    ):
        warnings.simplefilter("always", abreast.AbreastWarning)
        world = abreast.init()
        tried = [call.args[0].device for call in sums.call_args_list]
        weights = world.replicate(torch.nn.Parameter(torch.full((3,), 1.0 + world.rank)))
        assert world.sum(weights.detach()).tolist() == [2, 2, 2]
    return {
        "is_bound": [call.kwargs["device_id"] for call in starts.call_args_list] == [world.device],
        "is_tried": tried == [world.device],
        "is_used": [call.args[0].device for call in broadcasts.call_args_list] == [world.device],
        "said": [str(w.message) for w in said if w.category is abreast.AbreastWarning],
    }


@pytest.mark.parametrize("named", ["no group", None, BACKEND])
def test_it_is_tried_in_init_and_carries_the_weights(named):
    expected = {"is_bound": named == "no group", "is_tried": True, "is_used": True, "said": []}
    assert on_gpus(NCCL, start, named, n=2) == [expected] * 2


@pytest.mark.parametrize(
    ("way", "named", "reason"),
    [(STAGED, "no group", "some ranks share one"), (NCCL, "gloo", f"Start it with '{BACKEND}'")],
)
def test_falling_back_to_the_host_is_said_once(way, named, reason):
    first, second = on_gpus(way, start, named, n=2)
    (message,) = first["said"] + second["said"]
    assert f"tensors on {KIND} travel through the host" in message and reason in message
    assert not (first["is_tried"] or first["is_used"])


def test_a_link_that_gives_wrong_sums_is_refused():
    def main():
        with mock.patch.object(Accelerator, "_all_reduce"):
            abreast.init()

    with pytest.raises(abreast.RankFailed, match=f"{BACKEND} gave a wrong sum"):
        on_gpus(NCCL, main, n=2)


@needs_the_stand_in
def test_each_rank_takes_the_device_of_its_local_rank():
    def main():
        return str(abreast.init().device), os.environ["ABREAST_DEVICE"]

    assert on_gpus(NCCL, main) == [(f"{KIND}:{rank}", "auto") for rank in range(3)]
