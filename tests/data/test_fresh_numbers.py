"""Numbers are fresh wherever plain PyTorch draws them, and `seed=` fixes them."""

import random
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, RandomSampler, Subset

import abreast
from harness import launch


def draws():
    return int(torch.randint(1000, ())), np.random.randint(1000), random.randrange(1000)


def noise(_=None):
    return torch.rand((), dtype=torch.float64).item()


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, noise()


def epoch_of(world, loader, weight=None):
    """Return the order, the augmentation and the numbers drawn in the loop."""
    rows = []
    for batch in loader:
        own = []
        for piece in batch:
            own += [(i, a, noise()) for i, a in torch.stack(piece, 1).tolist()]
            if weight is not None:
                weight.square().backward()
        rows += world.concat(own)
    return tuple(zip(*rows, strict=True))


def all_differ(epochs):
    return all(len(set(column)) == len(epochs) for column in zip(*epochs, strict=True))


def fresh_numbers():
    world, data = abreast.init(seed=0), Augmented()
    weight = world.replicate(torch.nn.Parameter(torch.ones(())))
    make = partial(world.loader, data, 8, micro_batch_size=2, shuffle=True)

    rebuilt = [epoch_of(world, make(), weight) for _ in range(3)]
    assert all_differ(rebuilt)
    own = DataLoader(data, 8, shuffle=True)
    shared = DataLoader(data, 4, sampler=DistributedSampler(data, world.size, world.rank))
    for loader in (own, shared):
        assert all_differ([epoch_of(world, world.batches(loader)) for _ in range(3)])

    left, right, pairs = make(), make(), []
    for _ in range(10):
        for a, b in zip(left, right, strict=True):
            pairs += zip(a.indices, b.indices, strict=True)
            assert all(x[1].ne(y[1]).all() for x, y in zip(list(a), list(b), strict=True))
    assert 170 < len(set(pairs)) < 215  # 196 are expected of 240 draws from 576.

    fixed = world.loader(range(4), 2, seed=5)
    mapped = [
        *(tuple(world.map(noise, range(3))) for _ in range(2)),
        *(tuple(world.imap(noise, range(3))) for _ in range(2)),
        *(tuple(world.map(lambda _: [noise()], fixed)) for _ in range(5)),
    ]
    assert len({number for numbers in mapped for number in numbers}) == 22

    def run(seed, loader):
        torch.manual_seed(seed)
        torch.randn(5)
        return epoch_of(world, loader, weight), epoch_of(world, loader, weight)

    reused = make()
    first, second, again = (run(seed, reused) for seed in (1, 2, 1))
    assert all_differ([*first, *second]) and again == first == run(1, make())
    return rebuilt, pairs, mapped, first, noise()


def test_loaders_and_maps_draw_anew_and_follow_torchs_seed_at_any_count():
    assert launch(fresh_numbers, n=3) == launch(fresh_numbers, n=1) * 3


def test_making_a_loader_draws_nothing_and_rank_0s_draw_counts():
    def main():
        world = abreast.init(seed=0)
        before = torch.get_rng_state()
        if world.is_main:
            world.loader(range(4), 2, shuffle=True), world.batches([])
        assert torch.equal(torch.get_rng_state(), before)
        torch.manual_seed(world.rank)
        loader = world.loader(Augmented(), 8, micro_batch_size=2, shuffle=True)
        return epoch_of(world, loader), world.map(noise, range(6)), world.map(list, loader)[1]

    torch.testing.assert_close(launch(main, n=2), launch(main, n=1) * 2, rtol=0, atol=0)


def test_looks_leave_a_training_loader_where_it_is_and_draw_fresh_numbers():
    def main(looks):
        world = abreast.init(seed=0)
        weight = world.replicate(torch.nn.Parameter(torch.ones(())))
        loader, trained, scored = world.loader(Augmented(), 8, shuffle=True), [], []
        for epoch in range(1, 3):
            trained.append(epoch_of(world, loader, weight))
            with torch.no_grad():
                scored += [epoch_of(world, loader) for _ in range(looks)]
            firsts = [sum(x[1].sum().item() for x in next(iter(loader))) for _ in range(looks)]
            assert len(set(firsts)) == looks and (loader.epoch, loader.step) == (epoch, 3 * epoch)
        assert all_differ(trained + scored)
        return trained, noise()

    assert launch(main, 2, n=2) == launch(main, 0, n=2)


class Jitter:
    __slots__ = ("draw",)

    def __init__(self, draw):
        self.draw = draw


class KeepsGenerators:
    """Keeps each kind, and in the ways that transforms do."""

    def __init__(self):
        self.samples = [{"tags": [k]} for k in range(20_000)]
        self.image, self.mask = np.random.default_rng(0), np.random.default_rng(0)
        own = torch.Generator()
        self.transforms = [
            Jitter(np.random.RandomState().rand),
            Jitter(random.Random(1).random),
            Jitter(lambda: torch.rand((), generator=own, dtype=torch.float64).item()),
            Jitter(partial(np.random.Generator.random, np.random.Generator(np.random.Philox(2)))),
        ]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        image, mask = self.image.random(), self.mask.random()
        self.image.random(index)  # An image takes more numbers than its mask.
        assert image == mask
        return image, *(transform.draw() for transform in self.transforms)


class KeepsThemInBulk(KeepsGenerators):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class HidesItsDraws:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        with torch.random.fork_rng():
            return tuple(noise() for _ in range(5))

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_generators_that_a_dataset_keeps_are_seeded_for_each_sample():
    def main(workers):
        world, found = abreast.init(seed=0), []
        nested = ConcatDataset([Subset(KeepsGenerators(), range(16))])
        for dataset in (nested, KeepsThemInBulk(), HidesItsDraws()):
            loaders = [world.loader(dataset, 8, num_workers=n, collate_fn=list) for n in workers]
            found.append([world.concat([*chain(*batch)]) for loader in loaders for batch in loader])
        return found

    (expected,) = launch(main, (0, 0), n=1)
    for batches in expected:
        assert len({number for rows in batches for row in rows for number in row}) == 32 * 5
    assert launch(main, (0, 2), n=3) == [expected] * 3


def test_a_bandit_that_samples_through_map_learns_as_with_a_list_comprehension():
    def learn(apply):
        logits, best = torch.zeros(20, 5, dtype=torch.float64), torch.arange(20) % 5

        def act(bandit):
            return int(torch.multinomial(logits[bandit].softmax(0), 1))

        for _ in range(40):
            actions = torch.tensor(apply(act, range(20)))
            score = torch.nn.functional.one_hot(actions, 5) - logits.softmax(1)
            logits += 2 * actions.eq(best).unsqueeze(1) * score
        return int(logits.softmax(1)[range(20), best].gt(0.8).sum()), logits.tolist()

    torch.manual_seed(0)
    assert learn(lambda fn, items: [fn(item) for item in items])[0] == 20
    (alone,) = launch(lambda: learn(abreast.init(seed=0).map), n=1)
    assert alone[0] == 20 and launch(lambda: learn(abreast.init(seed=0).map), n=3) == [alone] * 3


# The numbers from here on are what abreast 0.1.0 gave, with no `seed=`. Never change them.


class Noisy:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index, *draws()


def test_the_worlds_seed_gives_the_bits_of_the_first_release_and_draws_nothing():
    def rows(loader):
        return [(torch.stack(x, 1).tolist(), draws()) for batch in loader for x in batch]

    def main():
        world = abreast.init(seed=7)
        seed = {"seed": world.seed}
        loader = world.loader(Noisy(), 3, shuffle=True, **seed)
        return {
            "epochs": [rows(loader)[0], rows(loader)[1]],
            "batches": rows(world.batches(DataLoader(Noisy(), 3, shuffle=True), **seed))[1],
            "map": world.map(lambda x: [(x[0].tolist(), draws())], loader, **seed),
            "items": world.map(lambda _: draws(), range(2), **seed),
            "imap": list(world.imap(lambda _: draws(), range(1), **seed)),
            "common": draws(),
        }

    assert launch(main, n=1)[0] == {
        "epochs": [
            ([[0, 525, 52, 433], [3, 932, 435, 847], [2, 624, 980, 623]], (628, 978, 952)),
            ([[4, 382, 416, 969], [3, 187, 448, 794]], (705, 974, 504)),
        ],
        "batches": ([[3, 85, 799, 691], [4, 575, 266, 717]], (463, 985, 224)),
        "map": [([3, 0, 1], (432, 790, 117)), ([4, 2], (416, 964, 443))],
        "items": [(121, 673, 582), (559, 706, 388)],
        "imap": [(121, 673, 582)],
        "common": (615, 175, 331),
    }


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("shuffled", [[2, 4], [5, 3], [3, 0], [5, 1], [4, 2]]),
        ("sampler", [[5, 2], [4, 3], [3, 0], [2, 1], [4, 5]]),
    ],
)
def test_a_state_of_the_first_release_goes_on_in_the_same_order(order, expected):
    def main():
        world = abreast.init(seed=123)
        state = {"seed": 7, "epoch": 1, "position": 2, "bookmark": None, "step": 4}
        state["source"], options = {"length": 6, "order": order}, {"shuffle": True}
        if order == "sampler":
            first_epoch = RandomSampler(range(6), generator=torch.Generator().manual_seed(5))
            list(first_epoch)
            state["generators"] = [first_epoch.generator.get_state()]
            options = {"sampler": RandomSampler(range(6), generator=torch.Generator())}
        loader = world.loader(range(6), 2, **options)
        loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
        return [batch.indices for _ in range(2) for batch in loader]

    assert launch(main, n=2) == [expected] * 2
