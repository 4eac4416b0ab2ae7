"""Buckets that leave during the backward pass, on both streams: a thread's and an accelerator's."""

import os
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast.comm.backends import Backend
from abreast.comm.backends.distributed import Accelerator
from abreast.comm.backends.stream import HostStream
from abreast.runtime.torch_private import backward_pass_id
from harness import failure, launch
from tests.comm.test_hosts import across
from tests.train.accelerators import as_on_gpus
from tests.train.oracle import Job, in_one_process, on_ranks

both_streams = pytest.mark.parametrize("stream", [HostStream, Accelerator])


def on_stream(stream, fn, *args):
    """Return `fn`'s result, and each bucket's dtype and whether it left within a backward pass."""
    starts, start = [], stream.start

    def spy(self, row):
        starts.append((row.dtype, backward_pass_id() >= 0))
        start(self, row)

    with (
        as_on_gpus() if stream is Accelerator else nullcontext(),
        mock.patch.multiple(stream, start=spy, bucket_bytes=40),
        mock.patch.object(Backend, "bucket_bytes", 40),
    ):
        return fn(*args), starts


def learn(stream, job, n=3, tolerance=1e-11):
    """Hold `job` to plain PyTorch. Return what `on_stream` saw on rank 0."""
    results = launch(on_stream, stream, on_ranks, job, False, n=n, transport="torch")
    (state, order), starts = results[0]
    _, expected = in_one_process(job, order)
    for (theirs, _), _ in results:
        torch.testing.assert_close(theirs, state, rtol=0, atol=0)
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=tolerance)
    return starts


class Counted(Job):
    """A mean over some of the samples, and in some pieces over none."""

    samples, batch_size = 24, 12

    def loss(self, model, x, y):
        kept = x[:, 0] > 0
        return ((model(x) - y).square().sum(1) * kept).sum() / kept.sum()

    def count(self, x, y):
        return (x[:, 0] > 0).sum()


class Normalised(Job):
    def model(self):
        return super().model().insert(1, nn.BatchNorm1d(6, eps=0.1).double())


class TwoPasses(Job):
    def on_rank(self, world, model, batch):
        for piece in batch:
            for _ in range(2):
                (self.loss(model, *piece) / 2).backward()


class Odd(Job):
    """Weights that are complex, in another memory format, and tied."""

    def model(self):
        model = nn.Module()
        model.turn = nn.Parameter(torch.randn(4, dtype=torch.complex128))
        model.conv = nn.Conv2d(2, 2, (2, 1)).double().to(memory_format=torch.channels_last)
        model.tied = nn.Linear(2, 2).double()
        return model

    def loss(self, model, x, y):
        x = (x * model.turn.conj()).real.view(-1, 2, 2, 1)
        return (model.tied(model.tied(model.conv(x).flatten(1))) - y).square().mean()


class Decayed(Job):
    """Adds to `.grad` with autograd on, which some kinds of view refuse."""

    def update(self, optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad += 0.1 * parameter
        super().update(optimizer)


@both_streams
@pytest.mark.parametrize(
    "job",
    [
        Decayed(),
        Job(micro_batch_size=2),
        Counted(micro_batch_size=2),
        Normalised(),
        TwoPasses(),
        Odd(),
    ],
    ids=["decayed", "micro", "counted", "batch norm", "two passes", "odd"],
)
def test_buckets_leave_once_during_the_backward_pass(stream, job):
    starts = learn(stream, job)
    each = len(starts) // job.steps
    assert each > 1 and len(starts) == each * job.steps
    assert sum(early for _, early in starts) >= each * (job.steps - 5)


class Routed(Job):
    """Each sample takes one of three layers, so ranks and steps use different parameters."""

    def model(self):
        return nn.ModuleList(nn.Linear(4, 2) for _ in range(3)).double()

    def loss(self, model, x, y):
        rows = (model[int(row[0] > 0) + int(row[0] > 1)](row) for row in x)
        return (torch.stack(list(rows)) - y).square().mean()


class RoutedAndNormalised(Routed):
    """Ranks have sent different buckets when the backward pass comes to a collective."""

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4, eps=0.1).double(), super().model())

    def loss(self, model, x, y):
        return super().loss(model[1], model[0](x), y)


class RoutedTwice(Routed):
    """Ranks have sent different buckets when a second forward pass comes to `concat`."""

    def terms(self, model, x, y, concat):
        yield self.loss(model, x, y)
        yield concat(x).mean() * model[0](x).mean()

    def on_rank(self, world, model, batch):
        for x, y in batch:
            for term in self.terms(model, x, y, world.concat):
                term.backward()

    def plainly(self, model, tensors):
        sum(self.terms(model, *tensors, lambda x: x)).backward()


class Surprising(Job):
    """After a steady start, one rank runs a second backward pass, and later a layer freezes."""

    def before(self, model, step):
        self.step = step
        model[0].requires_grad_(step < 10)

    def on_rank(self, world, model, batch):
        passes = 2 if (self.step, world.rank) == (5, 1) else 1
        for piece in batch:
            for _ in range(passes):
                (self.loss(model, *piece) / passes).backward()


@both_streams
@pytest.mark.parametrize(
    "job",
    [
        Routed(batch_size=12),
        RoutedAndNormalised(batch_size=12),
        RoutedTwice(batch_size=12),
        Surprising(steps=20),
    ],
)
def test_a_wrong_forecast_changes_no_result(stream, job):
    assert any(early for _, early in learn(stream, job))


@both_streams
@pytest.mark.parametrize("job", [Job(micro_batch_size=2), Counted(micro_batch_size=2)])
def test_a_forecast_changes_no_bit(stream, job):
    def without():
        with mock.patch("abreast.grad.reducer.Overlap", lambda group: None):
            return on_ranks(job, False)

    early, starts = launch(on_stream, stream, on_ranks, job, False, n=3, transport="torch")[0]
    late, late_starts = launch(on_stream, stream, without, n=3, transport="torch")[0]
    assert any(e for _, e in starts) and not any(e for _, e in late_starts)
    torch.testing.assert_close(early, late, rtol=0, atol=0)


@both_streams
def test_loops_without_a_gradient_or_left_early_keep_the_stream_in_step(stream):
    class Interrupted(Job):
        def on_rank(self, world, model, batch):
            if self.step == 6:
                for _ in batch:
                    break
            if self.step == 10:
                for _ in batch:
                    pass
            super().on_rank(world, model, batch)

        def before(self, model, step):
            self.step = step

    assert any(early for _, early in learn(stream, Interrupted(steps=20)))


@both_streams
def test_a_rank_that_skips_a_loop_is_out_of_step(stream):
    class Skipping(Job):
        def before(self, model, step):
            if (step, abreast.init().rank) == (6, 1):
                abreast.init().barrier()

    error = failure(on_stream, stream, on_ranks, Skipping(), False, n=2, transport="torch")
    assert isinstance(error, abreast.OutOfStep)
    assert "the end of `for ... in batch`" in str(error)


@both_streams
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduce_dtype_rounds_only_what_travels(stream, dtype):
    rows = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))

    def gradients(model, pieces, backward):
        for piece in pieces:
            backward(model(piece).square().mean(), count=len(piece) * 1e6)
        result = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        return result

    def main():
        world = abreast.init(seed=0)
        model = world.replicate(nn.Linear(4, 8), reduce_dtype=dtype)
        return [gradients(model, b, world.backward) for b in world.loader(rows, 12, steps=6)][-1]

    found, starts = launch(on_stream, stream, main, n=3, transport="torch")[0]
    torch.manual_seed(0)
    expected = gradients(nn.Linear(4, 8), [rows], lambda loss, count: loss.backward())
    assert {wire for wire, _ in starts} == {dtype}
    torch.testing.assert_close(found, expected, rtol=0, atol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("bitwise", "dtype", "complaint"),
    [(True, torch.bfloat16, "bitwise=True"), (False, "bf16", "must be torch.bfloat16")],
)
def test_reduce_dtype_is_refused(bitwise, dtype, complaint):
    def main():
        abreast.init(bitwise=bitwise).replicate(nn.Linear(1, 1), reduce_dtype=dtype)

    error = failure(main, n=1)
    assert isinstance(error, abreast.ConfigError) and complaint in str(error)


@pytest.mark.parametrize("hosts", ["abc", "aab"])
@pytest.mark.parametrize("fault", ["raises", "is killed"])
def test_a_fault_among_buckets_ends_the_run_and_is_blamed(hosts, fault):
    def commit(gradient):
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ArithmeticError("in the backward pass")

    class Faulty(Job):
        def before(self, model, step):
            if (step, abreast.init().rank) == (6, 1):
                model[0].weight.register_hook(commit)

    with pytest.raises(abreast.RankFailed) as raised:
        across(hosts, on_stream, HostStream, on_ranks, Faulty(), False)
    assert raised.value.rank == 1


@pytest.mark.parametrize("hosts", ["ab", "aab"])
def test_a_run_may_end_with_buckets_that_nobody_asked_for(hosts):
    class Abandoned(Job):
        def update(self, optimizer):
            super().update(optimizer)
            if self.step == self.steps - 1:
                for _ in self.batch:
                    break

        def before(self, model, step):
            self.step = step

        def on_rank(self, world, model, batch):
            self.batch = batch
            super().on_rank(world, model, batch)

    job = Abandoned(steps=7)
    (state, order), starts = across(hosts, on_stream, HostStream, on_ranks, job, False)[0]
    assert len(starts) == 8 * 3
    expected = in_one_process(Job(steps=7), order)[1]
    torch.testing.assert_close(dict(state), dict(expected), rtol=0, atol=1e-11)


@both_streams
def test_a_backward_pass_outside_the_loop_overlaps_too(stream):
    torch.manual_seed(0)
    model, job = Normalised().model(), Job(samples=6)
    steps = [[job.data() for _ in range(2)] for _ in range(10)]

    def train(rows, no_sync):
        optimizer = job.optimizer(model)
        for first, second in steps:
            with no_sync():
                job.loss(model, *(t[rows] for t in first)).backward()
            job.loss(model, *(t[rows] for t in second)).backward()
            job.update(optimizer)
        return model.state_dict()

    def main():
        world = abreast.init()
        world.replicate(model)
        return train(slice(world.rank, None, 3), world.no_sync)

    results = launch(on_stream, stream, main, n=3, transport="torch")
    expected = train(slice(None), nullcontext)
    for state, starts in results:
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-11)
        each = len(starts) // len(steps)
        assert each > 1 and len(starts) == each * len(steps)
        assert sum(early for _, early in starts) >= each * (len(steps) - 5)
