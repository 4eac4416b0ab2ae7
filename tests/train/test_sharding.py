"""A sharded optimizer gives the plain one's bits, with 1/N of its state on each rank."""

import copy
import gc
import os
import signal
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

import abreast
from abreast.optim.division import Size, divide
from harness import both_transports, failure, launch

same_bits = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def same_state(ours, plain):
    ours, plain = ours.state_dict(), plain.state_dict()
    assert ours["param_groups"] == plain["param_groups"]
    same_bits(ours["state"], plain["state"], check_stride=True, check_device=False)


def state_size(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(v.untyped_storage().nbytes() for v in values if torch.is_tensor(v) and v.dim())


def weights(*shapes, dtype=torch.float32):
    return [
        torch.randn(shape, dtype=dtype) for shape in shapes or [(37, 53), (), (5,), (0, 3), (701,)]
    ]


class Pair:
    """A sharded optimizer beside a plain one that abreast knows nothing of, on equal gradients."""

    def __init__(self, make, tensors, by=None):
        self.world = abreast.init()
        self.ours, self.plain = [], []
        mine, theirs = self.add(tensors)
        self.optimizer, self.oracle = make(mine), make(theirs)
        assert self.world.shard_optimizer(self.optimizer, by=by) is self.optimizer

    def add(self, tensors):
        mine, theirs = ([nn.Parameter(t) for t in copy.deepcopy(tensors)] for _ in range(2))
        self.ours += map(self.world.replicate, mine)
        self.plain += theirs
        return mine, theirs

    def set_gradients(self, unused=(), sparse=()):
        for number, (ours, plain) in enumerate(zip(self.ours, self.plain, strict=True)):
            gradient = torch.randn_like(plain)
            if number in sparse:
                gradient = (gradient * (torch.rand_like(plain[:, :1]) < 0.3)).to_sparse(1)
            is_used = plain.requires_grad and number not in unused
            ours.grad, plain.grad = (gradient.clone(), gradient) if is_used else (None, None)

    def step(self, times=1, **gradients):
        for _ in range(times):
            self.set_gradients(**gradients)
            before = [p.grad is not None and p.grad.clone() for p in self.ours]
            self.optimizer.step()
            self.oracle.step()
            same_bits(self.ours, self.plain)
            same_bits([p.grad is not None and p.grad for p in self.ours], before)

    def check(self, **gradients):
        """Step, and go on from the plain optimizer's state."""
        self.step(3, **gradients)
        same_state(self.optimizer, self.oracle)
        self.optimizer.load_state_dict(copy.deepcopy(self.oracle.state_dict()))
        self.oracle.load_state_dict(self.oracle.state_dict())  # Loading casts some of it.
        self.step(3, **gradients)
        same_state(self.optimizer, self.oracle)


def start():
    return abreast.init(seed=0)


DECAY = {"lr": 0.1, "weight_decay": 0.1}
FUSIBLE = [
    partial(optim.SGD, **DECAY, momentum=0.9, dampening=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    partial(optim.Adam, **DECAY, amsgrad=True, maximize=True),
    partial(optim.AdamW, **DECAY),
    partial(optim.Adagrad, **DECAY, initial_accumulator_value=0.5),
]
OTHERS = [optim.SGD, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam]
OTHERS += [optim.Rprop, partial(optim.RMSprop, centered=True, momentum=0.5)]


def every_optimizer():
    start()
    makers = [partial(make, foreach=each) for make in FUSIBLE + OTHERS for each in (False, True)]
    for make in makers + [partial(make, fused=True) for make in FUSIBLE]:
        Pair(make, weights()).check()
    for dtype in (torch.float64, torch.bfloat16):
        for fused in (False, True):
            Pair(partial(optim.AdamW, **DECAY, fused=fused), weights(dtype=dtype)).check()
    Pair(optim.Adam, weights(dtype=torch.complex64) + weights()).check()
    for make in (optim.Adafactor, optim.Muon):
        Pair(make, weights((37, 53), (9, 4), (20, 30))).check()
    for make in (optim.SparseAdam, optim.Adagrad, partial(optim.SGD, momentum=0.9)):
        pair = Pair(make, weights((37, 53), (20, 30)))
        pair.step(3, sparse=(0, 1))
        pair.optimizer.load_state_dict(pair.optimizer.state_dict())
        pair.step(3, sparse=(0, 1))


@pytest.mark.parametrize("n", [1, 3])
def test_every_optimizer_of_torch_keeps_its_bits_and_its_state_dict(n):
    launch(every_optimizer, n=n, env={"OMP_NUM_THREADS": "1"})


def layouts():
    start()
    image = torch.randn(16, 9, 3, 5).to(memory_format=torch.channels_last)
    for fused in (False, True):
        Pair(partial(optim.AdamW, fused=fused), [image, torch.randn(41, 57).T]).check()
    pair = Pair(optim.AdamW, [torch.randn(40, 60)[:, ::2], torch.randn(16, 9, 3, 5)])
    assert not pair.ours[0].is_contiguous()
    pair.check()

    for parameter in (*pair.ours, *pair.plain):  # As a swap with averaged weights does.
        parameter.data = parameter.data * 0.5
    pair.step(2)
    pair = Pair(partial(optim.SGD, momentum=0.5, lr=0.25), [torch.randn(16, 9, 3, 5)])
    pair.step(2)
    for parameter in (*pair.ours, *pair.plain):
        parameter.data = parameter.data.to(memory_format=torch.channels_last)
    pair.step(2)


@both_transports
def test_weights_may_lie_in_memory_in_any_way_and_may_move(transport):
    launch(layouts, n=2, transport=transport)


def groups_and_schedules():
    world = start()

    def make(parameters):
        parameters[0].requires_grad_(False)
        groups = [{"params": parameters[:3], "lr": 0.3}, {"params": parameters[3:]}]
        return optim.AdamW(groups, betas=(0.8, 0.9), fused=True)

    pair = Pair(make, weights((300, 100), (50, 70), (9,), (6000,), (2000,)))
    both = pair.optimizer, pair.oracle
    schedules = [optim.lr_scheduler.OneCycleLR(o, [0.3, 0.1], total_steps=20) for o in both]
    shares = []
    for step in range(9):
        pair.step(unused=[4] if step < 3 or step % 2 else [3])
        for schedule in schedules:
            schedule.step()
        shares.append(state_size(pair.optimizer) * world.size / state_size(pair.oracle))
        if step == 5:
            pair.ours[0].requires_grad = pair.plain[0].requires_grad = True
    for optimizer, added in zip(both, pair.add(weights((90, 90))), strict=True):
        optimizer.add_param_group({"params": added, "lr": 0.01})
    pair.check()
    pair.step(unused=range(6))
    return [*shares, state_size(pair.optimizer) * world.size / state_size(pair.oracle)]


def test_each_rank_keeps_an_nth_of_the_state_as_groups_schedules_and_used_parameters_change():
    assert launch(groups_and_schedules, n=3) == [pytest.approx([1] * 10, abs=0.025)] * 3


class Signed(optim.Optimizer):
    """Works in `.grad`, counts in its groups and attributes, and takes no closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {"step": 0})
        self.rate = 0.1

    @torch.no_grad()
    def step(self):
        self.rate *= 0.9
        for group in self.param_groups:
            group["step"] += 1
            for p in group["params"]:
                if p not in self.state:
                    self.state[p] = {"mean": torch.zeros_like(p)}
                self.state[p]["mean"] += p.grad.div_(group["step"])
                p -= self.rate * self.state[p]["mean"].sign()


class Normalised(optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.data /= p.norm() + 1
        return super().step(closure)


def foreign():
    start()
    optim.SGD(weights())  # Now torch runs the hooks in `super().step()` too.
    Pair(Signed, weights(), by="element").check()
    Pair(partial(Normalised, momentum=0.9), weights(), by="parameter").check()
    Pair(type("Renamed", (optim.AdamW,), {}), weights()).check()


def test_other_optimizers_are_divided_as_the_user_says():
    launch(foreign, n=2)


def hooks_and_closures():
    start()
    seen = {}

    def make(parameters):
        optimizer = optim.Adam(parameters)
        seen[optimizer] = record = []
        optimizer.register_step_post_hook(lambda *_: record.append(parameters[0].clone()))
        return optimizer

    def halve(optimizer, *_):
        optimizer.param_groups[0]["lr"] /= 2

    def closure(optimizer, parameters):
        optimizer.zero_grad()
        loss = sum(p.sin().sum() for p in parameters)
        loss.backward()
        return loss

    pair = Pair(make, weights())
    ours, plain = (
        partial(closure, pair.optimizer, pair.ours),
        partial(closure, pair.oracle, pair.plain),
    )
    for optimizer in seen:
        optimizer.register_step_pre_hook(halve)
    pair.step(2)
    same_bits(pair.optimizer.step(ours), pair.oracle.step(plain))
    with pytest.raises(ZeroDivisionError):
        pair.optimizer.step(lambda: 1 / 0)
    halve(pair.oracle)
    same_bits(pair.optimizer.step(closure=ours), pair.oracle.step(closure=plain))
    same_bits(seen[pair.optimizer], seen[pair.oracle])
    assert len(seen[pair.optimizer]) == 4

    stale = pair.ours[0].square().sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    gc.disable()
    gradient, optimizer = weakref.ref(pair.ours[0].grad), weakref.ref(pair.optimizer)
    pair.optimizer.zero_grad()
    assert gradient() is None
    seen.clear()
    del pair, ours
    assert optimizer() is None


def test_hooks_and_closures_see_whole_weights_and_nothing_is_kept_alive():
    launch(hooks_and_closures, n=2)


def compiled():
    start()
    pair, graphs = Pair(optim.AdamW, weights((37, 53))), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for optimizer in (pair.optimizer, pair.oracle):
        optimizer.step = torch.compile(optimizer.step, backend=backend)
    pair.step(3)
    settled = len(graphs)
    pair.step(3)
    assert len(graphs) == settled >= 2


def test_a_compiled_step_is_not_compiled_again_and_again():
    launch(compiled, n=2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 24, 3), nn.Linear(24 * 4, 5)
        self.unused = nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.conv(x).tanh().flatten(1))


def data():
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(
        torch.randn(26, 3, 4, 4, generator=generator), torch.arange(26) % 5
    )


def scaled():
    world, results = start(), []
    for fused, clipped in [(False, True), (True, True), (True, False)]:
        for is_sharded in (False, True):
            torch.manual_seed(0)
            model = world.replicate(Net())
            optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
            scaler = world.replicate(torch.amp.GradScaler("cpu", init_scale=1024.0))
            if is_sharded:
                world.shard_optimizer(optimizer)
            loader = world.loader(data(), 12, steps=6)
            for batch in loader:
                factor = torch.inf if loader.step == 3 else 1
                for x, y in batch:
                    scaler.scale(F.cross_entropy(model(x), y) * factor).backward()
                if clipped:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            results.append([model.state_dict(), optimizer.state_dict()["state"]])
            assert (scaler.get_scale(), optimizer.state_dict()["state"][0]["step"]) == (512, 5)
        same_bits(*results[-2:])


def test_loss_scaling_and_clipping_go_as_with_the_plain_optimizer():
    launch(scaled, n=3)


def train(folder, is_sharded, stop=None, stop_signal=None):
    world = abreast.init(seed=0, bitwise=True)
    model = world.replicate(Net().to(memory_format=torch.channels_last))
    optimizer = optim.AdamW(model.parameters(), 0.01, fused=True)
    schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    if is_sharded:
        world.shard_optimizer(optimizer)
    loader = world.loader(data(), 12, micro_batch_size=4, shuffle=True, steps=12)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "train": loader}
    with world.checkpointer(folder, state, every=3) as saver:
        saver.restore()
        first = loader.step
        for batch in loader:
            for x, y in batch:
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if loader.step == stop and stop_signal:
                os.kill(os.getpid(), stop_signal)
            elif loader.step == stop:
                break
    return first, model.state_dict(), optimizer.state_dict()["state"]


def test_a_run_goes_on_from_its_checkpoints_at_any_count_sharded_or_not(tmp_path):
    ((_, *unbroken),) = launch(train, tmp_path / "unbroken", False, n=1)

    launch(train, tmp_path / "run", True, 4, n=3)
    with pytest.raises(abreast.RankFailed, match=r"saved|SIGTERM|75"):
        launch(train, tmp_path / "run", True, 5, signal.SIGTERM, n=2, transport="torch")
    assert launch(train, tmp_path / "run", False, 7, n=1)[0][0] == 6  # One step after the signal.
    results = launch(train, tmp_path / "run", True, n=4)

    same_bits(results, [(6, *unbroken)] * 4)


def refusals():
    world = start()

    def refused(match):
        return pytest.raises(abreast.ConfigError, match=rf"(?s)test_sharding.py:\d+.*{match}")

    model = world.replicate(nn.Linear(30, 30))
    parameters = list(model.parameters())
    for optimizer, by, match in [
        (optim.LBFGS(parameters), None, "cannot divide LBFGS"),
        (Signed(parameters), None, 'does not know Signed.*by="element"'),
        (Normalised(parameters), None, "does not know Normalised"),
        (optim.Adafactor(parameters), "element", "Adafactor only by whole parameter"),
        (optim.SGD(parameters, differentiable=True), None, "differentiable"),
        (optim.SGD(parameters), "row", "not 'row'"),
        (model, None, "not this Linear"),
    ]:
        with refused(match):
            world.shard_optimizer(optimizer, by=by)

    pair = Pair(optim.Adam, weights())
    optimizer = world.shard_optimizer(pair.optimizer)  # Again, which changes nothing.
    pair.step()
    saved = optimizer.state_dict()
    for call in (optimizer.step, optimizer.state_dict, partial(optimizer.load_state_dict, saved)):
        with pytest.raises(abreast.ConfigError, match=r"inside world\.on_main"):
            world.on_main(call)
    with refused("cannot be pickled or copied"):
        copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match="doesn't match the size"):
        optimizer.load_state_dict(optim.Adam(parameters).state_dict())
    pair.check()

    alias = world.replicate(nn.Parameter(model.weight.data[3:]))
    for odd, match in [(nn.Parameter(torch.ones(7)), "not replicated"), (alias, "share their")]:
        model.weight.grad, odd.grad = torch.ones(30, 30), torch.ones_like(odd)
        with refused(match):
            world.shard_optimizer(optim.SGD([model.weight, odd])).step()


@pytest.mark.parametrize("n", [1, 2])
def test_what_cannot_be_sharded_is_refused_by_name_and_nothing_is_lost(n):
    launch(refusals, n=n)


def disagree(mistake):
    world = start()
    model = world.replicate(nn.Linear(30, 30))
    rate = 0.1 * (1 + world.rank) if mistake == "rate" else 0.1
    optimizer = world.shard_optimizer(optim.Adam(model.parameters(), rate))
    for step in range(2):
        model(torch.ones(30)).sum().backward()
        saved = optimizer.state_dict()
        if step and world.rank == 0:
            if mistake == "gradient":
                model.bias.grad = None
            elif mistake == "save":
                optimizer.state_dict()
            elif mistake == "load":
                optimizer.load_state_dict(saved)
        optimizer.step()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("rate", "lr of group 0: 0.2"),
        ("gradient", "the update of bias (#1): absent"),
        ("save", "optimizer.state_dict()"),
        ("load", "calls of load_state_dict: 1"),
    ],
)
def test_ranks_that_treat_it_differently_are_told_how(mistake, words):
    error = failure(disagree, mistake, n=2)
    assert isinstance(error, abreast.OutOfStep)
    assert words in str(error)
    assert "test_sharding.py:" in str(error)


@given(
    st.lists(st.builds(Size, st.integers(0, 5000), st.sampled_from([2, 4, 8]), st.booleans())),
    st.integers(1, 9),
)
def test_cuts_cover_each_element_once_at_multiples_of_64_and_even_out_the_bytes(sizes, n):
    loads, whole = [0] * n, [size.nbytes for size in sizes if not size.may_be_cut]
    for size, cuts in zip(sizes, divide(sizes, [0] * n), strict=True):
        assert [cut.start for cut in cuts] + [size.elements] == [0] + [cut.stop for cut in cuts]
        assert all(cut.start % 64 == 0 for cut in cuts)
        assert size.may_be_cut or len(cuts) == 1
        for rank, first, stop in cuts:
            loads[rank] += (stop - first) * size.itemsize
    assert max(loads) <= sum(loads) / n + max([*whole, 64 * 8]) + 1
