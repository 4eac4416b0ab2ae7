"""Any nested value survives each collective, and a long mixed run gives no wrong byte."""

import copy
import os
import random
import time
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast
from abreast.comm.backends.shared import Layout
from harness import both_transports, launch

Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: object


@dataclass(frozen=True)
class Leaf:
    """A recipe from which any rank's leaf can be made."""

    kind: object
    shape: tuple
    seed: int

    def of(self, rank):
        # Small whole numbers, so that every dtype holds every sum exactly.
        array = np.random.default_rng([self.seed, rank]).integers(0, 20, self.shape)
        if self.kind in (int, float):
            return self.kind(array.sum())
        if isinstance(self.kind, str):
            return np.asarray(array, self.kind)
        tensor = torch.tensor(array).to(self.kind)
        return tensor.mT.contiguous().mT if tensor.ndim > 1 and rank % 2 else tensor


KINDS = [int, float, "f2", "f8", "i2", "u1", torch.bfloat16, torch.float16, torch.float32]
KINDS += [torch.float64, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
recipes = st.recursive(
    st.builds(
        Leaf,
        st.sampled_from(KINDS),
        st.lists(st.sampled_from([0, 1, 2, 3, 17]), max_size=3).map(tuple),
        st.integers(0, 99),
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=2).map(lambda items: [Leaf("f8", (1,), 0), *items]),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=3),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    ),
    max_leaves=8,
)


def build(recipe, make):
    if isinstance(recipe, Leaf):
        return make(recipe)
    if isinstance(recipe, Box):
        return Box(build(recipe.content, make))
    if isinstance(recipe, dict):
        return type(recipe)((key, build(item, make)) for key, item in recipe.items())
    items = [build(item, make) for item in recipe]
    return Pair(*items) if isinstance(recipe, Pair) else type(recipe)(items)


def spelled(value):
    """Everything about a value that must come through: types, order, dtypes, shapes, numbers."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, spelled(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [spelled(item) for item in value]
    return type(value), spelled(value.content) if isinstance(value, Box) else value


def expected(leaf, name, n):
    parts = [leaf.of(rank) for rank in range(n)]
    if leaf.kind in (int, float):
        results = {"sum": sum(parts), "mean": sum(parts) / n, "min": min(parts), "max": max(parts)}
        return results.get(name, parts)
    tensors = [torch.as_tensor(part) for part in parts]
    if name == "concat":
        result = torch.cat([torch.atleast_1d(tensor) for tensor in tensors])
    else:
        stack = torch.stack(tensors).double()
        total = stack.sum(0)
        result = {"sum": total, "mean": total / n, "min": stack.amin(0), "max": stack.amax(0)}[name]
        if name != "mean" or tensors[0].is_floating_point():
            result = result.to(tensors[0].dtype)
    return result.numpy() if isinstance(leaf.kind, str) else result


def check_all(examples):
    world = abreast.init()
    for recipe in examples:
        everyone = [build(recipe, lambda leaf, r=r: leaf.of(r)) for r in range(world.size)]
        own = copy.deepcopy(everyone[world.rank])
        for name in ("sum", "min", "max", "mean", "concat"):
            right = build(recipe, lambda leaf, name=name: expected(leaf, name, world.size))
            assert spelled(getattr(world, name)(own)) == spelled(right), (name, recipe)
        assert spelled(world.gather(own)) == spelled(everyone)
        assert spelled(world.broadcast(own, src=world.size - 1)) == spelled(everyone[-1])
        assert spelled(world.scatter(everyone)) == spelled(own) == spelled(everyone[world.rank])
    return len(examples)


@pytest.mark.parametrize(("n", "transport"), [(1, "shm"), (3, "shm"), (3, "torch")])
def test_any_nested_value_survives_each_collective(n, transport):
    examples = []
    settings(max_examples=120)(given(recipes)(lambda recipe: examples.append(recipe)))()
    assert launch(check_all, examples, n=n, transport=transport) == [120] * n


def soak(calls):
    world = abreast.init()
    plan, delays = random.Random(0), random.Random(world.rank)
    pool = torch.randint(
        2**20, (world.size, 400_000), generator=torch.manual_seed(0), dtype=torch.int32
    )
    totals, greatest, noise = pool.sum(0).int(), pool.amax(0), plan.randbytes(1_500_000)
    for call in range(calls):
        length = int(2 ** plan.uniform(0, 18.5 if plan.random() < 0.03 else 11))
        start = plan.randrange(pool.shape[1] - length)
        kind, window, src = plan.randrange(5), slice(start, start + length), call % world.size
        if delays.random() < 0.01:
            time.sleep(delays.random() * 0.002)
        own = pool[world.rank, window].clone()
        if kind == 0:
            right = torch.equal(world.sum(own, out=own), totals[window])
        elif kind == 1:
            right = torch.equal(world.max(own), greatest[window])
        elif kind == 2:
            parts = [noise[start + r : start + length * r] for r in range(world.size)]
            right = world.gather(parts[world.rank]) == parts
        elif kind == 3:
            right = torch.equal(world.broadcast(own, src), pool[src, window])
        else:
            right = world.sum(call + world.rank) == sum(range(call, call + world.size))
        assert right, f"call {call}"
    return calls


@both_transports
@pytest.mark.timeout(1800)
def test_a_soak_at_more_ranks_than_cores_gives_no_wrong_byte(transport):
    calls = int(os.environ.get("ABREAST_TEST_SOAK", 20_000 if transport == "shm" else 1_000))

    def crowded():
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        return soak(calls)

    assert launch(crowded, n=3, transport=transport) == [calls] * 3


def test_the_arena_stays_small_whatever_the_tensor():
    def main():
        world = abreast.init()
        x = torch.ones(10_000_000)
        assert bool((world.sum(x, out=x) == 8).all())
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "/dev/shm" in line]
        return sum(int(stop, 16) - int(start, 16) for start, stop in spans)

    assert all(0 < mapped < 32e6 for mapped in launch(main, n=8))
    assert all(Layout(ranks).size < 32e6 for ranks in range(2, 257))
