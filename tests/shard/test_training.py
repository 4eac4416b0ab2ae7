"""A sharded model learns what one process learns, and with `bitwise`, the bits of a replica."""

import pytest
import torch

from harness import IS_THOROUGH, launch
from tests.shard import cases
from tests.shard.cases import CASES, Case, assert_all_learn_alike, joined, on_ranks

WAYS = [(1, "shm"), (2, "torch"), (3, "shm")]
MORE_WAYS = [(2, "shm"), (3, "torch"), (5, "shm"), (5, "torch")]


@pytest.mark.parametrize(("n", "transport"), WAYS + MORE_WAYS * IS_THOROUGH)
def test_any_number_of_ranks_learns_what_one_process_learns(n, transport):
    """Three ranks take every case. With ABREAST_TEST_MATRIX=1, so do all other counts."""
    chosen = CASES if IS_THOROUGH or n == 3 else dict(list(CASES.items())[n::5])
    assert_all_learn_alike(chosen, launch(on_ranks, chosen, n=n, transport=transport))


@pytest.mark.parametrize("n", [2, *[1, 3, 5] * IS_THOROUGH])
def test_blocks_can_be_compiled(n):
    compiled = {"compiled": cases.Compiled()}
    assert_all_learn_alike(compiled, launch(on_ranks, compiled, n=n))


class Adam(cases.Clipped):
    def model(self):
        return self.net().float()

    def data(self):
        return [tensor.float() for tensor in super().data()]

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 0.01)


BITWISE = {
    "dropout": cases.Dropping(micro_batch_size=1),
    "count": cases.Counted(micro_batch_size=1),
    "max_tokens": cases.by_tokens(),
    "different ways": Case(net=cases.Routed, micro_batch_size=1),
    "BatchNorm": cases.WithNorm(samples=28, micro_batch_size=2),
    "beside others": cases.Beside(micro_batch_size=1),
    "AdamW, clipped": Adam(micro_batch_size=2),
}


def test_bitwise_gives_the_bits_of_replicate_at_any_count():
    (expected,) = launch(on_ranks, BITWISE, True, False, n=1)
    twice = {"two backward passes": cases.TwoLosses(micro_batch_size=1)}
    for n in [1, 3, *[2, 5] * IS_THOROUGH]:
        results = launch(on_ranks, BITWISE | twice, True, n=n)
        if n == 1:
            assert_all_learn_alike(twice, results)
            expected |= {name: (joined([results[0][name][0]]),) for name in twice}
        for name, (state, *_) in expected.items():
            found = joined([theirs[name][0] for theirs in results])
            assert all(torch.equal(found[key], state[key]) for key in state), (name, n)
