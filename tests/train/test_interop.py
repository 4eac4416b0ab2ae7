"""The loader, meter, collectives and watchdog beside a model under DDP or FSDP2."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import abreast
from harness import launch

both_wrappers = pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    return model, torch.randn(13, 4, dtype=torch.float64)


def loss_of(model, rows):
    return (model(rows[:, :3]) - rows[:, 3:]).square().mean()


def wrap(model, wrapper):
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model[0].weight.device.type, (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, loader, meter):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        for rows in batch:
            loss = loss_of(model, rows)
            loss.backward()
            meter.add({"loss": loss})
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return [getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters()]


@both_wrappers
def test_even_batches_train_as_in_one_process_and_uneven_ones_raise_on_every_rank(wrapper):
    model, rows = problem()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in rows[:12].split(4):
        losses.append(loss_of(model, batch))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()

    def main():
        world = abreast.init()
        model, rows = problem()
        model, meter, errors = wrap(model, wrapper), world.meter(), []
        for loader in (
            world.loader(rows, 6, micro_batch_size=2),
            world.loader(rows, 4),  # Three even batches, and then one sample.
            world.batches([rows] * (1 + world.rank), accumulate=2),
            world.batches([rows] * world.rank),
        ):
            with pytest.raises(abreast.ConfigError) as raised:
                train(model, loader, meter)
            errors.append(str(raised.value))
        return weights(model), meter.mean()["loss"], world.gather(errors)

    for learnt, mean_loss, (errors, those_of_rank_1) in launch(main, n=2):
        torch.testing.assert_close(learnt, weights(model), rtol=0, atol=1e-12)
        assert float(mean_loss) == pytest.approx(sum(losses).item() / 3, abs=1e-12)
        assert errors == those_of_rank_1
        assert all(f"under {wrapper}" in error and "test_interop.py:" in error for error in errors)
        micro, last, *divided = errors
        assert "3 micro-batches for 2 ranks" in micro and "a multiple of 4" in micro
        assert "(step 3)" in last and "drop_last=True" in last
        assert all("the same number of items" in error for error in divided)


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_interop_ddp_a_weight_gives_the_sum_over_the_batch_and_a_count_is_refused(micro_batch_size):
    model, rows = problem()
    (loss_of(model, rows[:11]) * 11 / 7).backward()

    def main():
        world = abreast.init()
        model, rows = problem()
        model = wrap(model, "DDP")
        (batch,) = world.loader(rows[:11], 11, micro_batch_size=micro_batch_size)
        for piece in batch:
            world.backward(loss_of(model, piece) * len(piece), weight=1 / 7)
        with pytest.raises(abreast.ConfigError, match="no model is replicated"):
            world.backward(loss_of(model.module, rows), count=13)
        with pytest.raises(abreast.ConfigError, match="no model is replicated"):
            for piece in batch:
                world.backward(loss_of(model.module, piece), count=len(piece))
        return [p.grad for p in model.parameters()]

    for gradients in launch(main, n=2):
        expected = [p.grad for p in model.parameters()]
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-12)


def test_an_uneven_batch_is_refused_only_while_a_model_would_wait():
    def main():
        world = abreast.init()
        model, rows = problem()
        plain, meter = world.replicate(problem()[0]), world.meter()
        train(plain, world.loader(rows, 4), meter)
        model = wrap(model, "DDP")
        with torch.no_grad():
            for batch in world.loader(rows, 4):
                for piece in batch:
                    meter.add({"evaluated": loss_of(model, piece)})
        with pytest.raises(abreast.ConfigError, match="unequal numbers of pieces"):
            train(model, world.loader(rows, 4), meter)
        del model
        train(plain, world.loader(rows, 4), meter)
        return float(meter.mean()["evaluated"])

    assert launch(main, n=2) == pytest.approx([loss_of(*problem()).item()] * 2, abs=1e-12)


@both_wrappers
def test_the_watchdog_names_a_rank_for_which_the_wrapper_waits(wrapper, capfd):
    def main():
        world = abreast.init(timeout=1000)
        model, rows = problem()
        model = wrap(model, wrapper)
        for batch in world.loader(rows[:4], 4):
            for piece in batch:
                loss = loss_of(model, piece)
                abreast.session.connect().watchdog.timeout = 2
                time.sleep(4 * world.rank)
                loss.backward()
                abreast.session.connect().watchdog.timeout = 1000

    launch(main, n=2)
    report = capfd.readouterr().err
    assert report.count("rank 0 is waiting for rank 1") == 1
    assert "time.sleep(4 * world.rank)" in report


def test_many_short_waits_in_torch_are_no_standstill(capfd):
    def main():
        world = abreast.init(timeout=1000)
        abreast.session.connect().watchdog.timeout = 2
        for _ in range(20):
            time.sleep(0.1 * world.rank)
            dist.barrier()

    launch(main, n=2)
    assert "nothing has moved" not in capfd.readouterr().err
