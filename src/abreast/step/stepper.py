"""Begin steps, and send each backward pass to the one that it belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.comm.failure import is_on_all_ranks
from abreast.comm.fingerprint import Call
from abreast.comm.group import ALONE
from abreast.comm.reductions import as_count
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site, warn
from abreast.events import Events
from abreast.grad.reducer import Reducer
from abreast.model.replicas import Replicas
from abreast.pieces import Loop
from abreast.runtime.introspection import instances_of
from abreast.runtime.torch_private import after_backward, backward_pass_id
from abreast.shard.shards import Shards, Weighting
from abreast.step import refusals
from abreast.step.audit import Audit
from abreast.step.guard import OptimizerGuard
from abreast.step.health import Health
from abreast.step.interop import Interop, is_even
from abreast.step.step import Context, State, Step
from abreast.step.weighting import run_backward

_END_OF_PASS = "the end of a backward pass"
_TOGETHER = Call("the end of `with world.raise_together()`")
_LATE_CHECKS = 5


class Follower(Protocol):
    """What acts between steps: the checkpoint coordinator."""

    def news(self) -> object:
        """Return what it has to tell the other ranks, if anything."""

    def before_batch(self, loader: Any, is_quiet: bool) -> None:
        """With `is_quiet`, the last step's reports have shown that no rank has news."""

    def point_report(self) -> object:
        """Return what rides in every step's report."""

    def on_point_reports(self, reports: Any) -> None: ...

    def after_batch(self, loader: Any) -> None: ...

    def on_epoch_read(self, loader: Any, reader: FrameType) -> None: ...

    def loader_ran_out(self, loader: Any) -> None: ...

    def before_optimizer_step(self, optimizer: Optimizer) -> None: ...


class Stepper:
    def __init__(self, scope: Scope, events: Events, replicas: Replicas, bitwise: bool) -> None:
        self.scope, self.events, self._replicas = scope, events, replicas
        self.replicated = replicas.parameters
        self._follower: Follower | None = None
        reducer = Reducer(scope.world, replicas.parameters.reduce_dtypes, overlaps=not bitwise)
        self._interop, self._audit = Interop(scope), Audit(scope, replicas)
        health, has_gradient = (
            Health(scope, replicas),
            partial(getattr, self._interop, "has_gradient"),
        )
        self._context = Context(scope, replicas, reducer, health, bitwise, has_gradient)
        self._alone = Context(scope, replicas, Reducer(ALONE, {}), health, bitwise)
        """For the steps that this rank takes by itself, in `on_main` or `map`."""
        self._guard = OptimizerGuard(scope, replicas, self._interop, self._is_deferred)
        self._looped: Step | None = None
        """The latest loop's, until the next batch."""
        self._outside: Step | None = None
        """The one that is open outside the loop."""
        self._is_deferring = self._is_driving = self._has_warned = False
        self._open_at = -1
        """The optimizer steps before the latest loop, if a backward pass after it could be late."""
        self._late_checks: Counter[str] = Counter()
        self._models = self._compared_at = 0
        self._awaited_pass = -1
        replicas.parameters.on_gradient = self._on_gradient_outside

    def follow_with(self, follower: Follower) -> None:
        self._follower, self._context.news = follower, follower.news
        self._context.point_report = follower.point_report
        self._context.on_point_reports = follower.on_point_reports
        self._guard.then = follower.before_optimizer_step

    @property
    def shards(self) -> Shards | None:
        """The sharded models, once there is one."""
        return self._context.shards

    def expect_shards(self) -> Shards:
        if self._context.shards is None:
            shards = Shards(self.scope, self._context.bitwise, self._on_sharded_gradient)
            self._context.shards = shards
            self._interop.own, self._guard.shards = shards.modules, shards
        return self._context.shards

    def begin(self, loop: Loop, line: Hashable) -> Step:
        """Return the step of a loop over a batch. `line` tells the script's loops apart."""
        scope, audit = self.scope, self._audit
        scope.enter("for ... in another_batch: ...")
        if scope.alone:
            self._looped = Step(self._alone, loop)
            return self._looped
        if self._outside is not None:
            self._end_outside()
        if self._models != self._replicas.added:
            self._models = self._replicas.added
            self._context.health.start_afresh()
            audit.done.clear()
        # An uneven batch is often the epoch's last, and has faults of its own.
        key = line, is_even(loop, scope.size)
        is_audited = audit.was_compiled or audit.wants(key)
        # The same line may come to train another model, with another loader.
        if not audit.done[key] or (self._interop.has_new_modules and not loop.step):
            self._search()
        if is_audited:
            audit.start(key, is_even=key[1])
        self._interop.called, self._interop.has_gradient = None, False
        self._open_at = scope.optimizer_steps if torch.is_grad_enabled() else -1
        self._looped = Step(self._context, loop, audit=audit if is_audited else None)
        return self._looped

    def _search(self) -> None:
        found = instances_of((Optimizer, *self._interop.kinds(), *self._audit.kinds_to_avoid()))
        self._interop.has_new_modules = False
        self._interop.adopt(found)
        self._guard.adopt(found)
        self._audit.avoid(found)

    def compare_replicas(self, moment: str) -> None:
        """Raise if the ranks' models differ. This is a collective."""
        self._context.health.compare(moment)
        if not self.scope.alone:
            self._compared_at = self.scope.gradients

    def before_batch(self, loader: object) -> None:
        """This loader is about to hand out a batch."""
        self._looped = None
        if self._follower is not None and not self.scope.alone:
            is_quiet, self._context.is_quiet = self._context.is_quiet, False
            self._follower.before_batch(loader, is_quiet)

    def after_batch(self, loader: object) -> None:
        """The script has asked this loader for another batch."""
        if self._follower is not None and not self.scope.alone:
            self._follower.after_batch(loader)

    def on_epoch_read(self, loader: object, reader: FrameType) -> None:
        """The script, at `reader`, has asked for this loader's epoch."""
        if self._follower is not None and not self.scope.alone:
            self._follower.on_epoch_read(loader, reader)

    def loader_ran_out(self, loader: object) -> None:
        self._looped = None
        if self._compared_at != self.scope.gradients and not self.scope.alone:
            self.compare_replicas("the end of the epoch")  # It may be the last.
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
        called = self._interop.called
        if count is not None and (is_empty or called):
            raise self._interop.count_refusal(is_empty)
        if is_empty and not (called and scope.loop):  # The gradient is for others to average.
            self._audit.is_excused = weight is not None
            try:
                run_backward(loss, 1 if weight is None else weight * scope.size, **options)
            finally:
                self._audit.is_excused = False
            return
        is_outside = scope.loop is None
        step = self._open_outside(is_counted=count is not None) if is_outside else self._looped
        assert step is not None
        is_plain = count is None and weight is None
        if is_outside and is_plain:
            self._suspect(step)
        self._is_driving, self._audit.is_excused = True, not is_plain
        try:
            if count is None:
                step.backward(loss, weight, options)
            else:
                step.backward_counted(loss, count, options)
        finally:
            self._is_driving = self._audit.is_excused = False
        if is_outside and not self._is_deferring:
            self._end_outside()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = before

    @contextmanager
    def raise_together(self) -> Iterator[None]:
        scope = self.scope
        group = scope.enter("with world.raise_together(): ...")
        try:
            yield
            scope.enter(_TOGETHER.name).barrier(_TOGETHER)
        except Exception as error:
            if self._looped is not None:
                self._looped.abort()
            scope.unfinished = None  # The others learn of the error instead.
            is_hopeless = scope.heartbeat.is_waiting or scope.heartbeat.verdict is not None
            if is_on_all_ranks(error) or is_hopeless:
                raise
            group.fail_together(error)

    # Outside the loop

    def _on_gradient_outside(self, number: int, gradient: Tensor) -> None:
        if not (self.scope.alone or self.scope.taking_turns):
            self._step_of_pass().on_gradient(number, gradient)

    def _on_sharded_gradient(self, parameter: Tensor, gradient: Tensor) -> Weighting:
        if self.events.sharded_gradient:
            self.events.sharded_gradient.emit(parameter, gradient)
        step = self._looped if self.scope.loop is not None else self._step_of_pass()
        assert step is not None
        return step.on_sharded_gradient()

    def _step_of_pass(self) -> Step:
        step = self._outside
        if step is None or not (self._is_driving or self._awaited_pass == backward_pass_id()):
            step = self._open_outside(is_counted=False)
            self._suspect(step)
            self._awaited_pass = backward_pass_id()
            if not self._is_deferring:
                after_backward(self._end_outside)
        return step

    def _open_outside(self, *, is_counted: bool) -> Step:
        step = self._outside
        if step is not None and step.was_cleared():
            step.discard()
            step = None
        if step is not None and step.is_counted != is_counted:
            raise refusals.mixed_weightings(self.scope)
        if step is None:
            step = self._outside = Step(self._context, None, is_counted)
            step.piece(None)
        step.is_last = not (self._is_deferring or self.shards)
        return step

    def _end_outside(self) -> None:
        step, self._outside = self._outside or self._open_outside(is_counted=False), None
        self._interop.called = None
        if self.scope.size == 1 and not (step.is_counted or self.shards):
            self.scope.gradients += 1
            return
        self.scope.enter(_END_OF_PASS)
        step.end()

    def _is_deferred(self, parameters: list[Tensor]) -> bool:
        return self._outside is not None and self._outside.is_pending(parameters)

    def _suspect(self, step: Step) -> None:
        """A plain backward pass after a loop is right only for a loss of the weights alone.

        That has the same gradient on all ranks. One process cannot tell, and so only warns.
        """
        last, scope = self._looped, self.scope
        if last is None or last.state is not State.DONE or self._open_at != scope.optimizer_steps:
            return
        if self._models != self._replicas.added:  # The script has gone on to something else.
            return
        if self._late_checks[site := call_site()] < _LATE_CHECKS:
            self._late_checks[site] += 1
            step.is_late = True
        if not (last.has_any_gradient or self._has_warned):
            self._has_warned = True
            if scope.rank == 0:
                warn(refusals.late_backward())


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
