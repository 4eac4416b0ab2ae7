"""How many threads torch may use."""

from __future__ import annotations

import torch

from abreast.cluster.cores import threads_per_rank


class Threads:
    """Gives torch this rank's share of the cores, until the user sets another number."""

    def __init__(self, cores: float) -> None:
        self._cores = int(cores)
        self._count = torch.get_num_threads()
        self.make_room(0)

    def make_room(self, workers: int) -> None:
        """A loader starts this many worker processes on each rank."""
        if torch.get_num_threads() == self._count:
            self._count = min(self._count, threads_per_rank(self._cores, 1, workers))
            torch.set_num_threads(self._count)
