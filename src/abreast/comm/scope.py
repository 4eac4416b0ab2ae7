"""Where the program is, and so which ranks a collective spans."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from abreast.comm.group import ALONE, Group
from abreast.errors import ConfigError, call_site
from abreast.pieces import Loop, Piece


class Scope:
    """The state that the layers share. There is one for each connection."""

    def __init__(self, world: Group, device: torch.device) -> None:
        self.device, self.heartbeat = device, world.heartbeat
        self.world = world
        """All ranks; but in `on_main` and in the function of a `map`, a group of one."""
        self.group = world
        """The same, but in the loop, the ranks that share the forward pass."""
        self.rank, self.size = world.rank, world.size
        """Those of `world`."""
        self.alone = self.on_main = False
        """Whether this rank runs code that the others do not, and whether in `on_main`."""
        self.taking_turns = False
        """In `main_first`, where the other ranks are not."""
        self.saving = False
        """A checkpoint is being taken, for which only rank 0 needs each whole state."""

        self.loop: Loop | None = None
        self.piece: Piece | None = None
        self.rows: int | None = None
        """The samples in the piece at hand, in the loop or in `map`."""
        self.gradient_scale = 1.0
        """What this rank's backward pass must be multiplied by, to be its part of the gradient."""
        self.shares_backward = False
        """Whether a gradient may flow between ranks in the coming backward pass."""
        self.unfinished: Callable[[], None] | None = None
        """Ends a loop that was left early. Python gives no chance to raise as that happens."""
        self.serving: Callable[[], AbstractContextManager[None]] = nullcontext
        """A collective block in which each rank may run sharded models by itself."""

        self.gradients = 0
        """The gradients made so far, in loops and outside them. It is the same on all ranks."""
        self.optimizer_steps = 0

    @property
    def batches(self) -> int:
        """The batches that all loaders have done together. Each fingerprint holds it."""
        return self.heartbeat.batches

    @batches.setter
    def batches(self, count: int) -> None:
        self.heartbeat.batches = count

    def enter(self, name: str, *, spans_pass: bool = False) -> Group:
        """Return the group of the collective `name`, or raise if it cannot be called from here.

        In the loop, only those can that span a forward pass. That holds in one process too.
        """
        if self.loop is not None and not spans_pass:
            self.require_no_loop(name)
        if self.unfinished is not None:
            self.settle()
        if self.taking_turns and not self.alone:
            raise ConfigError(
                f"{name} at {call_site()} is inside `with world.main_first():`, where rank 0 and "
                "the others never are at the same time. Move it below the block."
            )
        return self.group

    def settle(self) -> None:
        """End the last loop, if it was left early. This may wait for other ranks, or raise."""
        if self.unfinished is not None:
            finish, self.unfinished = self.unfinished, None
            finish()

    def refuse(self, message: str) -> ConfigError:
        """Return an error about the loop under way, which then needs no second one."""
        self.heartbeat.refusals += 1
        return ConfigError(message)

    def require_no_loop(self, call: str) -> None:
        """Raise unless `call`, which every rank must reach once, is outside the loop."""
        if self.loop is not None:
            raise self.refuse(
                f"{call} at {call_site()} is inside `for ... in batch`, which a rank may run "
                "any number of times, or never. Move it out:\n\n"
                "    for batch in loader:\n"
                "        for x, y in batch:\n"
                "            ...\n"
                f"        {call}"
            )
        self.settle()

    @contextmanager
    def by_itself(self, rows: int | None = None, *, on_main: bool = False) -> Iterator[None]:
        """Act as a world of one for the length of the block, which leaves no trace here."""
        before, batches = vars(self).copy(), self.batches
        self.world = self.group = ALONE
        self.rank, self.size, self.rows = 0, 1, rows
        self.alone, self.on_main = True, self.on_main or on_main
        try:
            yield
            self.settle()
        finally:
            vars(self).update(before)
            self.batches = batches
