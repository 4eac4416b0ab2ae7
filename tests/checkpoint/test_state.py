"""What can be saved, and what a restore does with a checkpoint that does not fit."""

import threading
from collections import Counter, defaultdict, namedtuple
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch.nn import Linear, Parameter

import abreast
from abreast import CheckpointError, ConfigError
from abreast.checkpoint import layout
from abreast.checkpoint.staging import Stage
from harness import failure, launch
from tests.checkpoint.runs import bits, coin, heard, visible

Pair = namedtuple("Pair", "a b")


def test_plain_torch_reads_each_entry_and_numpy_scalars_are_converted(tmp_path):
    def run():
        model = torch.nn.BatchNorm1d(2)
        log = defaultdict(list, {"best": np.float32(0.5), np.int64(3): [np.bool_(True), None]})
        log |= {"rare": [Counter(a=2), {1, 2}, b"x", 1j, torch.float16, torch.Size([2])]}
        log |= {"sparse": torch.eye(2).to_sparse(), "row": torch.ones(10**6, 2)[0]}
        return abreast.init().checkpointer(tmp_path, {"model": model, "log": log}).save()

    folder = launch(run, n=1)[0]
    assert visible(folder) == ["_abreast.pt", "log.pt", "manifest.json", "model.pt"]
    model, log = (torch.load(folder / f"{k}.pt", weights_only=True) for k in ("model", "log"))
    assert bits(model) == bits(torch.nn.BatchNorm1d(2).state_dict())
    assert model._metadata == {"": {"version": 2}}
    assert (type(log["best"]), log["best"], log[3]) == (float, 0.5, [True, None])
    assert log["rare"] == [Counter(a=2), {1, 2}, b"x", 1j, torch.float16, torch.Size([2])]
    assert log["sparse"].to_dense().equal(torch.eye(2))
    assert (folder / "log.pt").stat().st_size < 10_000, "a view must not drag its base along"


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.ones(2), "torch.from_numpy"),
        (Pair(1, 2), "this Pair"),
        (defaultdict(list), "this defaultdict"),
        (threading.Lock(), "this lock"),
        (Linear(1, 1), "a name of its own"),
        (2**4000, "this int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_be_read_back_is_refused_with_its_path(value, words):
    with pytest.raises(CheckpointError, match=r"log\['a'\]\[1\] cannot be saved") as raised:
        Stage().prepare({"log": {"a": [0, value]}}, copy=True)
    assert words in str(raised.value)


def test_a_refusal_reaches_every_rank_and_writes_nothing(tmp_path):
    def run():
        log = {}
        log["log"] = log
        with pytest.raises(CheckpointError, match="log cannot be saved: it contains itself"):
            abreast.init().checkpointer(tmp_path, {"log": log}).save()

    launch(run, n=2)
    assert visible(tmp_path) == []


def test_the_stage_holds_one_copy_and_uses_it_again():
    stage, weight = Stage(), torch.ones(4)
    first = stage.prepare({"s": [weight, weight.detach()]}, copy=True)["s"]
    weight += 1
    assert first[0].tolist() == [1] * 4
    second = stage.prepare({"s": [weight, weight.detach()]}, copy=True)["s"]
    assert len({tensor.data_ptr() for tensor in first + second}) == 1
    assert second[0].tolist() == [2] * 4
    assert stage.prepare({"s": weight}, copy=False)["s"].data_ptr() == weight.data_ptr()


def test_training_goes_on_during_a_periodic_write_and_does_not_leak_into_it(tmp_path):
    def run():
        world, gate, write = abreast.init(), threading.Event(), layout.write
        layout.write = lambda *args, **kwargs: gate.wait(60) and write(*args, **kwargs)
        state, loader = {"w": torch.zeros(2), "steps": []}, world.loader(range(5), 1)
        world.checkpointer(tmp_path, {"state": state, "train": loader}, every=3)
        for _ in loader:
            state["w"] += 1
            state["steps"].append(loader.step)
        assert visible(tmp_path) == []
        threading.Timer(0.2, gate.set).start()  # The run must wait for it at exit.

    launch(run, n=1)
    saved = torch.load(tmp_path / "save-000001-step-3" / "state.pt", weights_only=True)
    assert (saved["w"].tolist(), saved["steps"]) == ([3, 3], [0, 1, 2])


def test_a_dict_is_updated_in_place_and_its_parameters_stay_the_same_objects(tmp_path):
    def run():
        scale = Parameter(torch.ones(2))
        log = {"scale": scale, "best": 1}
        saver = abreast.init().checkpointer(tmp_path, {"log": log})
        assert saver.restore() is False
        saver.save()
        scale.data += 1
        log.update(best=2, added=3)
        assert saver.restore() is True
        assert log.pop("scale") is scale
        return log, scale.tolist()

    assert launch(run, n=2) == [({"best": 1, "added": 3}, [1, 1])] * 2


def test_a_restore_that_does_not_fit_names_the_difference_and_changes_nothing(tmp_path):
    def run():
        world = abreast.init()

        def things(**others):
            model = Linear(3, 2)
            state = {"log": {"coin": coin()}, "model": model, "train": world.loader(range(10), 4)}
            return {**state, "optimizer": torch.optim.Adam(model.parameters()), **others}

        world.checkpointer(tmp_path, things()).save()
        wider = Linear(4, 2) if world.rank == 1 else Linear(3, 2)
        misfits = {
            "has no entry for ['ema']": {"ema": Linear(1, 1)},
            "the state of rank 1 at test_state.py": {"model": wider},
            "model: 'weight' was saved with shape (2, 3), but has (2, 4)": {"model": Linear(4, 2)},
            "model: 'bias' is only in the checkpoint": {"model": Linear(3, 2, bias=False)},
            "model: '0.bias' is not in the": {"model": torch.nn.Sequential(Linear(3, 2))},
            "saved with dataset length 10, but has 11": {"train": world.loader(range(11), 4)},
            "optimizer: parameter 0 of group 0 was saved with shape (2, 3), but has (2, 4)": {
                "optimizer": torch.optim.Adam(Linear(4, 2).parameters())
            },
            "saved with groups of [2] parameters, but has [1]": {
                "optimizer": torch.optim.Adam([Parameter(torch.ones(1))])
            },
            "saved from Adam, but is SGD": {
                "optimizer": torch.optim.SGD(Linear(3, 2).parameters())
            },
        }
        for words, others in misfits.items():
            state = things(**others)

            def everything(state=state):
                held = [t if isinstance(t, dict) else t.state_dict() for t in state.values()]
                return bits([held, torch.get_rng_state()])

            before = everything()
            with pytest.raises(CheckpointError, match="Nothing was changed") as raised:
                world.checkpointer(tmp_path, state).restore()
            assert words in str(raised.value)
            assert everything() == before

    launch(run, n=2)


def test_an_optimizer_may_list_its_parameters_in_another_order_in_each_run_and_rank(tmp_path):
    def start(order):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).double()
        named = list(model.named_parameters())
        groups = [{"params": [named[number] for number in numbers]} for numbers in order]
        return model, torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    def train(model, optimizer, batches):
        for step, batch in batches:
            for x in batch:
                model(x).square().mean().backward()
            if step % 2:  # So that a gradient waits for its step in the checkpoint.
                optimizer.step()
                optimizer.zero_grad()
        return dict(model.state_dict())

    def main(orders, steps):
        world = abreast.init()
        model, optimizer = start(orders[world.rank])
        loader = world.loader(rows, 2, steps=steps)
        state = {"model": world.replicate(model), "optimizer": optimizer, "train": loader}
        saver = world.checkpointer(tmp_path, state)
        saver.restore()
        weights = train(model, optimizer, enumerate(loader, loader.step))
        saver.save()
        return weights, optimizer.param_groups[0]["param_names"][0]

    rows = torch.arange(12.0).view(6, 2).double() / 10
    launch(main, [[[0, 1, 2], [3]]], 3, n=1)
    found = launch(main, [[[2, 0, 1], [3]], [[1, 2, 0], [3]]], 6, n=2)

    expected = train(*start([range(4)]), enumerate([[x] for x in rows.split(2)] * 2))
    assert [name for _, name in found] == ["1.weight", "0.bias"]
    torch.testing.assert_close([w for w, _ in found], [expected] * 2, rtol=0, atol=1e-12)


def test_part_of_a_checkpoint_restores_into_a_lazy_module(tmp_path):
    def run():
        world, model, lazy = abreast.init(), Linear(3, 2), torch.nn.LazyLinear(2)
        world.checkpointer(tmp_path, {"model": model, "log": {}}).save("best")
        world.checkpointer(tmp_path, {"model": lazy}).restore("best")
        return lazy.weight.equal(model.weight)

    assert launch(run, n=2) == [True, True]


def test_after_a_load_that_raised_on_one_rank_the_run_neither_trains_nor_saves(tmp_path):
    class Fussy:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if abreast.init().rank == 1:
                raise KeyError("decay")

    def run():
        world = abreast.init()
        loader = world.loader(range(4), 2)
        saver = world.checkpointer(tmp_path, {"train": loader, "ema": Fussy()})
        saver.save()
        for attempt in (saver.restore, saver.save, lambda: list(loader)):
            with pytest.raises(CheckpointError, match="on rank 1, ema raised KeyError: 'decay'"):
                attempt()

    launch(run, n=2)
    assert len(visible(tmp_path)) == 1


def test_mistakes_are_named(tmp_path):
    def run():
        world, model = abreast.init(), Linear(1, 1)
        loader = world.loader(range(4), 2)
        for words, state, options in [
            ("must map names to things, not be a Linear", model, {}),
            ("'epoch'] is of type int, which cannot be restored in place", {"epoch": 0}, {}),
            ("Pass that object itself", {"model": model.state_dict()}, {}),
            ("'a/b' cannot name an entry", {"a/b": model}, {}),
            ("'_abreast' cannot name an entry", {"_abreast": model}, {}),
            ("counts the steps of the loader", {"model": model}, {"every": 5}),
            ("1 or more, not 0.5", {"train": loader}, {"every": 0.5}),
            ("a time above 0", {}, {"every": timedelta(0)}),
            ("keep must be a whole number, 1 or more", {}, {"keep": 0}),
        ]:
            with pytest.raises(ConfigError, match=words):
                world.checkpointer(tmp_path, state, **options)
        with pytest.raises(ConfigError, match="directory must be a path"):
            world.checkpointer("", {})
        saver = world.checkpointer(tmp_path, {"model": model})
        for name in ("../out", "/tmp/out", "a/b", "..", ".", "", "a\0", "a\n", 5, "x" * 201):
            for call in (saver.save, saver.restore):
                with pytest.raises(ConfigError, match="cannot name a checkpoint"):
                    call(name)
        with pytest.raises(ConfigError, match="that unnamed checkpoints get"):
            saver.save("save-000007")
        with pytest.raises(ConfigError, match="would change rank 0 alone"):
            world.on_main(saver.restore)
        with heard() as messages:
            assert saver.restore("bset") is False
        assert "no checkpoint named 'bset'" in messages[0]
        for batch in loader:
            for _ in batch:
                with pytest.raises(ConfigError, match=r"saver.save\(\) at .* is inside `for"):
                    saver.save()
        saver.close()
        with pytest.raises(ConfigError, match="comes after `close"):
            saver.save()

    launch(run, n=1)
    assert visible(tmp_path) == []


def test_a_save_on_rank_0_alone_is_out_of_step(tmp_path):
    def run():
        world = abreast.init()
        saver = world.checkpointer(tmp_path, {})
        if world.is_main:
            saver.save()
        world.barrier()

    error = failure(run, n=2)
    assert isinstance(error, abreast.OutOfStep)
    assert "saver.save()" in str(error)


def test_a_grace_that_is_no_time_is_refused(tmp_path):
    error = failure(
        lambda: abreast.init().checkpointer(tmp_path, {}), n=1, env={"ABREAST_GRACE": "soon"}
    )
    assert "ABREAST_GRACE='soon' is not a number of seconds" in str(error)
