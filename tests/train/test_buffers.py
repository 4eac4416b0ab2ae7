"""Buffers that change in the loop end as in one process, or are refused with the fix."""

import warnings

import pytest
import torch
from torch import nn

import abreast
from harness import launch

ROWS = torch.tensor([0.0, 1, 50, 100, 7, 3, 20], dtype=torch.float64)[:, None, None] + torch.arange(
    3
)


class Keeps(nn.Module):
    def __init__(self, update, start=0.0, persistent=True):
        super().__init__()
        self.register_buffer("kept", None if start is None else torch.tensor(start), persistent)
        self.update = update

    def forward(self, x):
        self.update(self, x)


def assign(value):
    return lambda self, x: setattr(self, "kept", value(self.kept, x))


def fill_cache(self, x):
    if getattr(self, "length", None) != len(x):
        with torch.inference_mode():
            self.kept, self.length = torch.linspace(0, 1, len(x)), len(x)
    assert len(self.kept) == len(x)


def models(micro):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.ao.quantization import observer

        found = {
            "instance norm": nn.InstanceNorm1d(1, track_running_stats=True).double(),
            "observer": observer.MinMaxObserver(),
            "by channel": observer.PerChannelMinMaxObserver(ch_axis=2),
        }
        if not micro:
            found["moving"] = observer.MovingAverageMinMaxObserver(0.25)
    return found | {
        "passes": Keeps(lambda self, x: self.kept.add_(1), 0),
        "passes, replaced": Keeps(assign(lambda kept, x: kept + 10), 0),
        "samples": Keeps(lambda self, x: self.kept.add_(len(x)), 0),
        "flag": Keeps(lambda self, x: self.kept.fill_(1), 0),
        "lazy": Keeps(assign(lambda kept, x: torch.ones(3) if kept is None else kept), None),
    }


def run(world, model, batch_size=4, micro=None, rows=ROWS, **options):
    world.replicate(model, **options)
    for batch in world.loader(rows, batch_size, micro_batch_size=micro):
        for x in batch:
            model(x)
    return model.state_dict()


@pytest.mark.parametrize(
    ("n", "batch_size", "micro"), [(2, 4, None), (3, 5, None), (2, 4, 2), (3, 5, 1)]
)
def test_these_need_no_flag(n, batch_size, micro):
    def main():
        world = abreast.init()
        warnings.simplefilter("error", abreast.AbreastWarning)
        for persistent in (True, False):
            run(
                world, Keeps(fill_cache, None, persistent), batch_size, micro, torch.cat([ROWS] * 2)
            )
        return {name: run(world, model, batch_size, micro) for name, model in models(micro).items()}

    expected = {}
    for name, model in models(micro).items():
        for batch in ROWS.split(batch_size):
            for x in batch.split(micro or batch_size):
                model(x)
        expected[name] = model.state_dict()
    torch.testing.assert_close(launch(main, n=n), [expected] * n, rtol=1e-12, atol=0)


def test_one_that_follows_the_data_is_refused_with_the_ways_to_combine_it():
    def main():
        world, found = abreast.init(), {}
        greatest = assign(lambda kept, x: torch.maximum(kept, x[..., 0].max().float()))
        for model, micro in [
            (Keeps(greatest), None),
            (Keeps(lambda self, x: self.kept.lerp_(x.mean((0, 1)).float(), 0.1), [0.0] * 3), None),
            (Keeps(assign(lambda kept, x: x.clone()), None), None),  # A recurrent state.
            (Keeps(lambda self, x: self.kept.mul_(0.9), 1.0), 2),
        ]:
            before = model.kept if model.kept is None else model.kept.clone()
            with pytest.raises(
                abreast.ConfigError, match=r'buffers={"0.kept": "mean"}(.|\n)*world.sum'
            ):
                run(world, nn.Sequential(model), micro=micro, rows=torch.cat([ROWS[:4]] * 2))
            assert micro or model.kept is before or torch.equal(model.kept, before)
        for rule in ("first", "mean", "min", "max", "local"):
            state = run(world, Keeps(greatest), 3, rows=ROWS[1:4], buffers={"ke*": rule})
            found[rule] = state["kept"].item()
        summed = Keeps(lambda self, x: self.kept.add_(world.sum(x[..., 0].sum().float())))
        return found, run(world, summed, 3)["kept"].item()

    common = {"first": 50, "mean": pytest.approx(200 / 3), "min": 50, "max": 100}
    assert launch(main, n=2) == [({**common, "local": own}, 181) for own in (50, 100)]


def test_a_rule_that_cannot_be_is_named():
    def main():
        world = abreast.init(bitwise=True)
        for buffers, words in [
            ("average", "takes one of"),
            ({"kep": "max"}, r"names 'kep'.*\['kept'\]"),
            ("mean", "cannot be bitwise"),
        ]:
            with pytest.raises(abreast.ConfigError, match=words):
                world.replicate(Keeps(None), buffers=buffers)

    launch(main, n=1)
