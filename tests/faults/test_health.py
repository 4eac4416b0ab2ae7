"""Gradients that are not finite, and replicas that drift, beyond the cases of `faulty`."""

import pytest
import torch

import abreast
from harness import failure, launch
from tests.faults.faulty import prepare


def train(rows, scaler=None, meddle=lambda world, model, step: None):
    world, model, optimizer = prepare()
    if scaler is not None:
        world.replicate(scaler)
    for step, batch in enumerate(world.loader(rows, 4)):
        for x in batch:
            loss = model(x).sum(1).mean()
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        meddle(world, model, step)
    return model.weight.isfinite().all().item()


@pytest.mark.parametrize(("n", "origin"), [(1, "rank 0"), (2, "rank 1")])
def test_an_infinite_sample_is_traced_once(n, origin, capfd):
    rows = torch.ones(16, 2)
    rows[7, 1] = rows[12, 0] = torch.inf
    launch(train, rows, n=n)
    said = capfd.readouterr().err
    assert said.count("NaN or inf") == 1
    assert f"It came from {origin}." in said
    assert "The data of [7] is not finite" in said


def test_a_large_gradient_whose_sum_overflows_is_no_alarm(capfd):
    assert launch(train, torch.full((4, 2), 3e38), n=1) == [True]
    assert capfd.readouterr().err == ""


def test_overflow_is_routine_under_a_replicated_scaler(capfd):
    rows = torch.full((8, 2), 1e36)
    assert launch(lambda: train(rows, torch.amp.GradScaler("cpu")), n=2) == [True, True]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("change", ["one bit", "a swap", "two signs"])
def test_the_least_drift_is_caught_within_100_steps(change):
    def meddle(world, model, step):
        weight = model.weight.data
        if (world.rank, step) != (1, 0):
            return
        if change == "one bit":
            weight.view(torch.int32)[0, 0] ^= 1
        else:
            weight.copy_(weight.flip(1) if change == "a swap" else -weight)

    error = failure(lambda: train(torch.zeros(400, 2), meddle=meddle), n=2)
    assert isinstance(error, abreast.OutOfStep)
    assert "weight differs between ranks" in str(error)
