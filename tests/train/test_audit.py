"""The audit of the first steps: what it refuses, what it lets pass, and that it leaves no trace."""

import copy
import time
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.runtime import torch_private
from harness import launch

X = torch.randn(6, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(18).view(6, 3) % 4
PADDED = LABELS.masked_fill(torch.arange(3) > torch.tensor([0, 0, 1, 2, 2, 2])[:, None], -100)
WEIGHTS = torch.tensor([1.0, 2, 3, 9]).double()


def make():
    torch.manual_seed(0)
    return nn.Linear(4, 4).double()


def each_token(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def tokens(y):
    return (y != -100).sum()


WRONG = {  # The labels, the loss, and the count that mends it.
    "ignored labels": (PADDED, each_token, tokens),
    "class weights": (
        LABELS, lambda m, x, y: each_token(m, x, y, weight=WEIGHTS), lambda y: WEIGHTS[y].sum()
    ),
    "a module": (PADDED, lambda m, x, y: nn.NLLLoss()(m(x).transpose(1, 2), y), tokens),
    "a selection": (PADDED, lambda m, x, y: m(x)[y >= 0].square().mean(), tokens),
    "another loss of one": (PADDED, lambda m, x, y: F.mse_loss(m(x)[y >= 0], x[y >= 0]), tokens),
    "by hand": (PADDED, lambda m, x, y: each_token(m, x, y, reduction="sum") / tokens(y), tokens),
}  # fmt: skip
RIGHT = {
    "no label ignored": (LABELS, each_token),
    "as many in each sample": (LABELS.masked_fill(torch.arange(3) == 2, -100), each_token),
    "a mean of each sample's": (
        PADDED, lambda m, x, y: sum(map(F.cross_entropy, m(x), y)) / len(x)
    ),
    "a penalty": (LABELS, lambda m, x, y: each_token(m, x, y) / 2 + m.weight.square().mean()),
    "only logged": (PADDED, lambda m, x, y: [each_token(m, x, y), m(x).square().mean()][1]),
    "weighted l1": (LABELS, lambda m, x, y: F.l1_loss(m(x), x, weight=WEIGHTS.expand_as(x))),
    "weight standardisation": (
        LABELS,
        lambda m, x, y: (x @ F.batch_norm(m.weight[None], None, None, training=True)).sin().mean(),
    ),
}  # fmt: skip


def gradient(world, labels, loss, count=None, micro=None):
    model = world.replicate(make())
    (batch,) = world.loader(torch.utils.data.TensorDataset(X, labels), 6, micro_batch_size=micro)
    for x, y in batch:
        world.backward(loss(model, x, y), count=count(y)) if count else loss(model, x, y).backward()
    return model.weight.grad


def plainly(labels, loss):
    loss(model := make(), X, labels).backward()
    return model.weight.grad


@pytest.mark.parametrize("n", [3, 4])
def test_a_mean_over_other_things_is_refused_and_the_line_that_it_shows_is_right(n):
    def main():
        world, found = abreast.init(), {}
        for name, (labels, loss, count) in WRONG.items():
            with pytest.raises(
                abreast.ConfigError, match=r"test_audit.py:\d+ divides(.|\n)*count="
            ):
                gradient(world, labels, loss)
            found[name] = gradient(world, labels, loss, count)
        gradient(world, PADDED, each_token, len)  # The user's word that samples count alike.
        return found

    expected = {name: plainly(labels, loss) for name, (labels, loss, _) in WRONG.items()}
    torch.testing.assert_close(launch(main, n=n), [expected] * n, rtol=0, atol=1e-12)


@pytest.mark.parametrize("n", [1, 4])
def test_a_mean_in_proportion_to_the_samples_passes_in_silence(n):
    def main():
        warnings.simplefilter("error")
        return {name: gradient(abreast.init(), *case) for name, case in RIGHT.items()}

    expected = {name: plainly(*case) for name, case in RIGHT.items()}
    torch.testing.assert_close(launch(main, n=n), [expected] * n, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("n", "micro"), [(1, None), (2, 2)])
def test_where_no_count_of_processes_would_give_another_result_it_warns_once(n, micro):
    def main():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                gradient(abreast.init(), PADDED, each_token, micro=micro)
        return [str(warning.message) for warning in caught]

    (message,), *others = launch(main, n=n)
    assert "count=(labels != -100).sum()" in message and not any(others)


ROWS = torch.tensor([[0.0], [2], [10], [12]])


def test_batch_norm_that_sees_one_piece_is_refused_and_replicating_it_mends_that():
    def main():
        world = abreast.init()
        student = world.replicate(nn.BatchNorm1d(1, momentum=1.0))
        averaged, other = (
            torch.optim.swa_utils.AveragedModel(student),
            nn.BatchNorm1d(1, momentum=1.0),
        )

        def run(layer):
            for batch in world.loader(ROWS, 4):
                with world.raise_together(), torch.no_grad():
                    for x in batch:
                        layer(x)

        def update(model):
            torch.optim.swa_utils.update_bn([ROWS.chunk(2)[world.rank]], model)

        teacher = copy.deepcopy(student)
        for mistake, layer in [
            (run, student.forward),
            (run, other),
            (run, teacher),
            (update, averaged),
        ]:
            with pytest.raises(abreast.ConfigError, match=r"world.replicate\(copy.deepcopy"):
                mistake(layer)
        run(copy.deepcopy(student).eval())
        run(world.replicate(teacher))
        run(world.replicate(other, sync_batch_norm=False))
        update(world.replicate(averaged))
        return [layer.running_mean.item() for layer in (teacher, other, averaged.module)]

    assert launch(main, n=2) == [[6, 6, 6]] * 2


def test_in_one_process_such_batch_norm_is_right_and_warns_once():
    def main():
        world = abreast.init()
        student, teacher = world.replicate(nn.BatchNorm1d(1)), nn.BatchNorm1d(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for layer in (student, teacher):
                assert not caught
                for batch in world.loader(ROWS, 2):
                    list(map(layer, batch))
        return [str(warning.message) for warning in caught]

    ((message,),) = launch(main, n=1)
    assert "is not synchronised" in message


def test_a_layers_own_collective_is_named_at_once_when_a_rank_has_no_piece():
    def main():
        world, sums, start = abreast.init(timeout=100), [], time.monotonic()
        with pytest.raises(abreast.ConfigError, match=r"all_reduce is called at test_audit.py"):
            for batch in world.loader(torch.ones(17), 2):
                for x in batch:
                    dist.all_reduce(x)
                    sums.append(x.item())
        return sums, world.sum(1), time.monotonic() - start < 50

    assert launch(main, n=2) == [([2] * 8, 2, True)] * 2


def test_it_is_gone_in_a_steady_step_and_changes_no_bit_before():
    def main():
        world, seen = abreast.init(seed=0), []
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        teachers = layer, nn.TransformerEncoder(layer, 2).eval()
        rows = torch.randn(4, 5, 8)
        with torch.no_grad():
            plain = [teacher(rows) for teacher in teachers]
            for batch in world.loader(rows, 4, steps=8):
                for x in batch:
                    seen.append(len(torch_private.modes()))
                    torch.testing.assert_close([t(x) for t in teachers], plain, rtol=0, atol=0)
        return seen, torch_private.modes(), "forward" in vars(layer)

    assert launch(main, n=1) == [([1] * 5 + [0] * 3, [], False)]


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("how", ["a module", "in place", "a function"])
def test_a_compiled_model_compiles_once_and_a_loss_outside_it_is_still_seen(how):
    def main():
        world, graphs = abreast.init(), Counter()

        def backend(graph, inputs):
            graphs["made"] += 1
            return graph.forward

        model = world.replicate(Squashed(4, 4).double())
        run = model.compile(backend=backend, fullgraph=True) or model if how == "in place" else None
        target = model if how == "a module" else lambda x: model(x)
        run = run or torch.compile(target, backend=backend, fullgraph=True)
        for batch in world.loader(torch.utils.data.TensorDataset(X, LABELS), 6, steps=8):
            for x, y in batch:
                each_token(run, x, y).backward()
        with pytest.raises(abreast.ConfigError, match="count="):
            for batch in world.loader(torch.utils.data.TensorDataset(X, PADDED), 6):
                for x, y in batch:
                    each_token(run, x, y).backward()
        return graphs["made"]

    assert launch(main, n=2) == [1, 1]


class WithItsLoss(nn.Linear):
    def forward(self, x, labels):
        return each_token(super().forward, x, labels)


def test_a_loss_in_compiled_code_is_judged_by_the_labels():
    def main():
        world = abreast.init()
        torch.manual_seed(0)
        model = world.replicate(WithItsLoss(4, 4).double())
        run = torch.compile(model, backend="aot_eager")
        for labels in (LABELS, RIGHT["as many in each sample"][0]):
            for batch in world.loader(torch.utils.data.TensorDataset(X, labels), 6):
                for x, y in batch:
                    run(x, y).backward()
        padded = world.loader(torch.utils.data.TensorDataset(X, PADDED), 6)
        with pytest.raises(abreast.ConfigError, match=r"(?s)the compiled loss.*count="):
            for batch in padded:
                for x, y in batch:
                    (run(x, y) / 2).backward()
        model.zero_grad()
        for batch in padded:
            for x, y in batch:
                world.backward(run(x, y), count=tokens(y))
        return model.weight.grad

    model = make()
    each_token(model, X, PADDED).backward()
    torch.testing.assert_close(launch(main, n=2), [model.weight.grad] * 2, rtol=0, atol=1e-11)


def test_the_compiler_does_not_take_the_audit_for_the_users_code():
    def main():
        world, graphs = abreast.init(), []
        model = world.replicate(make())

        def step(x, y):
            hidden = model(x)
            torch._dynamo.graph_break()
            each_token(torch.tanh, hidden, y).backward()

        step = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        for batch in world.loader(torch.utils.data.TensorDataset(X, LABELS), 6, steps=8):
            for x, y in batch:
                step(x, y)
            model.zero_grad()
        return len(graphs)

    assert launch(main, n=2) == [2, 2]
