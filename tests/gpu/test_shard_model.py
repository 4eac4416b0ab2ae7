"""A sharded model on the accelerator: the same answer, and a steady step that never waits."""

from copy import copy

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.gpu.test_counts import STEPS, counting, data
from tests.gpu.ways import ALONE, HAS_CUDA, IS_THOROUGH, NCCL, STAGED, needs_a_gpu, on_gpus, some
from tests.gpu.ways import needs_the_stand_in as stand_in_only
from tests.shard.cases import CASES, Counted, assert_all_learn_alike, on_ranks

pytestmark = needs_a_gpu

SOME = "count", "different ways", "beside others", "clipped"


@some(("way", "n"), [(NCCL, 2)], [(ALONE, 1), (NCCL, 3), (STAGED, 5)])
def test_it_learns_what_one_process_learns(way, n):
    cases = {name: copy(CASES[name]) for name in (CASES if IS_THOROUGH else SOME)}
    if way == STAGED and not HAS_CUDA:  # DTensors would need gloo, which lacks the stand-in.
        cases.pop("clipped by torch", None)
    for case in cases.values():
        if isinstance(case, Counted):  # On a device, a batch with nothing to count gives zeros.
            case.batch_size = 8
    assert_all_learn_alike(cases, on_gpus(way, on_ranks, cases, n=n))


@stand_in_only
def test_a_steady_step_has_no_wait_and_no_round_for_each_block():
    def steady_step(blocks):
        world = abreast.init(seed=0)
        model = world.shard_model(nn.Sequential(*(nn.Linear(4, 4) for _ in range(blocks))))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, foreach=True)
        batches = iter(world.loader(data(), 8))
        for _ in range(STEPS):
            with counting() as found:
                for x, y in next(batches):
                    world.backward(F.cross_entropy(model(x), y), count=(y >= 0).sum())
                optimizer.step()
                optimizer.zero_grad()
        return dict(found)

    for few, many in on_gpus(NCCL, lambda: [steady_step(2), steady_step(8)], n=2):
        print(few, many)
        assert not few.get("waits") and not many.get("waits")
        assert few["rounds"] == many["rounds"] <= 4
        assert many["collectives"] > 3 * few["collectives"]
