"""However a script uses its loaders, a resumed run sees the unbroken run's samples and numbers."""

import random
import shutil
from functools import partial
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

import abreast
from harness import launch


def noise(_=None):
    return torch.rand((), dtype=torch.float64).item()


class Run:
    """One start of a script. `log` is saved, and takes all that training sees."""

    def __init__(self, folder, make_loader, every):
        torch.manual_seed(0)
        self.world = world = abreast.init()
        self.model = world.replicate(torch.nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        made = make_loader(world)
        self.train, extra = made if isinstance(made, tuple) else (made, {})
        self._kept = {"log": []}
        state = {"model": self.model, "optimizer": self.optimizer, "train": self.train, **extra}
        state["kept"] = self._kept
        self.saver = world.checkpointer(folder, state, every=every, keep=None)
        self.saver.restore()

    @property
    def log(self):
        return self._kept["log"]

    def step(self, batch, *more):
        own = []
        for x in batch:
            own += [(int(sample), noise()) for sample in x]
            self.model(torch.ones(1)).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.log.append((self.world.concat(own), noise(), *more))


def resumed_from_every_save(folder, script, make_loader, every=None):
    """Return the unbroken run's log, having seen a run from each checkpoint end on the same."""

    def finish(directory):
        run = Run(directory, make_loader, every)
        with run.saver:
            script(run)
        return run.log

    def only(save):
        return shutil.copytree(save, folder / f"from-{save.name}" / save.name).parent

    world, whole = abreast.init(), finish(folder / "whole")
    saves = world.on_main(lambda: sorted((folder / "whole").glob("save-*")))
    assert saves, script
    for save in saves:
        assert finish(world.on_main(only, save)) == whole, (script, make_loader, save.name)
    return whole


def samples_of(log):
    return [sample for rows, *_ in log for sample, _ in rows]


def shuffled(world):
    return world.loader(torch.arange(24), 4, shuffle=True)


def epochs(run, *, save=False, at_top=lambda run: None, at_end=lambda run: None, count=4):
    for _ in range(run.train.epoch, count):
        made_at_top = at_top(run)
        for batch in run.train:
            run.step(batch, made_at_top)
        at_end(run)
        if save:
            run.saver.save()


def looks_first(run, **options):
    for batch in run.train:
        assert all(len(x) for x in batch)
        break
    assert len(next(iter(run.train)).indices) == 4
    epochs(run, **options)


def holds_an_iterator(run, **options):
    held = iter(run.train)
    assert list(next(held))
    epochs(run, at_end=lambda run: list(next(held)), **options)


def score(run):
    assert sum(len(batch.indices) for batch in run.train if list(batch)) == 24


def scores_after_its_save(run):
    epochs(run, at_end=lambda run: (run.saver.save(), score(run)))


def saves_on_the_last_batch_and_peeks(run):
    assert len(next(iter(run.train)).indices) == 4
    for _ in range(run.train.epoch, 4):
        for batch in run.train:
            run.step(batch)
            if run.train.step % 6 == 0:
                run.saver.save()


def skips_the_last_batch(run):
    for _ in range(run.train.epoch, 4):
        for batch in run.train:
            if run.train.step % 6 != 5:
                run.step(batch)
        run.saver.save()


def breaks_and_saves(run):
    for _ in range(run.train.epoch, 4):
        for number, batch in enumerate(run.train):
            run.step(batch)
            if number == 1:
                break
        run.saver.save()


def takes_four_at_a_time(run):
    for _ in range(run.train.epoch, 4):
        batches = iter(run.train)
        while group := list(islice(batches, 4)):
            for batch in group:
                run.step(batch)


def keeps_one_ahead(run):
    batches = chain.from_iterable(run.train for _ in range(run.train.epoch, 4))
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        run.step(batch)
        batch = following


def zips_it_with_itself(run):
    for _ in range(run.train.epoch, 4):
        for batch, other in zip(run.train, run.train, strict=True):
            assert batch.indices != other.indices
            run.step(batch, other.indices)


def maps_and_evaluates(run, **options):
    def sample(run):
        return run.world.map(noise, range(3))

    def evaluate(run):
        scores = [noise() for batch in held_out for _ in batch]
        run.log.append(([], run.world.concat(scores), sample(run)))

    held_out = run.world.loader(range(4), 2, shuffle=True)  # After restore(), and not saved.
    epochs(run, at_top=sample, at_end=evaluate, **options)


SCRIPTS = {
    "look": [
        (partial(holds_an_iterator, save=True), 11, 24),
        (looks_first, 5, 24),
        (partial(looks_first, save=True), None, 24),
    ],
    "score": [
        (partial(epochs, at_end=score), 6, 24),
        (partial(epochs, at_end=torch.no_grad()(score)), 7, 24),
        (scores_after_its_save, None, 24),
    ],
    "leave": [
        (breaks_and_saves, None, 8),
        (saves_on_the_last_batch_and_peeks, None, 24),
        (skips_the_last_batch, None, 20),
    ],
    "fetch ahead": [
        (takes_four_at_a_time, 10, 24),
        (keeps_one_ahead, 5, 24),
        (keeps_one_ahead, 6, 24),
    ],
    "zip": [(zips_it_with_itself, 9, 24)],
    "map": [(maps_and_evaluates, 4, 28), (partial(maps_and_evaluates, save=True), None, 28)],
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_script_resumes_to_the_steps_and_numbers_of_the_unbroken_run(tmp_path, kind):
    def main():
        for number, (script, every, steps) in enumerate(SCRIPTS[kind]):
            log = resumed_from_every_save(tmp_path / str(number), script, shuffled, every)
            assert len(log) == steps
            assert kind == "leave" or sorted(samples_of(log)) == sorted([*range(24)] * 4)

    launch(main, n=2)


def test_a_loader_that_is_rebuilt_in_each_epoch_resumes_between_epochs(tmp_path):
    def script(run):
        while len(run.log) < 18:
            for batch in shuffled(run.world):
                run.step(batch)
            run.saver.save()

    samples = samples_of(launch(resumed_from_every_save, tmp_path, script, shuffled, n=2)[0])
    assert len({tuple(samples[start : start + 24]) for start in (0, 24, 48)}) == 3


class KeepsGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(24).tolist())


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(range(24))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Stateful:
    """Its state is where its iterator has come to, which is ahead of training."""

    def __init__(self):
        self.rounds, self.given, self.resume_at = 0, 0, None

    def __iter__(self):
        if self.resume_at is None:
            self.rounds += 1
        self.given, self.resume_at = self.resume_at or 0, None
        for index in random.Random(self.rounds).sample(range(24), 24)[self.given :]:
            self.given += 1
            yield index

    def state_dict(self):
        return {"rounds": self.rounds, "given": self.given}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]
        self.resume_at = state["given"] if state["given"] < 24 else None


class Stream(KeepsGenerator, IterableDataset):
    pass


def sampled(kind, world, in_state=False):
    sampler = kind()
    loader = world.loader(torch.arange(24), 4, sampler=sampler)
    return loader, {"sampler": sampler} if in_state else {}


def divided(world):
    own = torch.arange(24)[world.rank :: world.size]
    sampler = RandomSampler(own, generator=torch.Generator().manual_seed(world.rank))
    return world.batches(DataLoader(own, 2, sampler=sampler))


def distributed(world):
    return world.batches(DataLoader(range(24), 2, sampler=DistributedSampler(range(24))))


ORDERS = {
    "sampler": [
        partial(sampled, KeepsGenerator),
        partial(sampled, ShufflesInPlace),
        partial(sampled, Stateful),
        partial(sampled, Stateful, in_state=True),
    ],
    "stream": [
        lambda world: world.loader(Stream(), 4),
        lambda world: world.loader(Stream(), 4, num_workers=1, persistent_workers=True),
    ],
    "divided": [divided, distributed],
}


@pytest.mark.parametrize("kind", ORDERS)
def test_what_sets_the_order_is_replayed_with_the_state_that_it_had(tmp_path, kind):
    def script(run):
        next(iter(run.train))
        epochs(run, count=3, at_end=lambda run: run.train.step == 12 and run.saver.save())

    def main():
        for number, make_loader in enumerate(ORDERS[kind]):
            log = resumed_from_every_save(tmp_path / str(number), script, make_loader, 8)
            orders = {tuple(samples_of(log[start : start + 6])) for start in (0, 6, 12)}
            assert [sorted(order) for order in orders] == [list(range(24))] * 3

    launch(main, n=2)


def test_a_shuffled_hugging_face_stream_gives_each_row_once(tmp_path):
    def main():
        import datasets

        def stream(world):
            table = datasets.Dataset.from_dict({"row": range(2000)}).to_iterable_dataset(4)
            rows = table.map(lambda row: row).shuffle(seed=0, buffer_size=500)
            return world.loader(rows, 400, collate_fn=lambda rows: [row["row"] for row in rows])

        samples = samples_of(resumed_from_every_save(tmp_path, partial(epochs, count=1), stream, 2))
        assert sorted(samples) == list(range(2000))

        # The first release saved the stream's own state.
        loader = stream(abreast.init())
        list(islice(loader.dataset, 800))
        old = {"seed": 0, "epoch": 0, "position": 800, "bookmark": loader.dataset.state_dict()}
        loader = stream(abreast.init())
        loader.load_state_dict(old | {"step": 2, "source": {"length": None, "order": "stream"}})
        assert [row for batch in loader for rows in batch for row in rows] == samples[800:]

    launch(main, n=1)


def test_divided_batches_refuse_to_go_on_at_another_batch_size():
    def main():
        world = abreast.init()
        for make in (partial(DataLoader, range(24)), torch.arange(24).split):
            loader = world.batches(make(2))
            for _ in islice(loader, 4):
                state = loader.state_dict()
            loader = world.batches(make(6))
            with pytest.raises(abreast.ConfigError, match=r"batch size 2|held 12 samples"):
                loader.load_state_dict(state)
                next(iter(loader))

    launch(main, n=2)


def test_a_run_that_was_only_stopped_goes_on_in_mid_epoch():
    def main():
        world = abreast.init()
        weight = world.replicate(torch.nn.Parameter(torch.ones(())))

        def two_batches(loader, trains=True):
            for batch in islice(loader, 2):
                for _ in batch:
                    if trains:
                        weight.square().backward()
            return loader.state_dict()["position"]

        predicts, one_pass, interrupted = (shuffled(world) for _ in range(3))
        by_steps = world.loader(range(24), 4, steps=9)
        assert predicts.epoch == by_steps.epoch == interrupted.epoch == 0
        assert two_batches(predicts, False) == two_batches(one_pass) == two_batches(by_steps) == 8
        assert two_batches(interrupted) == 0
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            assert interrupted.state_dict()["position"] == 8

    launch(main, n=1)
