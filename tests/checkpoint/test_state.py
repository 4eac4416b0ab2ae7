"""What can be saved, and what a restore does with a checkpoint that does not fit."""

import threading
from argparse import Namespace
from collections import Counter, defaultdict, deque, namedtuple
from datetime import date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import Linear, Parameter
from torch.utils.data import SubsetRandomSampler, TensorDataset, random_split

import abreast
from abreast import CheckpointError, ConfigError
from abreast.checkpoint import layout
from abreast.checkpoint.staging import Stage
from harness import failure, launch
from tests.checkpoint.runs import (
    ROWS,
    bits,
    build,
    coin,
    fit,
    heard,
    loss,
    plain_weights,
    problem,
    step_on,
    visible,
)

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
        (np.array([None]), "this ndarray"),
        (Pair(1, 2), "this Pair"),
        (defaultdict(lambda: 1), "this defaultdict"),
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
    first = stage.prepare({"s": [weight, weight.detach()]}, copy=True).entries["s"]
    weight += 1
    assert first[0].tolist() == [1] * 4
    second = stage.prepare({"s": [weight, weight.detach()]}, copy=True).entries["s"]
    assert len({tensor.data_ptr() for tensor in first + second}) == 1
    assert second[0].tolist() == [2] * 4
    assert stage.prepare({"s": weight}, copy=False).entries["s"].data_ptr() == weight.data_ptr()


def test_training_goes_on_during_a_periodic_write_and_does_not_leak_into_it(tmp_path):
    def run():
        world, gate, write = abreast.init(), threading.Event(), layout.write
        layout.write = lambda *args, **kwargs: gate.wait(60) and write(*args, **kwargs)
        state, loader = {"w": torch.zeros(2), "steps": []}, world.loader(range(5), 1)
        world.checkpointer(tmp_path, {"state": state, "train": loader}, every=3)
        for _ in loader:
            state["w"] += 1
            state["steps"].append(loader.step)
        assert not list(tmp_path.glob("save-*"))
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
            saver = world.checkpointer(tmp_path, state)

            def everything(state=state):
                held = [t if isinstance(t, dict) else t.state_dict() for t in state.values()]
                return bits([held, torch.get_rng_state()])

            before = everything()
            with pytest.raises(CheckpointError, match="Nothing was changed") as raised:
                saver.restore()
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


def everyday_values():
    return {
        "out": Path("runs/a"),
        "args": Namespace(lr=0.1, data=[Path("x")], more=SimpleNamespace(on=date(2020, 1, 2))),
        "curve": np.arange(6.0).reshape(2, 3).T,
        "arrays": [np.array(["a", "bc"]), np.array(3), np.zeros((0, 2)), np.ones(2, ">i2,f4")],
        "scalars": {np.int8(1): np.float32(0.1), Path("key"): np.bool_(True)},
        "window": deque([1, Path("b")], 5),
        "lists": defaultdict(list, a=[timedelta(1, 2, 3), datetime(2020, 1, 2, 3), range(1, 9, 2)]),
        "sets": [{Path("c")}, frozenset([1]), (Path("d"), 2)],
    }


def test_everyday_values_come_back_as_such_and_plain_torch_still_reads_them(tmp_path):
    def run(log):
        saver = abreast.init().checkpointer(tmp_path, {"log": log})
        saver.restore() or saver.save()
        return repr(log)

    launch(run, everyday_values(), n=1)
    assert launch(run, {}, n=2) == [repr(everyday_values())] * 2
    assert launch(run, everyday_values(), n=1) == [repr(everyday_values())]
    plain = torch.load(tmp_path / "save-000001" / "log.pt", weights_only=True)
    assert (plain["out"], plain["args"]["lr"], plain["curve"].shape) == ("runs/a", 0.1, (3, 2))


def test_what_cannot_be_saved_is_refused_when_the_checkpointer_is_made(tmp_path):
    def run():
        optimizer = torch.optim.SGD([{"params": [Parameter(torch.ones(1))], "rule": lambda: 1}])
        for state in ({"log": {"lock": threading.Lock()}}, {"optimizer": optimizer}):
            with pytest.raises(CheckpointError, match=r"\['(lock|rule)'\] cannot be saved"):
                abreast.init().checkpointer(tmp_path / "a", state)

    launch(run, n=2)
    assert visible(tmp_path) == []


def test_nested_values_that_the_script_holds_are_filled_in_place(tmp_path):
    def run():
        ema, history, counts, seen = torch.zeros(2), [], np.zeros(2), set()
        scale, args = Parameter(torch.ones(())), Namespace(rate=0)
        extra = {"ema": ema, "history": history, "deep": ({"counts": counts}, [seen, scale], args)}
        saver = abreast.init().checkpointer(tmp_path, {"extra": extra})
        saver.restore()
        ema += 1
        history.append(len(history))
        counts += 2
        seen.add(len(seen))
        scale.data *= 2
        args.rate += 1
        saver.save()
        return ema.tolist(), history, counts.tolist(), seen, scale.item(), args.rate

    launch(run, n=1)
    assert launch(run, n=2) == [([2, 2], [0, 1], [4, 4], {0, 1}, 4, 2)] * 2


def test_values_that_are_one_object_at_the_start_do_not_overwrite_each_other(tmp_path):
    def run():
        model, zero, empty = Linear(1, 1, bias=False), torch.zeros(1), []
        log = {"best": model.state_dict(), "a": empty, "b": empty, "low": zero, "high": zero}
        saver = abreast.init().checkpointer(tmp_path, {"log": log, "model": model})
        if not saver.restore():
            log |= {"best": {"weight": torch.ones(1, 1)}, "a": [1], "b": [2], "high": zero + 5}
            model.weight.data.fill_(3)
            saver.save()
        tensors = model.weight, log["best"]["weight"], log["low"], log["high"]
        return [tensor.item() for tensor in tensors], log["a"], log["b"]

    assert launch(run, n=1) == launch(run, n=1) == [([3, 1, 0, 5], [1], [2])]


def test_a_rollback_clears_an_abandoned_gradient(tmp_path):
    def run():
        world, state = build(8)
        saver = world.checkpointer(tmp_path, state, every=4)
        for number, batch in enumerate(state["train"]):
            for x in batch:
                loss(state["model"], x).backward()
            if number == 5:
                saver.restore()
                continue
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        return state["model"].weight.detach()

    torch.testing.assert_close(launch(run, n=2), [plain_weights(8)] * 2, rtol=0, atol=1e-12)


SPLITS = {
    "random_split": lambda: {"dataset": random_split(range(99), [80, 19])[0]},
    "rows": lambda: {"dataset": TensorDataset(torch.arange(99)[np.random.permutation(99)[:80]])},
    "sampler": lambda: {"dataset": range(99), "sampler": SubsetRandomSampler(torch.randperm(80))},
}


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_that_another_seed_would_change_is_refused_with_the_seed(tmp_path, split):
    def run(seed=None, names=("train", "log")):
        torch.seed()  # As a new process does.
        world = abreast.init(seed=seed)
        state = {"train": world.loader(batch_size=4, **SPLITS[split]()), "log": {}}
        saver = world.checkpointer(tmp_path, {name: state[name] for name in names})
        return saver.restore() or (saver.save() and world.seed)

    (seed,) = launch(run, n=1)
    error = failure(run, n=2)
    assert isinstance(error, CheckpointError) and f"abreast.init(seed={seed})" in str(error)
    assert launch(run, seed, n=1) == launch(run, None, ["log"], n=1) == [True]


def test_another_seed_is_no_reason_to_refuse_the_same_data(tmp_path):
    def run():
        torch.seed()
        world = abreast.init()
        torch.manual_seed(1)
        loader = world.loader(batch_size=4, **SPLITS["random_split"]())
        saver = world.checkpointer(tmp_path, {"train": loader})
        return saver.restore() or not saver.save()

    assert launch(run, n=1) + launch(run, n=1) == [False, True]


def test_an_entry_that_is_added_later_is_saved_unless_it_missed_the_restore(tmp_path):
    def run():
        world, state = build(3)
        saver = world.checkpointer(tmp_path, state, every=2)
        state["log"] = {"runs": 0}
        world.on_main(saver.save, "start")
        saver.restore()
        state["log"]["runs"] += 1
        fit(state)
        state["late"] = {}
        with pytest.raises(ConfigError, match=r"state\['late'\] was added after `restore"):
            saver.save()
        return state["log"]["runs"]

    assert launch(run, n=2) + launch(run, n=1) == [1, 1, 2]


def test_each_rank_gets_back_the_values_that_were_its_own(tmp_path):
    def run():
        world, log = abreast.init(), {"total": torch.zeros(1), "file": None}
        saver = world.checkpointer(tmp_path, {"log": log, "common": {"a": 1}})
        with heard() as messages:
            if not saver.restore():
                log |= {
                    "total": torch.tensor([world.rank % 2.0]),
                    "file": Path(str(world.rank % 2)),
                }
                saver.save()
        return log["total"].item(), log["file"], messages

    expected = [(number, Path(str(number)), []) for number in (0, 1, 0)]
    assert launch(run, n=3) == launch(run, n=3) == expected
    (*values, (message,)), other = launch(run, n=2)
    assert (*values, []) == other == expected[0] and "each had their own ['log']" in message


def test_a_scheduler_and_a_meter_at_the_top_of_the_epoch_count_once(tmp_path):
    def epochs(first, batches, state, record):
        for _ in range(first, 2):
            state["schedule"].step()
            record(None)
            for batch in batches:
                step_on(state, batch)
                record(state["model"].weight.sum().item())
        return state["model"].weight.detach()

    def run():
        world, state = build()
        meter = state["meter"] = world.meter()
        state["schedule"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.5)
        world.checkpointer(tmp_path, state, every=8).restore()

        def record(value):
            meter.reset() if value is None else meter.add({"x": value}, 1 / world.size)

        return epochs(state["train"].epoch, state["train"], state, record), meter.mean()["x"]

    (model, optimizer), values = problem(), []
    state = {"model": model, "optimizer": optimizer}
    state["schedule"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with heard():
        weights = epochs(0, [[rows] for rows in ROWS.split(2)], state, values.append)
    for n in (2, 1):  # The second resumes at step 8.
        expected = weights, sum(values[-6:]) / 6
        torch.testing.assert_close(launch(run, n=n)[0], expected, rtol=0, atol=1e-12)
