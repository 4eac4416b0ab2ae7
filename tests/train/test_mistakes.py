"""What cannot give one process's answer is refused, in one process too, with the code to write."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import abreast
from harness import failure, launch
from tests.checkpoint.runs import heard

DATA = TensorDataset(torch.ones(12, 1), torch.ones(12, 1))
THE_LOOP = "    for batch in loader:\n        for x, y in batch:\n"


class Run:
    def __init__(self, micro=None, **settings):
        self.world = abreast.init(**settings)
        self.model = self.world.replicate(nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.loader = self.world.loader(DATA, 4, micro_batch_size=micro)

    def loss(self, x):
        return self.model(x).mean()

    def each_piece(self, body, clear=True):
        for batch in self.loader:
            for x, _ in batch:
                body(x)
            self.optimizer.step()
            if clear:
                self.optimizer.zero_grad()


def no_inner_loop():
    for _x, _y in Run(micro=2).loader:  # With one process, there are indeed two pieces.
        pass


def batch_indexed():
    next(iter(Run().loader))["input_ids"]


def step_inside():
    run = Run()
    run.each_piece(lambda x: (run.loss(x).backward(), run.optimizer.step()))


def cleared_after_backward():
    run = Run()
    run.each_piece(lambda x: (run.loss(x).backward(), run.optimizer.zero_grad()))


def cleared_between_pieces():
    run = Run(micro=1)
    run.each_piece(lambda x: (run.optimizer.zero_grad(), run.loss(x).backward()))


def cleared_only_inside():
    run = Run()
    run.each_piece(lambda x: (run.optimizer.zero_grad(), run.loss(x).backward()), clear=False)


def zeroed_only_inside():
    run = Run()
    run.each_piece(lambda x: (run.optimizer.zero_grad(False), run.loss(x).backward()), clear=False)


def clipped_inside():
    run = Run()
    parameters = list(run.model.parameters())
    run.each_piece(lambda x: (run.loss(x).backward(), nn.utils.clip_grad_norm_(parameters, 0.1)))


def assigned_inside():
    run = Run()
    weight = run.model.weight
    run.each_piece(lambda x: setattr(weight, "grad", *torch.autograd.grad(run.loss(x), weight)))


def loose_temperature():
    run, temperature = Run(), nn.Parameter(torch.ones(()))
    run.optimizer.add_param_group({"params": [temperature]})
    run.loader = run.world.loader(DATA, 12)  # It shows at the very first step.
    run.each_piece(lambda x: (run.loss(x) / temperature).backward())


def nothing_replicated():
    run = Run()
    run.model = nn.Linear(1, 1)
    run.optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
    run.each_piece(lambda x: run.loss(x).backward())


def left_early():
    run = Run()
    for batch in run.loader:
        for x, _ in batch:
            run.loss(x).backward()
            if run.world.rank == 0:
                break
        run.optimizer.step()


def mixed(first, second):
    def mistake():
        run = Run()
        run.each_piece(lambda x: [run.world.backward(run.loss(x), **k) for k in (first, second)])

    return mistake


def inside(call):
    def mistake():
        run = Run()
        run.each_piece(lambda x: call(run))

    return mistake


def second_loop():
    for batch in Run().loader:
        for _ in batch:
            list(batch)


def bitwise_without_micro_batches():
    run = Run(bitwise=True)
    run.each_piece(lambda x: run.loss(x).backward())


def bitwise_with_own_division():
    run = Run(bitwise=True)
    run.loader = run.world.batches(DataLoader(DATA, 2))
    run.each_piece(lambda x: run.loss(x).backward())


MISTAKES = {
    "no inner loop": (no_inner_loop, "cannot be unpacked", THE_LOOP),
    "batch indexed": (batch_indexed, "cannot be indexed", THE_LOOP),
    "step inside": (step_inside, "optimizer.step() at", "...\n        optimizer.step()"),
    "cleared after": (cleared_after_backward, "was cleared", "\n        optimizer.zero_grad()"),
    "cleared between": (cleared_between_pieces, "was cleared", THE_LOOP),
    "cleared only inside": (cleared_only_inside, "was cleared", THE_LOOP),
    "zeroed only inside": (zeroed_only_inside, "was cleared", THE_LOOP),
    "clipped inside": (clipped_inside, "cleared or changed", THE_LOOP),
    "assigned inside": (assigned_inside, "of weight was", "backward(parameters, gradients)"),
    "temperature": (loose_temperature, "shape () that is not", "temperature = world.replicate("),
    "nothing replicated": (nothing_replicated, "not replicated", "model = world.replicate("),
    "left early": (left_early, "rank 0 left `for ... in batch` early", THE_LOOP),
    "count, then plain": (mixed({"count": 2}, {}), "mixes `count=`", "batch.total("),
    "weight, then count": (mixed({"weight": 1}, {"count": 2}), "mixes `count=`", "batch.total("),
    "both at once": (mixed({"weight": 1, "count": 2}, {}), "not both", "`weight=`"),
    "gather": (inside(lambda run: run.world.gather(1)), "world.gather(obj) at", THE_LOOP),
    "barrier": (inside(lambda run: run.world.barrier()), "world.barrier() at", THE_LOOP),
    "map": (inside(lambda run: run.world.map(abs, [1])), "world.map(fn, items) at", THE_LOOP),
    "on_main": (inside(lambda run: run.world.on_main(int)), "world.on_main(fn) at", THE_LOOP),
    "meter": (inside(lambda run: run.world.meter().mean()), "meter.mean() at", THE_LOOP),
    "loader": (inside(lambda run: list(run.world.loader(DATA, 1))), "another_loader", THE_LOOP),
    "second loop": (second_loop, "another_batch", THE_LOOP),
    "bitwise": (bitwise_without_micro_batches, "cannot be bitwise", "micro_batch_size=32)"),
    "bitwise batches": (bitwise_with_own_division, "with world.batches", "micro_batch_size=32)"),
    "DataLoader": (
        lambda: Run().world.loader(DataLoader(DATA)), "given a DataLoader", "world.batches("
    ),
    "DistributedSampler": (
        lambda: Run().world.loader(DATA, 2, sampler=DistributedSampler(DATA, 1, 0)),
        "given a DistributedSampler",
        "world.loader(dataset, batch_size=256, shuffle=True)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("name", MISTAKES)
def test_the_message_has_the_cause_the_line_and_the_fix(name, n):
    mistake, cause, fix = MISTAKES[name]
    error = failure(mistake, n=n)
    assert isinstance(error, abreast.ConfigError), error
    assert cause in str(error) and fix in str(error) and "test_mistakes.py:" in str(error)


def test_the_fix_for_an_assigned_gradient_weights_it_as_a_pieces_mean():
    def main():
        world = abreast.init()
        weight = world.replicate(nn.Parameter(torch.ones(())))
        for batch in world.loader(torch.tensor([1.0, 2, 6]), 3):
            for x in batch:
                torch.autograd.backward([weight], torch.autograd.grad((weight * x).mean(), weight))
        return weight.grad.item()

    assert launch(main, n=2) == [pytest.approx(3)] * 2


def test_models_of_different_shapes():
    def main():
        world = abreast.init()
        world.replicate(nn.Sequential(nn.Linear(3, 10 + (world.rank == 2))))

    error = failure(main, n=3)
    assert isinstance(error, abreast.OutOfStep)
    for words in ("ranks 0-1", "0.weight: float32 (10, 3)", "(11, 3)", "world.replicate(Net("):
        assert words in str(error)


def test_a_model_that_one_rank_converts_by_itself():
    def main():
        run = Run()
        dtype = [torch.float32, torch.float64][run.world.rank]
        run.model.to(dtype)
        run.each_piece(lambda x: run.loss(x.to(dtype)).backward())

    error = failure(main, n=2)
    assert isinstance(error, abreast.OutOfStep) and "different sizes or layouts" in str(error)


def test_count_on_one_rank_and_none_on_another():
    def main():
        run = Run()
        run.each_piece(lambda x: run.world.backward(run.loss(x), count=run.world.rank or None))

    assert "mixes `count=`" in str(failure(main, n=2))


def test_what_only_looks_like_a_mistake_is_allowed():
    def main():
        run = Run()
        world, probe = run.world, nn.Parameter(torch.zeros(()))
        # A look at one piece, on a batch that leaves a rank without any.
        for batch in world.loader(DATA, 1):
            for _ in batch:
                break
            break
        # A model that DDP looks after, and a parameter that gets its gradient outside the loop.
        other = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        optimizer = torch.optim.SGD([*other.parameters(), probe], lr=1)
        for batch in run.loader:
            for x, _ in batch:
                (run.loss(x) + other(x).mean()).backward()
            probe.backward()
            optimizer.step()
            optimizer.zero_grad()
        return probe.item(), run.model.bias.grad.item()

    assert launch(main, n=2) == [(-3, 3)] * 2


@pytest.mark.parametrize("n", [1, 2])
def test_a_backward_pass_that_belongs_in_the_loop_warns_once(n):
    def main():
        run = Run()
        with heard() as right:
            for batch in run.loader:
                for x, _ in batch:
                    run.loss(x).backward()
                run.model.weight.sum().backward()
                with torch.no_grad():
                    list(batch)
                run.model.weight.sum().backward()
            for batch in run.loader:
                list(batch)
            run.model.weight.sum().backward()
        with heard() as wrong:
            for batch in run.loader:
                sum(run.loss(x) for x, _ in batch).backward()
        return right, wrong

    (right, (wrong,)), *others = launch(main, n=n)
    assert not right and others == [([], [])] * (n - 1)
    assert "the backward pass at test_mistakes.py:" in wrong and "Move it in" in wrong
