from collections import Counter
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast.order.permutation import shuffled
from abreast.order.plan import deal
from abreast.order.seeds import derive


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4095, 4096, 4097, 8192, 8193, 65_536, 65_537])
def test_a_shuffle_has_each_sample_once(size):
    assert sorted(shuffled(size, derive(size), 0, size)) == list(range(size))


@given(st.integers(0, 20_000), st.integers(0, 2**64 - 1), st.data())
def test_any_stretch_of_a_shuffle_can_be_read_by_itself(size, key, data):
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    assert shuffled(size, key, start, stop) == shuffled(size, key, 0, size)[start:stop]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_small_sets_reach_every_order_about_equally(size):
    orders = list(permutations(range(size)))
    each = 400
    seen = Counter(tuple(shuffled(size, derive(s), 0, size)) for s in range(each * len(orders)))
    assert set(seen) == set(orders)
    assert all(abs(count - each) < 4.5 * each**0.5 for count in seen.values())


def test_a_large_shuffle_mixes_well():
    size, bins = 100_003, 10
    order = shuffled(size, derive(1), 0, size)
    for pairs in (enumerate(order), zip(order, order[1:], strict=False)):  # noqa: RUF007
        cells = Counter((a * bins // size, b * bins // size) for a, b in pairs)
        chi_square = sum((cells[a, b] - 1000) ** 2 / 1000 for a in range(bins) for b in range(bins))
        assert chi_square < 140  # 81 degrees of freedom: passed by 99.99% of true shuffles.


def test_the_end_of_a_trillion_samples_is_read_at_once():
    size = 10**12
    last = shuffled(size, derive(0), size - 1000, size)
    assert len(set(last)) == 1000 and size // 2 < max(last) < size


@given(st.integers(0, 300), st.none() | st.integers(1, 40), st.integers(1, 17))
def test_each_row_of_a_batch_goes_to_exactly_one_rank_in_order(size, micro, ranks):
    dealt = [deal(size, micro, rank=rank, ranks=ranks) for rank in range(ranks)]
    cuts = [cut for own in dealt for cut in own]
    assert [row for cut in cuts for row in range(cut.start, cut.stop)] == list(range(size))
    assert all(cut.start < cut.stop for cut in cuts)
    if micro is None:
        loads = [sum(cut.stop - cut.start for cut in own) for own in dealt]
    else:
        assert cuts == list(deal(size, micro, rank=0, ranks=1))
        loads = [len(own) for own in dealt]
    assert max(loads) - min(loads) <= 1
