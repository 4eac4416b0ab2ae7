import io
import random

import numpy as np
import pytest
import torch

from abreast.runtime import randomness
from abreast.runtime.randomness import CPU, Snapshot, export_state, import_state, seed_all


def draw():
    return torch.rand(()).item(), np.random.randn(), np.random.rand(), random.gauss(0, 1)


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def any_bit_generator(request):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param())
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("quickly", [True, False])
@pytest.mark.parametrize("earlier", [0, 1, 2])
def test_a_snapshot_puts_back_everything_even_a_spare_deviate(
    earlier, quickly, any_bit_generator, monkeypatch
):
    assert randomness._pythons_twister is not None
    if not quickly:
        monkeypatch.setattr(randomness, "_pythons_twister", None)

    def start():
        seed_all(2**40 + 1)
        for _ in range(earlier):
            draw()

    start()
    expected = draw(), draw()
    start()
    with Snapshot():
        assert draw() == expected[0]
        seed_all(7)
        draw()
    assert (draw(), draw()) == expected


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize(
    "one", [lambda: torch.randn(()), np.random.randn, np.random.rand, lambda: random.gauss(0, 1)]
)
def test_a_snapshot_notices_any_draw_even_of_a_spare_deviate(one, earlier, any_bit_generator):
    seed_all(1)
    for _ in range(earlier):
        one()
    snapshot = Snapshot()
    assert snapshot.is_current() and snapshot.is_current()
    one()
    assert not snapshot.is_current()


def test_exported_state_survives_a_weights_only_load(any_bit_generator):
    draw()
    file = io.BytesIO()
    torch.save(export_state(CPU), file)
    expected = draw()
    file.seek(0)
    import_state(torch.load(file, weights_only=True), CPU)
    assert draw() == expected
