"""Ranks on GPUs learn what plain PyTorch learns in one process on the CPU."""

from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.comm.backends import Backend
from abreast.comm.backends.distributed import Accelerator
from abreast.runtime.torch_private import backward_pass_id
from stand_in import device
from tests.gpu.ways import (
    ALONE,
    BACKEND,
    HAS_CUDA,
    IS_THOROUGH,
    NCCL,
    STAGED,
    needs_a_gpu,
    needs_cuda,
    on_gpus,
    only_if_thorough,
    some,
    with_company,
)
from tests.train import (
    test_batch_norm,
    test_bitwise,
    test_interop,
    test_models,
    test_overlap,
    test_precision,
)
from tests.train.oracle import Job, in_one_process, on_ranks

pytestmark = needs_a_gpu

same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)


def train_each(jobs, bitwise):
    """One world serves all jobs, since CUDA and NCCL take seconds to start."""
    world, results = abreast.init(seed=0, bitwise=bitwise), {}
    for name, job in jobs.items():
        torch.manual_seed(0)
        results[name] = state, _ = on_ranks(job, bitwise)
        assert all(value.device == world.device for value in state.values())
    return results


def assert_learn_alike(way, jobs, *, bitwise=False, tolerance=1e-11, train=train_each, n=3):
    first, *others = on_gpus(way, train, jobs, bitwise, n=n)
    same_bits(others, [first] * len(others))
    states = {name: dict(state) for name, (state, _) in first.items()}
    expected = {name: dict(in_one_process(job, first[name][1])[1]) for name, job in jobs.items()}
    torch.testing.assert_close(states, expected, rtol=0, atol=tolerance)
    return states


@with_company
def test_nccl_is_used_where_each_rank_has_a_gpu(way):
    def main():
        world = abreast.init()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            total = world.sum(torch.ones(3, device=world.device))
        return total.tolist(), BACKEND in dist.get_backend(), spy.call_count

    assert on_gpus(way, main) == [([3, 3, 3], way == NCCL, int(way == NCCL))] * 3


@some(
    ("way", "part"),
    [(NCCL, 0), (NCCL, 1), (STAGED, 2), (ALONE, 3)],
    [(NCCL, 2), (NCCL, 3), *product([STAGED], [0, 1, 3]), *product([ALONE], [0, 1, 2])],
)
def test_every_family_of_models(way, part):
    jobs = {name: test_models.fresh(name) for name in list(test_models.JOBS)[part::4]}
    if not HAS_CUDA:
        jobs.pop("sparse", None)  # The stand-in has no sparse tensors.
    for job in jobs.values():
        if isinstance(job, test_models.Tokens) and way == ALONE:
            job.samples = 21  # Or a batch has no token, and an unread count then leaves zeros.
    assert_learn_alike(way, jobs)


@some("part", [3], [0, 1, 2])
def test_in_micro_batches_with_the_same_bits_in_every_way(part):
    def jobs():
        sizes = {"samples": 26, "batch_size": 14, "micro_batch_size": 3}
        names = [name for name in test_models.CUT[part::4] if HAS_CUDA or name != "sparse"]
        return {name: test_models.fresh(name, **sizes) for name in names}

    assert_learn_alike(NCCL, jobs(), n=2)
    runs = (ALONE, 1), (STAGED, 3), (NCCL, 2)
    first, *others = (assert_learn_alike(way, jobs(), bitwise=True, n=n) for way, n in runs)
    same_bits(others, [first] * 2)


@only_if_thorough
def test_dropout_augmentation_and_meters_give_one_hash():
    runs = (ALONE, 1, 0), (STAGED, 3, 2), (NCCL, 2, 0)
    hashes = [on_gpus(way, test_bitwise.train, 0, workers, 60, n=n) for way, n, workers in runs]
    assert len({found for theirs in hashes for found in theirs}) == 1


@contextmanager
def small_buckets(start):
    with (
        mock.patch.object(Accelerator, "start", start),
        mock.patch.object(Backend, "bucket_bytes", 40),
        mock.patch.object(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 40),
    ):
        yield


def in_small_buckets(jobs, bitwise):
    starts, start = [], Accelerator.start

    def spy(self, row):
        starts.append(backward_pass_id() >= 0)
        start(self, row)

    with small_buckets(spy):
        results = train_each(jobs, bitwise)
    assert any(starts)
    return results


OVERLAPPED = [
    test_overlap.Counted(micro_batch_size=2),
    test_overlap.RoutedAndNormalised(batch_size=12),
    test_overlap.Odd(),
    Job(micro_batch_size=2),
    test_overlap.Counted(),
    test_overlap.Normalised(),
    test_overlap.TwoPasses(),
    test_overlap.Routed(batch_size=12),
    test_overlap.RoutedTwice(batch_size=12),
    test_overlap.Surprising(steps=20),
]


@some("number", range(3), range(3, len(OVERLAPPED)))
def test_buckets_leave_during_the_backward_pass(number):
    assert_learn_alike(NCCL, {"job": OVERLAPPED[number]}, train=in_small_buckets)


class Shuffled(nn.Module):
    """Its layers run in another order than that in which they were registered."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for width in (5, 4, 6))

    def forward(self, x):
        for number in (2, 0, 1):
            layer = self.layers[number]
            x = layer(F.pad(x, (0, layer.in_features - x.shape[1]))).tanh()
        return x[:, :2]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_bucket_leaves_as_soon_as_it_is_ready(is_compiled):
    log, start = [], Accelerator.start

    def spy(self, row):
        log.append(len(row))
        start(self, row)

    class Logged(Job):
        samples, batch_size, steps = 20, 10, 7

        def model(self):
            return Shuffled().double()

        def on_rank(self, world, model, batch):
            log.clear()
            if is_compiled:
                model = vars(self).setdefault("compiled", compile_(model))
            for x, y in batch:
                x.requires_grad_()
                with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
                    self.loss(model, x, y).backward()

    # Like inductor, it makes one node of the backward pass of all that it is given.
    compile_ = partial(torch.compile, backend="aot_eager")

    def unpack(tensor):
        if tensor.shape == (6, 6) and "first layer" not in log:
            log.append("first layer")
        return tensor

    def train(jobs, bitwise):
        with small_buckets(spy):
            results = train_each(jobs, bitwise)
        assert log == [16, 25, "first layer", 36]
        assert nn.parallel.DistributedDataParallel._get_active_ddp_module() is None
        return results

    assert_learn_alike(NCCL, {"job": Logged()}, train=train, n=2)


class Tempered(test_overlap.Counted):
    """It has a parameter of no dimensions, and one that reentrant checkpoints come to twice."""

    def model(self):
        model = super().model()
        model.temperature = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
        model.again = nn.Linear(2, 2).double()
        return model

    def loss(self, model, x, y):
        def forward(x):
            x = model[2](model[1](model[0](x)))
            for _ in range(2):
                x = checkpoint(model.again, x, use_reentrant=True)
            return x * model.temperature

        return super().loss(forward, x, y)


@some(("way", "nbytes"), [(NCCL, 40), (ALONE, 2**20)], [(NCCL, 2**20), (STAGED, 40)])
def test_a_count_on_the_device_weighs_every_gradient_once(way, nbytes):
    def train(jobs, bitwise):
        with mock.patch.object(Backend, "bucket_bytes", nbytes):
            return train_each(jobs, bitwise)

    assert_learn_alike(way, {"job": Tempered(micro_batch_size=2, steps=8)}, train=train, n=2)


def test_a_count_tensor_serves_a_float32_parameter_of_no_dimensions():
    def main():
        world = abreast.init()
        scale = world.replicate(nn.Parameter(torch.tensor(1.0)))
        for x in next(iter(world.loader(torch.tensor([8.0, 0, 0, 0]), 4))):
            world.backward((scale * x).mean(), count=torch.ones_like(x).sum())
        return scale.grad.item()

    assert on_gpus(NCCL, main) == [2] * 3


def test_a_buffer_that_is_changed_through_data_is_noticed_on_the_device():
    def main():
        world = abreast.init()

        def follow(**rules):
            model = nn.Linear(1, 1)
            model.register_buffer("largest", torch.zeros(()))
            world.replicate(model, **rules)
            for batch in world.loader(torch.arange(32.0)[:, None], 4):
                for x in batch:
                    model.largest.data.copy_(torch.maximum(model.largest, x.max()))
                    model(x).mean().backward()
            return model.largest.item()

        with pytest.raises(abreast.ConfigError, match="largest has another value on each rank"):
            follow()
        return follow(buffers="max")

    assert on_gpus(NCCL, main, n=2) == [31, 31]


class Unwaiting(test_overlap.Counted):
    def on_rank(self, world, model, batch):
        self.meter = getattr(self, "meter", None) or world.meter()
        for piece in batch:
            loss, count = self.loss(model, *piece), self.count(*piece)
            world.backward(loss, count=count)
            self.meter.add({"loss": loss}, count)

    def before(self, model, step):
        if next(model.parameters()).is_cpu:
            return
        if HAS_CUDA:  # The first steps check how the loss is weighted, which reads it.
            torch.cuda.set_sync_debug_mode("error" if 5 < step < self.steps - 1 else "default")
        elif step <= 6:
            self.waits = device.variable("waits").value
        else:
            assert device.variable("waits").value == self.waits


class UnwaitingConcat(test_models.Contrastive):
    samples, batch_size, before = 24, 12, Unwaiting.before


class UnwaitingBatchNorm(test_overlap.Normalised):
    samples, batch_size, before = 24, 12, Unwaiting.before


@some("way", [NCCL], [ALONE])
@pytest.mark.parametrize(
    "job",
    [
        Unwaiting(micro_batch_size=3, steps=55 if IS_THOROUGH else 14),
        UnwaitingBatchNorm(),
        UnwaitingBatchNorm(micro_batch_size=3),
        UnwaitingConcat(),
    ],
    ids=["counts", "norm", "norm in micro-batches", "concat"],
)
def test_a_step_never_waits_for_the_device(way, job):
    train = in_small_buckets if way == NCCL else train_each
    assert_learn_alike(way, {"job": job}, train=train, n=2)


class Autocast(test_precision.Single):
    def loss(self, model, x, y):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().loss(model, x, y)


class Scaled(test_precision.Scaled):
    def data(self):
        self.kind = "cpu"
        return super().data()

    def on_rank(self, world, model, batch):
        if self.kind != world.device.type:
            self.kind = world.device.type
            self.scaler = torch.amp.GradScaler(
                self.kind, init_scale=2.0**40, backoff_factor=2.0**-15
            )
        super().on_rank(world, model, batch)

    def loss(self, model, x, y):
        with torch.autocast(self.kind, torch.float16):
            return self.scaler.scale(Job.loss(self, model, x, y))


@some("way", [NCCL], [ALONE, STAGED])
@pytest.mark.parametrize(("job", "dtype"), [(Autocast, torch.bfloat16), (Scaled, torch.float16)])
def test_mixed_precision(way, job, dtype):
    assert_learn_alike(way, {"job": job()}, tolerance=torch.finfo(dtype).eps)


class Compiled(Job):
    """In CUDA graphs, which write each step's gradients into the same memory."""

    samples, batch_size, mode = 24, 12, None

    def on_rank(self, world, model, batch):
        if not hasattr(self, "compiled"):
            self.compiled = torch.compile(model, mode=self.mode)
        super().on_rank(world, self.compiled, batch)


@needs_cuda
@pytest.mark.parametrize("way", [ALONE, NCCL])
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_model(way, mode):
    assert_learn_alike(way, {"job": Compiled(mode=mode)}, n=2)


@with_company
def test_a_flat_script_averages_as_ddp_does(way):
    def problem():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
        return model.double(), torch.randn(12, 3).double(), torch.arange(12) % 2

    def main():
        world = abreast.init()
        model, x, y = problem()
        x, y = (whole.chunk(world.size)[world.rank].to(world.device) for whole in (x, y))
        with world.no_sync():
            F.cross_entropy(world.replicate(model)(x), y).backward()
        F.cross_entropy(model(x), y).backward()
        return [parameter.grad for parameter in model.parameters()]

    model, x, y = problem()
    expected = torch.autograd.grad(2 * F.cross_entropy(model(x), y), list(model.parameters()))
    torch.testing.assert_close(on_gpus(way, main), [list(expected)] * 3, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduce_dtype_rounds_only_what_travels(dtype):
    rows = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))

    def main():
        world = abreast.init(seed=0)
        model = world.replicate(nn.Linear(4, 8), reduce_dtype=dtype)
        for batch in world.loader(rows, 12, steps=6):
            model.zero_grad()
            for x in batch:
                model(x).square().mean().backward()
        return model.weight.grad

    torch.manual_seed(0)
    model = nn.Linear(4, 8)
    model(rows).square().mean().backward()
    for found in on_gpus(NCCL, main):
        same_bits(found, found.to(dtype).float())
        torch.testing.assert_close(
            found, model.weight.grad, rtol=0, atol=torch.finfo(dtype).eps * 2
        )


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_the_loader_serves_a_model_under_ddp_or_fsdp(wrapper):
    def main():
        world = abreast.init()
        model, rows = test_interop.problem()
        model = test_interop.wrap(model.to(world.device), wrapper)
        test_interop.train(model, world.loader(rows[:12], 4), world.meter())
        return test_interop.weights(model)

    model, rows = test_interop.problem()
    test_interop.train(model, [[batch] for batch in rows[:12].split(4)], mock.Mock())
    expected = [test_interop.weights(model)] * 2
    torch.testing.assert_close(on_gpus(NCCL, main, n=2), expected, rtol=0, atol=1e-12)


@with_company
def test_batch_norm_in_each_precision(way):
    names = list(test_batch_norm.CASES)
    for found in on_gpus(way, lambda: [test_batch_norm.on_a_rank(name) for name in names]):
        for name, results in zip(names, found, strict=True):
            test_batch_norm.assert_right(name, results)
