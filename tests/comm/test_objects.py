import os
import random
import time

import numpy as np
import pytest
import torch

import abreast
from harness import both_transports, failure, launch, own_lines


@both_transports
def test_objects_of_any_size_travel(transport):
    def main():
        world = abreast.init()
        own = [None, "short", bytes(range(256)) * 5000][world.rank]
        everyone = [None, "short", bytes(range(256)) * 5000]
        assert world.gather(own) == everyone
        for rank in range(3):
            assert world.gather(own, dst=rank) == (everyone if world.rank == rank else None)
            assert world.broadcast(own, src=rank) == everyone[rank]
            assert world.scatter(everyone if world.rank == rank else None, src=rank) == own
        assert world.broadcast(own, src=2) is own or world.rank != 2
        assert world.broadcast(lambda: world_size)() == 3

    world_size = 3
    launch(main, n=3, transport=transport)


@both_transports
def test_a_barrier_waits_for_all_and_print_prints_once(transport, tmp_path, capfd):
    def main():
        world = abreast.init()
        time.sleep(0.1 * world.rank)
        (tmp_path / str(world.rank)).touch()
        world.barrier()
        world.print("all", "here", sep="-")
        return len(os.listdir(tmp_path))

    assert launch(main, n=3, transport=transport) == [3] * 3
    assert own_lines(capfd.readouterr().out) == ["all-here"]


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


@both_transports
def test_on_main_is_a_world_of_one_whose_draws_count_everywhere(transport):
    def main():
        world = abreast.init(seed=1)

        def alone(x, *, fn):
            batches = [piece.tolist() for batch in world.loader(x, 2) for piece in batch]
            return world.size, world.sum(fn), batches, draws(), os.environ["RANK"]

        return world.on_main(alone, torch.arange(3), fn=5), draws(), world.sum(1) // world.size

    (one,) = launch(main, n=1)
    assert one[0][:3] == (1, 5, [[0, 1], [2]]) and one[0][3] != one[1]
    assert launch(main, n=3, transport=transport) == [one] * 3


def test_every_rank_gets_the_exception_of_on_main():
    def main():
        world = abreast.init()
        with pytest.raises(KeyError, match="missing"):
            world.on_main({}.__getitem__, "missing")
        world.on_main(lambda: 1 / 0)

    with pytest.raises(abreast.RankFailed, match="rank 0 raised") as raised:
        launch(main, n=3)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@both_transports
def test_main_first_lets_rank_0_fill_a_cache(transport, tmp_path):
    def main():
        world = abreast.init(seed=0)
        with world.main_first():
            was_there = (tmp_path / "cache").exists()
            if not was_there:
                time.sleep(0.2)
                (tmp_path / "cache").write_text(str(draws()))
        return was_there, draws()

    results = launch(main, n=3, transport=transport)
    assert [was_there for was_there, _ in results] == [False, True, True]
    assert len({after for _, after in results}) == 1


@pytest.mark.parametrize("n", [1, 2])
def test_a_collective_in_main_first_is_refused(n):
    def main():
        world = abreast.init()
        with world.main_first():
            world.barrier()

    assert "Move it below the block" in str(failure(main, n=n))
