"""Begin steps, and send each backward pass to the one that it belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from abreast.comm.group import ALONE
from abreast.comm.reductions import as_count
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, warn
from abreast.events import Events
from abreast.grad.reducer import Reducer
from abreast.model.replicas import Replicas
from abreast.pieces import Loop
from abreast.runtime.torch_private import after_backward, backward_pass_id
from abreast.step import refusals
from abreast.step.guard import OptimizerGuard
from abreast.step.health import Health
from abreast.step.interop import Interop
from abreast.step.step import Context, State, Step
from abreast.step.weighting import run_backward

_END_OF_PASS = "the end of a backward pass"


class Follower(Protocol):
    """What acts between steps: the checkpoint coordinator."""

    def news(self) -> object:
        """Return what it has to tell the other ranks, if anything."""

    def before_batch(self, loader: Any, is_quiet: bool) -> None:
        """With `is_quiet`, the last step's reports have shown that no rank has news."""

    def loader_ran_out(self, loader: Any) -> None: ...

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None: ...


class Stepper:
    def __init__(self, scope: Scope, events: Events, replicas: Replicas, bitwise: bool) -> None:
        self.scope, self.events, self._replicas = scope, events, replicas
        self._follower: Follower | None = None
        reducer = Reducer(scope.world, replicas.parameters.reduce_dtypes, overlaps=not bitwise)
        self._context = Context(scope, replicas, reducer, Health(scope, replicas), bitwise)
        self._alone = Context(scope, replicas, Reducer(ALONE, {}), self._context.health, bitwise)
        """For the steps that this rank takes by itself, in `on_main` or `map`."""
        self._interop = Interop(scope)
        self._guard = OptimizerGuard(scope, replicas, self._interop, self._is_deferred)
        self._looped: Step | None = None
        """The latest loop's, until the next batch."""
        self._outside: Step | None = None
        """The one that is open outside the loop."""
        self._is_deferring = self._is_driving = self._has_warned = False
        self._had_grad_enabled = False
        self._awaited_pass = -1
        replicas.parameters.on_gradient = self._on_gradient_outside

    def follow_with(self, follower: Follower) -> None:
        self._follower, self._context.news = follower, follower.news
        self._guard.then = follower.before_optimizer_step

    def begin(self, loop: Loop) -> Step:
        """Return the step of a loop over a batch, or refuse the loop before it has any effect."""
        scope = self.scope
        scope.enter("for ... in another_batch: ...")
        if self._interop.may_wait:
            self._interop.check(loop)
        if self._guard.searched_at != self._replicas.added:
            self._guard.search()
        if self._outside is not None and not scope.alone:
            self._end_outside()
        self._had_grad_enabled = torch.is_grad_enabled() and not scope.alone
        self._looped = Step(self._alone if scope.alone else self._context, loop)
        return self._looped

    def before_batch(self, loader: object) -> None:
        """This loader is about to hand out a batch."""
        self._looped = None
        if loader not in self._interop.loaders:
            self._interop.meet(loader)
        if self._follower is not None and not self.scope.alone:
            is_quiet, self._context.is_quiet = self._context.is_quiet, False
            self._follower.before_batch(loader, is_quiet)

    def loader_ran_out(self, loader: object) -> None:
        self._looped = None
        if self._follower is not None and not self.scope.alone:
            self._context.is_quiet = False  # Much may happen before the next batch.
            self._follower.loader_ran_out(loader)
        self.events.loader_ran_out.emit(loader)

    def backward(
        self, loss: Tensor, count: Any, weight: float | Tensor | None, options: dict[str, Any]
    ) -> None:
        _check(loss, count, weight)
        scope = self.scope
        if isinstance(weight, Tensor):
            weight = weight.item() if weight.is_cpu else weight.detach().reshape(())
        is_empty = self._replicas.parameters.is_empty()
        if (scope.alone or scope.taking_turns) and (scope.loop is None or is_empty):
            if count is None or as_count(count):
                run_backward(loss, 1 if weight is None else weight, **options)
            return
        scope.settle()
        if is_empty:  # So the gradient is for DDP or FSDP to average.
            if count is not None:
                raise scope.refuse(
                    f"world.backward at {call_site()} cannot weight by `count=`, since no model is "
                    "replicated. DDP and FSDP only take a plain mean over ranks. Use:\n\n"
                    "    model = world.replicate(Net())"
                )
            run_backward(loss, 1 if weight is None else weight * scope.size, **options)
            return
        is_outside = scope.loop is None
        step = self._open_outside(is_counted=count is not None) if is_outside else self._looped
        assert step is not None
        self._is_driving = True
        try:
            if count is None:
                step.backward(loss, weight, options)
            else:
                step.backward_counted(loss, count, options)
        finally:
            self._is_driving = False
        if is_outside and not self._is_deferring:
            self._end_outside()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = before

    # Outside the loop

    def _on_gradient_outside(self, number: int, gradient: Tensor) -> None:
        if self.scope.alone or self.scope.taking_turns:
            return
        step = self._outside
        if step is None or not (self._is_driving or self._awaited_pass == backward_pass_id()):
            step = self._open_outside(is_counted=False)
            self._awaited_pass = backward_pass_id()
            if not self._is_deferring:
                after_backward(self._end_outside)
        step.on_gradient(number, gradient)

    def _open_outside(self, *, is_counted: bool) -> Step:
        step = self._outside
        if step is not None and step.was_cleared():
            step.discard()
            step = None
        if step is not None and step.is_counted != is_counted:
            raise refusals.mixed_weightings(self.scope)
        if step is None:
            self._warn_if_late()
            step = self._outside = Step(self._context, None, is_counted)
            step.piece(None)
        step.is_last = not self._is_deferring
        return step

    def _end_outside(self) -> None:
        step, self._outside = self._outside or self._open_outside(is_counted=False), None
        if self.scope.size == 1 and not step.is_counted:
            self.scope.gradients += 1
            return
        self.scope.enter(_END_OF_PASS)
        step.end()

    def _is_deferred(self, parameters: list[Tensor]) -> bool:
        return self._outside is not None and self._outside.is_pending(parameters)

    def _warn_if_late(self) -> None:
        """It only warns, since a penalty on the weights alone looks the same and is right."""
        last = self._looped
        follows_idle_loop = last and last.state is State.DONE and not last.has_any_gradient
        if follows_idle_loop and self._had_grad_enabled and not self._has_warned:
            self._has_warned = True
            if self.scope.rank == 0:
                warn(
                    f"the backward pass at {call_site()} comes after `for ... in batch`, which "
                    "made none. Out there every rank counts alike, whatever its share of the "
                    "batch, so the gradient depends on the number of processes. Move it in:\n\n"
                    "    for x, y in batch:\n"
                    "        loss_fn(model(x), y).backward()"
                )


def _check(loss: Any, count: Any, weight: Any) -> None:
    problem = None
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        problem = f"takes a loss that is a tensor of one number, not {what}."
    elif count is not None and weight is not None:
        problem = "takes `count=` for a mean or `weight=` for anything else, not both."
    elif weight is not None and not (
        weight.numel() == 1 if isinstance(weight, Tensor) else hasattr(weight, "__float__")
    ):
        problem = f"takes one number for `weight=`, not {weight!r}."
    if problem:
        raise ConfigError(f"world.backward at {call_site()} {problem}")
