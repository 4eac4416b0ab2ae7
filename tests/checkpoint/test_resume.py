"""A resumed run goes on from the very sample, and ends where it would have ended."""

import os
import random
import shutil
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch

import abreast
from harness import both_transports, failure, launch
from tests.checkpoint.runs import bits, coin, heard, stopped, train, unbroken, visible


def preempt_at(step, world, loader, saver):
    if loader.step == step and world.rank == world.size - 1:
        os.kill(os.getpid(), signal.SIGTERM)


def save_and_leave_at(step, world, loader, saver):
    if loader.step == step:
        saver.save()
        raise SystemExit(75)


# An epoch has three steps. Between them, these stop at each of the first eight.
@pytest.mark.parametrize(
    ("stop", "steps", "saved"),
    [
        *((save_and_leave_at, steps, steps) for steps in [(1, 2, 3), (4, 6, 8), (3, 5, 7)]),
        # A signal takes effect one step later, unless the epoch ends first.
        (preempt_at, (1, 3, 4), (2, 3, 5)),
        (preempt_at, (2, 5, 7), (3, 6, 8)),
    ],
)
def test_a_run_resumed_as_3_then_1_then_2_processes_ends_on_the_same_bits(
    tmp_path, stop, steps, saved
):
    for n, step, last in zip((2, 3, 1), steps, saved, strict=True):
        stopped(train, tmp_path, partial(stop, step), n=n)
        assert visible(tmp_path)[-1].endswith(f"-step-{last}")
    assert launch(train, tmp_path, n=2) == [unbroken()] * 2


def test_a_save_on_the_very_last_batch_resumes_the_end_of_the_epoch(tmp_path):
    stopped(train, tmp_path, partial(save_and_leave_at, 9), n=1)
    assert launch(train, tmp_path, n=2) == [unbroken()] * 2


def test_after_a_save_between_epochs_the_top_of_the_epoch_draws_for_the_first_time(tmp_path):
    def leave(epoch, saver):
        saver.save()
        raise SystemExit(75)

    stopped(partial(train, after_epoch=leave), tmp_path, n=2)
    assert launch(train, tmp_path, n=3) == [unbroken()] * 3


@both_transports
def test_every_periodic_save_resumes_to_the_same_bits(tmp_path, transport):
    def keep_a_copy(world, loader, saver):
        saver.wait()
        if world.is_main and loader.step in (3, 4, 7):
            shutil.copytree(saver.directory, tmp_path / "copies" / str(loader.step))

    run = partial(train, every=1)
    assert launch(run, tmp_path / "run", keep_a_copy, n=2, transport=transport)[0] == unbroken()
    assert visible(tmp_path / "run") == [f"save-00000{k}-step-{k}" for k in (6, 7, 8)]
    for copy in (tmp_path / "copies").iterdir():
        assert launch(run, copy, n=2, transport=transport) == [unbroken()] * 2
        # Had it saved again at the restored step, the serial numbers would run ahead.
        assert visible(copy) == visible(tmp_path / "run")


class Counted(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.loaded += 1
        return index


def test_resuming_at_sample_900_of_1000_loads_exactly_100(tmp_path, capfd):
    def run():
        world, dataset, seen = abreast.init(seed=0), Counted(), []
        loader = world.loader(dataset, 50, shuffle=True)
        saver = world.checkpointer(tmp_path, {"train": loader}, every=18)
        saver.restore()
        for batch in loader:
            seen += batch.indices
        return seen, dataset.loaded

    (whole, _), _ = launch(run, n=2)
    resumed = launch(run, n=3)
    assert sorted(whole) == list(range(1000))
    assert [seen for seen, _ in resumed] == [whole[900:]] * 3
    assert sum(loaded for _, loaded in resumed) == 100
    assert capfd.readouterr().err.count(f"abreast: resuming at step 18 from {tmp_path}") == 1


class Skipped(torch.utils.data.IterableDataset):
    made = 0

    def __iter__(self):
        for number in range(20):
            self.made += 1
            yield number + random.random()


class Bookmarked(torch.utils.data.IterableDataset):
    made = next = 0

    def __iter__(self):
        while self.next < 20:
            self.made, self.next = self.made + 1, self.next + 1
            yield self.next - 1 + random.random()

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("kind", "made"), [(Skipped, 20), (Bookmarked, 8)])
def test_a_stream_skips_ahead_or_uses_its_own_state(tmp_path, kind, made):
    def run():
        world, stream, seen = abreast.init(seed=0), kind(), []
        loader = world.loader(stream, 4, trust_state_dict=kind is Bookmarked)
        world.checkpointer(tmp_path, {"train": loader}, every=3).restore()
        for batch in loader:
            for piece in batch:
                seen += world.concat(piece).tolist()
        return seen, stream.made

    whole, _ = launch(run, n=2)[0]
    assert [int(sample) for sample in whole] == list(range(20))
    assert launch(run, n=3) == [(whole[12:], made)] * 3


def test_divided_batches_resume_at_the_same_count_and_refuse_another(tmp_path):
    def run():
        world = abreast.init()
        loader = world.batches([torch.tensor([10 * world.rank + k]) for k in range(5 - world.rank)])
        world.checkpointer(tmp_path, {"train": loader}, every=3).restore()
        return [int(piece) for batch in loader for piece in batch]

    assert launch(run, n=2) == [[0, 1, 2, 3, 4], [10, 11, 12, 13]]
    assert launch(run, n=2) == [[3, 4], [13]]
    error = failure(run, n=3)
    assert isinstance(error, abreast.CheckpointError)
    assert "with 2 processes, and cannot go on exactly with 3" in str(error)


def test_the_users_own_shuffling_loader_resumes_in_a_later_epoch(tmp_path):
    def run():
        world = abreast.init(seed=0)
        sampler = torch.utils.data.DistributedSampler(range(12))
        loader = world.batches(torch.utils.data.DataLoader(range(12), 2, sampler=sampler))
        world.checkpointer(tmp_path, {"train": loader}, every=4).restore()
        return [x.tolist() for _ in range(loader.epoch, 2) for batch in loader for x in batch]

    whole = launch(run, n=2)
    assert whole[0][:3] != whole[0][3:]
    assert launch(run, n=2) == [pieces[4:] for pieces in whole]


@pytest.mark.parametrize("stop", [3, 4, 5, 6], ids="{} steps".format)
@pytest.mark.parametrize("periodic", [True, False])
def test_a_sampler_with_its_own_generator_goes_on_as_in_plain_pytorch(tmp_path, stop, periodic):
    def sampler():
        generator = torch.Generator().manual_seed(5)
        return torch.utils.data.RandomSampler(range(12), generator=generator)

    def run(last):
        world, seen = abreast.init(), []
        loader = world.loader(range(12), 4, sampler=sampler())
        next(iter(loader))
        saver = world.checkpointer(tmp_path, {"train": loader}, every=stop if periodic else None)
        saver.restore()
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append(batch.indices)
                list(batch)
                if loader.step == last and (periodic or last % 3):  # Else let the epoch end.
                    break
            if loader.step == last:
                break
        saver.wait() if periodic else saver.save()
        return seen

    plain = torch.utils.data.DataLoader(range(12), 4, sampler=sampler())
    expected = [indices.tolist() for _ in range(3) for indices in plain]
    assert launch(run, stop + periodic, n=2)[0][:stop] == expected[:stop]
    assert launch(run, None, n=3) == [expected[stop:]] * 3


@pytest.mark.parametrize("stop", [3, 4])
@pytest.mark.parametrize("kind", ["dense", "sparse", "sharded"])
def test_a_gradient_is_saved_while_it_waits_for_its_step(tmp_path, kind, stop):
    def build():
        model = torch.nn.Embedding.from_pretrained(
            torch.ones(12, 2), False, sparse=kind == "sparse"
        )
        return model, torch.optim.SGD(model.parameters(), lr=0.5)

    def run(last):
        world, (model, optimizer) = abreast.init(), build()
        world.replicate(model)
        if kind == "sharded":
            world.shard_optimizer(optimizer)
        loader = world.loader(range(12), 2)
        state = {"model": model, "optimizer": optimizer, "train": loader}
        saver = world.checkpointer(tmp_path, state)
        saver.restore()
        saver.save()
        saver.restore()
        for batch in loader:
            if loader.step % 2 == 0:
                optimizer.zero_grad()
            for x in batch:
                model(x).square().mean().backward()
            if loader.step % 2 == 0:
                optimizer.step()
            if loader.step == last:
                break
        return saver.save(), model.weight.detach()

    model, optimizer = build()
    for batches in torch.arange(12).view(3, 2, 2):
        optimizer.zero_grad()
        for x in batches:
            model(x).square().mean().backward()
        optimizer.step()
    folder, _ = launch(run, stop, n=2)[0]
    assert bool(torch.load(folder / "_abreast.pt")["gradients"]) == bool(stop % 2)
    for _, weight in launch(run, None, n=2):
        assert torch.equal(weight, model.weight)


@pytest.mark.parametrize("every", [3, 4])
def test_zipped_loaders_resume_together_also_on_an_epochs_edge(tmp_path, every):
    def run():
        world = abreast.init(seed=0)
        short, long = (world.loader(range(size), 2, shuffle=True) for size in (6, 10))
        world.checkpointer(tmp_path, {"short": short, "long": long}, every=every).restore()
        seen = []
        for _ in range(short.epoch, 2):
            for a, b in zip(short, long, strict=False):
                list(a), list(b)
                seen.append((a.indices, b.indices))
        return seen

    whole = launch(run, n=2)[0]
    assert len(whole) == 6 and launch(run, n=1) == [whole[every:]]


def test_a_second_loader_keeps_its_place_only_if_the_run_broke_off_in_it(tmp_path):
    def run():
        world = abreast.init()
        first, second = world.loader(range(2), 2), world.loader(range(6), 2)
        saver = world.checkpointer(tmp_path, {"first": first, "second": second})
        for a, b in zip(first, second, strict=False):
            list(a), list(b)
        zipped = saver.save()
        for batch in second:
            list(batch)
            break
        states = [torch.load(folder / "second.pt") for folder in (zipped, saver.save())]
        return [(state["epoch"], state["position"]) for state in states]

    assert launch(run, n=1) == [[(1, 0), (1, 2)]]


def test_a_sampler_that_has_gained_a_generator_is_refused():
    def run():
        world = abreast.init()
        sampler = torch.utils.data.RandomSampler(range(4), generator=torch.Generator())
        without = world.loader(range(4), 2, sampler=range(4)).state_dict()
        with pytest.raises(abreast.ConfigError, match="another number of random generators"):
            world.loader(range(4), 2, sampler=sampler).load_state_dict(without)

    launch(run, n=1)


def test_a_run_of_a_number_of_steps_resumes_on_an_epochs_edge_and_can_be_made_longer(tmp_path):
    def run(folder, steps):
        world = abreast.init(seed=0)
        loader, log = world.loader(range(6), 2, shuffle=True, steps=steps), {"seen": []}
        saver = world.checkpointer(folder, {"train": loader, "log": log})
        saver.restore()
        for batch in loader:
            log["seen"].append((batch.indices, coin()))
        saver.save()
        return log["seen"]

    for steps in (3, 4, 4):
        launch(run, tmp_path / "a", steps, n=1)
    assert launch(run, tmp_path / "a", 8, n=2) == launch(run, tmp_path / "b", 8, n=1) * 2


def test_ranks_that_the_user_seeded_apart_get_their_own_numbers_back(tmp_path):
    def run(saving):
        world = abreast.init()
        saver = world.checkpointer(tmp_path, {})
        if saving:
            torch.manual_seed(world.rank)
            saver.save()
        with heard() as messages:
            saving or saver.restore()
        return coin(), messages

    first = launch(run, True, n=2)
    assert first[0] != first[1]
    assert launch(run, False, n=2) == first
    assert "2 ranks each had random numbers of their own" in launch(run, False, n=3)[0][1][0]


def test_a_rollback_in_mid_epoch_repeats_the_same_batches_and_coins(tmp_path):
    def run():
        world, seen = abreast.init(), []
        loader = world.loader(range(12), 2, shuffle=True)
        saver = world.checkpointer(tmp_path, {"train": loader}, every=2)
        for batch in loader:
            seen.append((batch.indices, coin()))
            if len(seen) == 4:
                assert saver.restore()
                coin()
        return seen

    seen = launch(run, n=2)[0]
    assert len(seen) == 8
    assert seen[4:6] == seen[2:4]


def test_time_is_rank_0s_and_other_loaders_cause_no_save(tmp_path):
    def run():
        world = abreast.init()
        loader = world.loader(range(4), 2)
        saver = world.checkpointer(tmp_path, {"train": loader}, every=timedelta(seconds=0.05))
        for _ in loader:
            time.sleep(0.1)
            list(world.loader(range(4), 2))
        saver.wait()
        hourly = world.checkpointer(tmp_path, {"train": loader}, every=timedelta(hours=1))
        list(loader)
        hourly.wait()

    launch(run, n=2)
    assert visible(tmp_path) == ["save-000001-step-1"]


def test_a_loader_that_runs_alone_on_main_causes_no_save(tmp_path):
    def run():
        world = abreast.init()
        loader = world.loader(range(8), 2)
        world.checkpointer(tmp_path, {"train": loader}, every=1)
        return world.on_main(lambda: len(list(loader)))

    assert launch(run, n=2) == [4, 4]
    assert visible(tmp_path) == []


@both_transports
def test_only_rank_0_needs_to_see_the_directory(tmp_path, transport):
    def run(saving):
        world = abreast.init(seed=int(saving))
        # More than one chunk, with the last a short one.
        big = torch.randn(5_000_001)
        state = {"big": big, "tied": big, "odd": torch.randn(2, 3).t(), "none": torch.empty(0, 2)}
        state |= {"flag": torch.rand(3) > 0.5, "scalar": torch.randn(()).half()}
        saver = world.checkpointer(
            tmp_path if world.is_main else "/nowhere/to/be/seen", {"s": state}
        )
        saver.save() if saving else saver.restore()
        assert state["big"].data_ptr() == state["tied"].data_ptr()
        assert state["odd"].stride() == (1, 3)
        return bits({**state, "big": state["big"][::1000], "tied": state["tied"].double().sum()})

    saved = launch(run, True, n=2, transport=transport)[0]
    assert launch(run, False, n=3, transport=transport) == [saved] * 3
    assert not os.path.exists("/nowhere")


def test_state_dict_may_be_a_collective(tmp_path):
    class Sharded:
        def state_dict(self):
            return {"whole": abreast.init().gather(abreast.init().rank)}

        def load_state_dict(self, state):
            self.whole = state["whole"]

    def run():
        saver = abreast.init().checkpointer(tmp_path, {"sharded": (sharded := Sharded())})
        saver.save()
        saver.restore()
        return sharded.whole

    assert launch(run, n=3) == [[0, 1, 2]] * 3
