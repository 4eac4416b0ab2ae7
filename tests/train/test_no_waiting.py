"""What lets the host run ahead of an accelerator, as far as a CPU can show it."""

from unittest import mock

import pytest
import torch
from torch import nn

import abreast
from abreast.data.source import Dealt
from abreast.data.transfer import on_device
from abreast.pieces import Piece
from harness import failure, launch
from tests.faults.test_health import train
from tests.train.accelerators import as_if_on_gpus
from tests.train.oracle import in_one_process, on_ranks
from tests.train.test_overlap import Counted


class Metered(Counted):
    def on_rank(self, world, model, batch):
        self.meter = getattr(self, "meter", None) or world.meter()
        for piece in batch:
            loss, count = self.loss(model, *piece), self.count(*piece)
            world.backward(loss, count=count)
            self.meter.add(dict.fromkeys(range(200), loss), count)

    def update(self, optimizer):  # torch's own reads its step count, which lives on the host.
        with torch.no_grad():
            for parameter in optimizer.param_groups[0]["params"]:
                parameter -= self.lr * parameter.grad
        optimizer.zero_grad()


@pytest.mark.parametrize("n", [1, 3])
def test_a_step_reads_no_tensor_for_counts_checks_or_meters(n):
    job = Metered(micro_batch_size=2, steps=55)

    def main():
        abreast.init(seed=0)
        refuse = dict.fromkeys(["item", "__bool__", "__float__", "__int__"], None)
        with mock.patch.multiple(torch.Tensor, **refuse):
            return on_ranks(job, False)

    state, order = launch(as_if_on_gpus, main, n=n)[0]
    torch.testing.assert_close(dict(state), dict(in_one_process(job, order)[1]), rtol=0, atol=1e-11)


def test_a_meter_that_reads_late_loses_nothing():
    def main():
        meter = abreast.init().meter()
        for number in range(3000):
            meter.add({"x": torch.tensor(float(number))}, count=torch.tensor(number % 3))
        return meter.mean()["x"]

    assert launch(as_if_on_gpus, main, n=1) == [sum(x * (x % 3) for x in range(3000)) / 3000]


def test_unread_counts_of_nothing_give_a_gradient_of_zero():
    def main():
        world = abreast.init()
        model = world.replicate(nn.Linear(2, 1))
        for x in next(iter(world.loader(torch.ones(2, 2), 2))):
            world.backward(model(x).sum() / torch.tensor(0), count=torch.tensor(0))
        return model.weight.grad.tolist()

    assert launch(as_if_on_gpus, main, n=3) == [[[0, 0]]] * 3


def test_a_late_finding_names_the_step_and_sample_that_it_came_from(capfd):
    rows = torch.ones(24, 2)
    rows[7, 1] = rows[8, 0] = torch.inf
    launch(as_if_on_gpus, train, rows, n=2)
    said = capfd.readouterr().err
    assert said.count("NaN or inf") == 1
    assert "at step 1. It came from rank 1." in said and "The data of [7] is not" in said


def test_late_checksums_catch_drift():
    def meddle(world, model, step):
        model.weight.data += world.rank

    error = failure(as_if_on_gpus, train, torch.zeros(240, 2), None, meddle, n=2)
    assert "weight differs between ranks at step 1 " in str(error)


@pytest.mark.parametrize(("look_ahead", "reads"), [(False, [1, 2, 3]), (True, [2, 3, 3])])
def test_a_batch_is_copied_ahead_and_a_later_fault_does_not_cost_it(look_ahead, reads):
    read, seen = [], []

    def batches():
        for number in range(3):
            read.append(number)
            yield Dealt(1, 1, [Piece({"x": torch.ones(1)}, 1, 0, 0, [0], None, 0)], None, number)
        raise KeyError

    with pytest.raises(KeyError):
        for dealt in on_device(batches(), torch.device("meta"), look_ahead):
            assert dealt.pieces[0].data["x"].is_meta
            seen.append(len(read))
    assert seen == reads
