"""Everyday code gets one process's result, or an error with the line to write."""

import gc
import warnings

import pytest
import torch
from torch import nn

import abreast
from harness import both_transports, failure, launch
from tests.train.oracle import Job, assert_learns_alike, in_one_process, on_ranks
from tests.train.test_interop import both_wrappers, loss_of, problem, weights, wrap

TARGETS = torch.tensor([[0.0], [10.0]])


def test_torch_func_goes_through_synchronised_batch_norm():
    rows, mix = torch.tensor([[0.0], [1], [2], [5]]).double(), torch.tensor([[1.0], [-2], [3], [7]])

    def derivatives(norm, x, mix):
        return (
            torch.func.jvp(norm, (x,), (torch.ones_like(x),))[1],
            torch.func.jvp(norm, (x,), (mix.double(),))[1],
            torch.func.grad(lambda x: (norm(x).square() * mix).sum())(x),
        )

    def make():
        return nn.BatchNorm1d(1, track_running_stats=False).double()

    def main():
        world = abreast.init()
        norm = world.replicate(make())
        for batch in world.loader(torch.utils.data.TensorDataset(rows, mix), 4):
            for x, m in batch:
                found = derivatives(norm, x, m)
                with pytest.raises(abreast.ConfigError, match=r"`world.sum` alone"):
                    torch.func.jvp(world.concat, (x,), (x,))
        return world.concat([t.detach() for t in found])

    expected = [t.detach() for t in derivatives(make(), rows, mix)]
    torch.testing.assert_close(launch(main, n=2), [expected] * 2, rtol=0, atol=1e-12)
    assert expected[0].abs().max() < 1e-12


@both_wrappers
def test_a_wrapped_model_gets_the_whole_batchs_gradient_whatever_else_is_replicated(wrapper):
    cuts = [(12, 1), (3, None), (7, 2)]

    def main():
        world, found = abreast.init(), []
        for beside in (False, True):
            scale = nn.Parameter(torch.ones(()).double(), requires_grad=beside)
            if beside:
                world.replicate(scale)
            for size, micro in cuts:
                for weighted in (False, True):
                    model, rows = problem()
                    model, scale.grad = wrap(model, wrapper), None
                    gc.freeze() if wrapper == "DDP" else None
                    optimizer = torch.optim.SGD(model.parameters(), 1.0)
                    (batch,) = world.loader(rows[:size], size, micro_batch_size=micro)
                    for piece in batch:
                        loss = loss_of(model, piece) * scale
                        world.backward(loss, weight=len(piece) / size if weighted else None)
                    optimizer.step()
                    found.append((weights(model), scale.grad))
        with pytest.raises(abreast.ConfigError, match=rf"under {wrapper}(.|\n)*batch.total"):
            for piece in batch:
                world.backward(loss_of(model, piece), count=len(piece))
        return found

    expected = []
    for beside in (False, True):
        for size, _ in cuts:
            model, rows = problem()
            (loss := loss_of(model, rows[:size])).backward()
            torch.optim.SGD(model.parameters(), 1.0).step()
            expected += [(weights(model), loss.detach() if beside else None)] * 2
    torch.testing.assert_close(launch(main, n=2), [expected] * 2, rtol=0, atol=1e-12)


def test_an_uneven_loop_that_calls_no_wrapped_model_passes():
    def main():
        abreast.init(seed=0)
        kept = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        torch.manual_seed(0)
        return on_ranks(Job(), False), len(list(kept.parameters()))

    ((state, order), _), *_ = launch(main, n=3)
    torch.testing.assert_close(
        dict(state), dict(in_one_process(Job(), order)[1]), rtol=0, atol=1e-11
    )


def test_what_would_differ_by_rank_outside_the_loop_is_refused():
    def main():
        world = abreast.init()
        warnings.simplefilter("ignore")

        def fresh():
            return world.replicate(nn.Parameter(torch.ones(1)))

        def after_the_loop():
            w = fresh()
            for batch in world.loader(TARGETS, 2):
                for y in batch:
                    (loss := (w - y).square().mean()).backward(retain_graph=True)
                loss.backward()

        def after_a_list():
            w = fresh()
            for batch in world.loader(TARGETS, 2):
                (y,) = list(batch)
                (w - y).square().mean().backward()

        def beside_a_local_parameter():
            w, local = fresh(), nn.Parameter(torch.ones(1))
            (w + local - TARGETS[world.rank]).square().sum().backward()
            torch.optim.SGD([local], 0.1).step()  # A wholly local model is fine.
            torch.optim.SGD([w, local], 0.1).step()

        def in_a_hook():
            w = nn.Parameter(torch.ones(1))
            w.register_post_accumulate_grad_hook(lambda w: torch.optim.SGD([w], 0.5).step())
            (world.replicate(w) - TARGETS[world.rank]).square().sum().backward()

        for mistake, words in [
            (after_the_loop, "Move it in"),
            (after_a_list, "Move it in"),
            (beside_a_local_parameter, "that is not replicated"),
            (in_a_hook, "inside a backward pass"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                mistake()

    launch(main, n=2)


@pytest.mark.parametrize(
    ("parts_at", "moment"), [(0, "step 1"), (5, "the checkpoint"), (10, "the end of the epoch")]
)
def test_replicas_that_part_in_a_short_run_are_found_and_not_saved(parts_at, moment, tmp_path):
    def main():
        world = abreast.init(seed=0)
        model = world.replicate(nn.Linear(1, 1))
        optimizer, train = (
            torch.optim.SGD(model.parameters(), 0.1),
            world.loader(torch.ones(22, 1), 2),
        )
        saver = world.checkpointer(
            tmp_path, {"model": model, "optimizer": optimizer, "train": train}
        )
        for step, batch in enumerate(train):
            for x in batch:
                model(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.bias.data += 1e-3 * world.rank * (step == parts_at)
            if step == parts_at == 5:
                saver.save()

    error = failure(main, n=2)
    assert isinstance(
        error, abreast.OutOfStep
    ) and f"bias differs between ranks at {moment}" in str(error)
    assert not list(tmp_path.glob("save-*"))


class Fused(Job):
    def model(self):
        return nn.ParameterList(torch.randn(1, 4).double() for _ in range(2))

    def loss(self, model, x, y):
        return (nn.functional.linear(x, torch.cat(list(model))) - y).square().mean()


def test_parameters_that_are_joined_by_cat_take_several_micro_batches():
    assert_learns_alike(Fused(micro_batch_size=2), n=2)


class Skipping(Job):
    """One rank runs out of memory: before a collective, in the backward pass, or after it."""

    FAULTS = {2: "forward", 5: "backward", 7: "after", 8: "forward"}  # noqa: RUF012

    def model(self):
        return super().model().insert(1, nn.BatchNorm1d(6, eps=0.1).double())

    def before(self, model, step):
        self.fault = self.FAULTS.get(step)

    def fail(self, moment, rank):
        if (moment, rank) == (self.fault, abreast.init().size - 2):
            raise torch.OutOfMemoryError(f"in the {moment}")

    def on_rank(self, world, model, batch):
        try:
            with world.raise_together():
                for x, y in batch:
                    self.fail("forward", world.rank)
                    x.requires_grad_().register_hook(lambda _: self.fail("backward", world.rank))
                    self.loss(model, x, y).backward()
                    self.fail("after", world.rank)
        except torch.OutOfMemoryError as error:
            assert str(error) == f"in the {self.fault}"
        else:
            assert self.fault is None

    def plainly(self, model, tensors):
        if self.fault is None:
            super().plainly(model, tensors)


@both_transports
@pytest.mark.parametrize("n", [2, 3])
def test_all_ranks_can_skip_a_batch_in_which_one_runs_out_of_memory(n, transport):
    assert_learns_alike(Skipping(), n=n, transport=transport)


def test_without_that_the_refusal_shows_the_line():
    def main():
        world = abreast.init()
        model = world.replicate(nn.Linear(1, 1))
        for batch in world.loader(torch.ones(4, 1), 2):
            try:
                for x in batch:
                    if world.rank:
                        raise torch.OutOfMemoryError
                    model(x).mean().backward()
            except torch.OutOfMemoryError:
                continue

    assert "with world.raise_together():" in str(failure(main, n=2))
