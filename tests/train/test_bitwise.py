import hashlib
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import abreast
from abreast.grad.tree import Subtree, Tree, fold
from abreast.order.plan import share
from harness import IS_THOROUGH, launch


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(58, 6, generator=generator)
        self.labels = torch.randint(-1, 3, (58, 2), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) + np.random.randn() + random.random()
        return self.x[index] + 0.1 * noise, self.labels[index]


def train(seed, workers, steps=500 if IS_THOROUGH else 100):
    world = abreast.init(seed=seed, bitwise=True)
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 6)
    model = world.replicate(nn.Sequential(*layers))
    optimizer, meter = torch.optim.AdamW(model.parameters(), 0.01), world.meter()
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = world.loader(Augmented(), 26, micro_batch_size=4, shuffle=True, steps=steps, **options)
    for batch in loader:
        for x, labels in batch:
            loss = F.cross_entropy(model(x).view(-1, 3), labels.flatten(), ignore_index=-1)
            world.backward(loss, count=(labels >= 0).sum())
            meter.add({"loss": loss}, count=(labels >= 0).sum())
        meter.add({"norm": nn.utils.clip_grad_norm_(model.parameters(), 0.5)})
        optimizer.step()
        optimizer.zero_grad()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    tensors = [*model.state_dict().values(), *moments]
    assert all(tensor.isfinite().all() for tensor in tensors)
    content = b"".join(t.cpu().numpy().tobytes() for t in tensors) + repr(meter.mean()).encode()
    return hashlib.sha256(content).hexdigest()


@pytest.mark.timeout(600)
def test_many_steps_give_one_hash_whatever_the_ranks_workers_and_transport():
    runs = [(1, 0, "shm"), (2, 2, "torch"), (5, 0, "shm")]
    if IS_THOROUGH:
        runs = itertools.product([1, 2, 3, 5], [0, 2], ["shm", "torch"])
    hashes = {
        found
        for n, workers, transport in runs
        for found in launch(train, 0, workers, n=n, transport=transport)
    }
    assert len(hashes) == 1
    assert launch(train, 1, 0, n=1)[0] not in hashes


@given(st.integers(1, 200), st.integers(1, 20))
def test_the_tree_is_the_same_at_any_count_and_holds_few_terms(passes, ranks):
    def pair(left, right):
        return left, right

    def subtrees(numbers):
        tree = Tree(pair)
        for number in numbers:
            tree.push(Subtree(number, 1), number)
            assert len(tree.subtrees) <= max(2 * np.log2(passes), 1)
        return tree.subtrees

    runs = [subtrees(share(passes, rank=rank, ranks=ranks)) for rank in range(ranks)]
    assert fold([s for run in runs for s in run], pair) == fold(subtrees(range(passes)), pair)


def test_a_mean_of_equal_gradients_returns_them_unchanged():
    def main():
        world = abreast.init(seed=0, bitwise=True)
        for dtype in (torch.float32, torch.complex64):
            w = world.replicate(nn.Parameter(torch.randn(1000, dtype=dtype)))
            w.abs().pow(3).sum().backward()
            assert torch.equal(w.grad, torch.autograd.grad(w.abs().pow(3).sum(), w)[0])

    launch(main, n=3)


def test_threads_are_fixed_at_one_unless_the_user_sets_them():
    def main():
        abreast.init(bitwise=True)
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    assert launch(main, n=1, env={"OMP_NUM_THREADS": ""}) == [(1, True)]
    assert launch(main, n=1, env={"OMP_NUM_THREADS": "2"}) == [(2, True)]
