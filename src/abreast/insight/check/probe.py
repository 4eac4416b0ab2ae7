"""In a rank of a checked run: compare each step with the reference run's, and stop in time."""

from __future__ import annotations

import faulthandler
import multiprocessing.util
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.events import Events
from abreast.insight.check import sketch
from abreast.insight.check.recorder import Recorder
from abreast.insight.check.records import (
    BUFFER,
    GRADIENT,
    START,
    STEPPED,
    WEIGHT,
    Orders,
    StepRecord,
)

_ROOM = 512 * 2**20
"""Bytes of disk for all gradients of one optimizer."""
_LAST_STEP = Call("the last step of `abreast check`")

_Sketches = dict[str, sketch.Sketch]


class Probe:
    """Its hooks keep it alive."""

    def __init__(self, scope: Scope, events: Events, packed: str, bitwise: bool) -> None:
        orders = Orders.unpack(packed)
        if scope.size != orders.ranks:
            raise ConfigError(
                f"`abreast check` started a world of {orders.ranks}, but `abreast.init()` at "
                f"{call_site()} finds one of {scope.size}. The script must not start its own "
                "processes, nor set WORLD_SIZE."
            )
        self._scope, self._orders, self._bitwise = scope, orders, bitwise
        self._recorder = Recorder(scope, events, orders.nudge, bitwise)
        self._is_reference = orders.folder == orders.reference
        self._steps: Counter[str] = Counter()
        """By each optimizer's first parameter, since a script may make its optimizer anew."""
        self._strangers: dict[Tensor, str] = {}
        self._depth = 0
        """A subclass's step may call its parent's, and the hooks run for both."""
        orders.log(scope.rank).touch()
        self._stack = orders.stack(scope.rank).open("w")
        self._await_step()
        _keep_temporary_files_in(orders.folder)
        # The hooks would break a compiled graph, and each run would compile it again.
        torch.compiler.set_stance("force_eager")
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._depth += 1
        scope = self._scope
        if self._depth > 1 or scope.alone or scope.taking_turns:
            return None
        self._has_taken_gradient = False
        if callable(keywords.get("closure")):
            return arguments, {
                **keywords,
                "closure": self._watching(optimizer, keywords["closure"]),
            }
        if arguments[1:] and callable(arguments[1]):
            return (arguments[0], self._watching(optimizer, arguments[1]), *arguments[2:]), keywords
        self._take_gradient(optimizer)
        return None

    def _watching(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, the step's gradient is the one that its first call leaves."""

        def watched(*arguments: Any, **keywords: Any) -> Any:
            loss = closure(*arguments, **keywords)
            if not self._has_taken_gradient:
                self._take_gradient(optimizer)
            return loss

        return watched

    def _take_gradient(self, optimizer: Optimizer) -> None:
        turn, recorder = self._steps.total(), self._recorder
        self._has_taken_gradient, self._intake = True, recorder.intake
        self._parts = [dict(part) for part in recorder.parts if part]
        stepped = self._stepped = self._name_parameters(optimizer)
        gradients = {name: p.grad for name, p in stepped.items() if p.grad is not None}
        seen = self._sketches(gradients)
        self._ours: dict[str, _Sketches] = {
            START: {} if turn else self._sketches(recorder.parameters() | stepped),
            GRADIENT: {name: recorder.looped.get(id(stepped[name]), seen[name]) for name in seen},
            STEPPED: seen,
        }
        self._settings, self._is_gradient_nan = _settings(optimizer), _has_nan(gradients.values())
        self._reference = self._reference_for(turn, gradients)
        thinning = self._reference["thinning"]
        for name, thinned in self._reference["gradients"].items():
            if name in stepped:
                sketch.impose(stepped[name], thinned, thinning, turn)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        scope, recorder, orders = self._scope, self._recorder, self._orders
        if self._depth or scope.alone or scope.taking_turns:
            return
        if not self._has_taken_gradient:
            self._take_gradient(optimizer)
        self._ours[WEIGHT] = self._sketches(recorder.parameters() | self._stepped)
        self._ours[BUFFER] = self._sketches(recorder.buffers())
        turn, first = self._steps.total(), next(iter(self._stepped), "")
        if self._is_reference and self._scope.rank == 0:
            torch.save({**self._reference, "sketches": self._ours}, self._path(turn))
        self._steps[first] += 1
        self._account(self._steps[first]).append_to(orders.log(self._scope.rank))
        recorder.is_spent, self._reference = True, {}
        if self._steps[first] == orders.steps or turn + 1 == orders.enough:
            self._stop()
        self._await_step()

    def _await_step(self) -> None:
        faulthandler.dump_traceback_later(self._orders.timeout / 2, file=self._stack)

    def _reference_for(self, turn: int, gradients: Mapping[str, Tensor]) -> dict[str, Any]:
        if not self._is_reference and self._path(turn).exists():
            return dict(torch.load(self._path(turn), weights_only=True))
        thinning = sketch.thinning_for(gradients.values(), max(1, _ROOM // self._orders.steps))
        thinned = {name: sketch.thin(g, thinning, turn) for name, g in gradients.items()}
        return {"thinning": thinning, "gradients": thinned}

    def _account(self, number: int) -> StepRecord:
        recorder, gradient = self._recorder, self._ours[GRADIENT]
        theirs = self._reference.get("sketches", {})
        keys = [id(parameter) for parameter in self._stepped.values()]
        return StepRecord(
            number,
            call_site(),
            torch.initial_seed(),
            self._bitwise,
            recorder.shared.issuperset(keys),
            bool(gradient),
            self._is_gradient_nan,
            _has_nan(self._stepped.values()),
            self._reference["thinning"],
            self._intake,
            self._settings,
            {kind: sketch.differences(self._ours[kind], theirs[kind]) for kind in theirs},
            sketch.faint(self._ours[STEPPED]),
            sketch.blend(gradient[n][0] if n in gradient else None for n in self._stepped),
            [sketch.blend(map(part.get, keys)) for part in self._parts],
        )

    def _name_parameters(self, optimizer: Optimizer) -> dict[str, Tensor]:
        known = {parameter: name for name, parameter in self._recorder.parameters().items()}
        named = {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                label = f"parameter {len(self._strangers)} {tuple(parameter.shape)}"
                name = known.get(parameter) or self._strangers.setdefault(parameter, label)
                named[name] = parameter
        return named

    def _sketches(self, tensors: Mapping[str, Tensor]) -> _Sketches:
        return {
            name: sketch.sketch(tensor, exact=self._bitwise) for name, tensor in tensors.items()
        }

    def _path(self, turn: int) -> Path:
        return Path(self._orders.reference, f"step{turn}.pt")

    def _stop(self) -> NoReturn:
        self._orders.receipt(self._scope.rank).touch()
        self._scope.world.barrier(_LAST_STEP)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        # No exception: a `finally` in the script might save this model over a trained one.
        os._exit(0)


def _has_nan(tensors: Iterable[Tensor]) -> bool:
    return any(sketch.numbers_of(tensor).isnan().any() for tensor in tensors)


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    found = {}
    for number, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            values = value if isinstance(value, tuple) else (value,)
            if all(isinstance(v, Real) or (torch.is_tensor(v) and v.numel() == 1) for v in values):
                label = f"{name} of group {number}" if number else name
                found[label] = [float(v) for v in values]
    return found


def _keep_temporary_files_in(folder: str) -> None:
    """Loader workers make folders that only a clean exit removes, unless they inherit one."""
    before, tempfile.tempdir = tempfile.tempdir, folder
    try:
        multiprocessing.util.get_temp_dir()
    finally:
        tempfile.tempdir = before
