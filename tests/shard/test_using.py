"""What a script does with a sharded model besides training it, and its mistakes."""

import copy
import io

import pytest
import torch
from torch import nn

import abreast
from abreast import ConfigError
from harness import failure, launch
from tests.shard.cases import Layer, Net, Routed, joined, slices

ROWS = torch.randn(11, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def net(kind=Net):
    torch.manual_seed(0)
    return kind().double()


def repeat(model, times):
    x = ROWS[:2]
    for _ in range(times):
        x = model(x).repeat(1, 2)
    return x


def evaluate():
    world = abreast.init(seed=0)
    model = world.shard_model(net(Routed))
    with torch.no_grad():
        found = {
            "uneven batches": world.map(model, world.loader(ROWS, 5)),
            "items": world.map(lambda times: repeat(model, times), range(5)),
            "on main": world.on_main(repeat, model, 2),
            "on every rank": repeat(model, 3),
        }
    with pytest.raises(ZeroDivisionError):
        world.on_main(lambda: model(ROWS) + 1 / 0)

    # A batch in which one rank raises leaves no trace.
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(world.loader(ROWS, 11, micro_batch_size=2, steps=6)):
        try:
            with world.raise_together():
                for x in batch:
                    loss = model(x).square().mean()
                    if step == 4 and torch.equal(x, ROWS[2:4]):
                        raise MemoryError
                    loss.backward()
        except MemoryError:
            assert all(parameter.grad is None for parameter in model.parameters())
            continue
        optimizer.step()
        optimizer.zero_grad()
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    return found, slices(model), held


@pytest.mark.parametrize("n", [1, 3])
def test_ranks_may_run_the_model_any_number_of_times_and_skip_a_batch(n):
    results, model = launch(evaluate, n=n), net(Routed)

    expected = {
        "uneven batches": model(ROWS),
        "items": [repeat(model, times) for times in range(5)],
        "on main": repeat(model, 2),
        "on every rank": repeat(model, 3),
    }
    torch.testing.assert_close([found for found, *_ in results], [expected] * n, rtol=0, atol=1e-11)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        model(ROWS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    state = joined([theirs for _, theirs, _ in results])
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=1e-11)
    assert sum(held for *_, held in results) == sum(p.numel() for p in model.parameters())


def on_a_stream(folder, shards, steps):
    world = abreast.init(seed=0, bitwise=True)
    model = (world.shard_model if shards else world.replicate)(net())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    stream = abreast.ShardedStream(range(4), lambda shard: iter(ROWS + shard), buffer=5)
    loader = world.loader(stream, 7, micro_batch_size=2, shuffle=True, steps=9)
    state = {"model": model, "optimizer": optimizer, "train": loader}
    with world.checkpointer(folder, state, every=2) as saver:
        saver.restore()
        for batch in loader:
            for x in batch:
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step == steps:
                break
    return slices(model)


def test_a_sharded_stream_gives_the_bits_of_a_replica_across_a_resume(tmp_path):
    (expected,) = launch(on_a_stream, tmp_path / "unbroken", False, None, n=1)
    launch(on_a_stream, tmp_path / "run", True, 5, n=3)
    found = joined(launch(on_a_stream, tmp_path / "run", True, None, n=2))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_param_dtype_computes_in_it_and_keeps_the_slices_wide():
    def main():
        world = abreast.init(seed=0)
        model = world.shard_model(net().float(), param_dtype=torch.bfloat16)
        for x in next(iter(world.loader(ROWS.float(), 8))):
            (output := model(x)).float().square().mean().backward()
        return output.dtype, {name: p.grad.full_tensor() for name, p in model.named_parameters()}

    model = net().bfloat16()
    for x in ROWS[:8].float().bfloat16().split(4):
        model(x).float().square().mean().div(2).backward()
    expected = {name: p.grad.float() for name, p in model.named_parameters()}
    for dtype, gradients in launch(main, n=2):
        assert dtype == torch.bfloat16
        torch.testing.assert_close(gradients, expected, rtol=2**-7, atol=1e-6)


def make_mistakes(folder):
    world = abreast.init(seed=0, bitwise=True)

    def on_meta():
        with torch.device("meta"):
            return Net()

    def step(make):
        model = world.shard_model(net())
        for x in next(iter(world.loader(ROWS, 4, micro_batch_size=2))):
            model(x).mean().backward()
        make(model.parameters()).step()

    def penalise():
        model = world.shard_model(net())
        for _ in next(iter(world.loader(ROWS, 4, micro_batch_size=2))):
            model.layers[0].up.weight.square().sum().backward()

    sharded = world.shard_model(net())
    saver = world.checkpointer(folder / "run", {"model": sharded})
    mistakes = {
        "takes a module": lambda: world.shard_model(torch.ones(2)),
        "sharded already": lambda: world.shard_model(sharded),
        "replicated already": lambda: world.shard_model(world.replicate(net())),
        "finds no Conv1d": lambda: world.shard_model(net(), blocks=nn.Conv1d),
        "not in the model": lambda: world.shard_model(net(), blocks=Layer()),
        "takes a param_dtype": lambda: world.shard_model(net(), param_dtype="bf16"),
        "has no values for": lambda: world.shard_model(on_meta()),
        "left .* without values": lambda: world.shard_model(on_meta(), init=id),
        "cannot read weights=": lambda: world.shard_model(on_meta(), weights=folder),
        "fused kernel": lambda: step(lambda weights: torch.optim.AdamW(weights, fused=True)),
        "Adafactor fails": lambda: step(torch.optim.Adafactor),
        "sums over whole": lambda: step(lambda ws: torch.optim.Muon(w for w in ws if w.ndim == 2)),
        "outside its module": penalise,
        "max_norm of 0 or more": lambda: world.clip_grad_norm_(sharded.parameters(), -1),
        "a folder on a disk": lambda: world.export(sharded, "s3://bucket/model"),
        "only a slice of it": lambda: world.on_main(sharded.state_dict),
        "by torch.save, but": lambda: torch.save(
            {"model": copy.deepcopy(dict(sharded.state_dict()))}, io.BytesIO()
        ),
        "on every rank, outside": lambda: world.on_main(saver.save),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            mistake()


def test_each_mistake_gets_an_error_that_names_it(tmp_path):
    launch(make_mistakes, tmp_path, n=2)


def test_a_pass_that_one_rank_makes_by_itself_is_named():
    def main():
        world = abreast.init()
        model = world.shard_model(net())
        if world.rank == 1:
            model(ROWS)
        world.barrier()

    error = failure(main, n=2)
    assert isinstance(error, abreast.OutOfStep) and "a pass through a sharded model" in str(error)
