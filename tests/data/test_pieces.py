"""What a batch says of its pieces."""

import pytest
import torch

import abreast
from harness import launch


def described(micro_batch_size):
    batch = next(iter(abreast.init().loader(torch.arange(7), 7, micro_batch_size=micro_batch_size)))

    def describe(piece):
        return batch.piece_number, batch.piece_size, piece.tolist()

    everyones, own = batch.gather(describe), [describe(piece) for piece in batch]
    with pytest.raises(abreast.ConfigError, match=r"batch\.piece_size .* belongs to a piece"):
        _ = batch.piece_size
    return everyones, own


def test_every_rank_gathers_all_pieces_in_order():
    expected = [(0, 3, [0, 1, 2]), (1, 3, [3, 4, 5]), (2, 1, [6])]
    (first, own), (second, other) = launch(described, 3, n=2)
    assert first == second == own + other == expected

    (first, own), (second, other) = launch(described, None, n=2)
    assert first == second == own + other
    assert [number for number, _, _ in first] == [0, 0]
    assert [row for _, _, rows in first for row in rows] == list(range(7))
