"""Let torchmetrics combine their states over ranks that have had unequal shares, or none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from abreast.errors import ConfigError
from abreast.session import init


class _State:
    """Keeps a tensor whole in `world.concat`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Gather:
    """A metric's `dist_sync_fn`. One that only hooks update is whole on every rank already."""

    is_divided = False

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if not self.is_divided:
            return [tensor]
        states = [state.tensor.to(tensor.device) for state in init().concat([_State(tensor)])]
        # A rank with no sample cannot know their shape or dtype.
        return [state for state in states if state.numel()] or states[:1]


class Metrics:
    """The torchmetrics of a module and of its callbacks, until `release`."""

    def __init__(self, module: nn.Module, callbacks: Iterable[Any]) -> None:
        self._metrics: dict[str, Any] = {}
        self._gathers: dict[str, _Gather] = {}
        self._names: dict[int, str] = {}
        self._find("", module, None)
        for callback in callbacks:
            for name, value in vars(callback).items():
                if isinstance(value, (Metric, MetricCollection)):
                    self._find(f"{callback.state_key}.{name}", value, None)
        self._ours = [name for name, m in self._metrics.items() if m.dist_sync_fn is None]
        for name in self._ours:
            self._metrics[name].dist_sync_fn = self._gathers[name]

    def _find(self, name: str, module: nn.Module, gather: _Gather | None) -> None:
        # The members of a collection share their states, and so one verdict.
        if isinstance(module, (Metric, MetricCollection)):
            gather = gather or _Gather()
        if gather and isinstance(module, Metric) and id(module) not in self._names:
            self._metrics[name], self._gathers[name], self._names[id(module)] = module, gather, name
        for key, child in module.named_children():
            self._find(f"{name}.{key}", child, gather)

    def release(self) -> None:
        for name in self._ours:
            self._metrics[name].dist_sync_fn = None

    def update_counts(self) -> dict[str, int]:
        return {name: metric.update_count for name, metric in self._metrics.items()}

    def divide(self, names: Iterable[str]) -> None:
        """Take note that a step has updated these, so that each rank has a part of their state."""
        for name in names:
            self._gathers[name].is_divided = True
            # A rank with no piece has had no update that would clear its cache.
            self._metrics[name].compute_with_cache = False

    @contextmanager
    def spanning_the_pass(self) -> Iterator[None]:
        """In the block, `metric(scores, labels)` is the value of the whole forward pass."""
        metrics, gathers = [self._metrics[name] for name in self._ours], self._gathers.values()
        before = [m.dist_sync_on_step for m in metrics], [g.is_divided for g in gathers]
        _assign(metrics, "dist_sync_on_step", [True] * len(metrics))
        _assign(gathers, "is_divided", [True] * len(gathers))
        try:
            yield
        finally:
            _assign(metrics, "dist_sync_on_step", before[0])
            _assign(gathers, "is_divided", before[1])

    def describe(self, key: str, metric: Any) -> tuple[str, Any]:
        """Return a name that all ranks know it by, and what Lightning would log for the step."""
        if id(metric) not in self._names:
            raise ConfigError(
                f"the metric that is logged as {key!r} was not part of the module when the run "
                "began, so other processes may lack it. Make it in `__init__` or in `setup`:\n\n"
                f"    self.metric = {type(metric).__name__}(...)"
            )
        return self._names[id(metric)], metric._forward_cache

    def with_step_value(self, name: str, value: Any) -> Any:
        metric = self._metrics[name]
        metric._forward_cache = value
        return metric


def _assign(owners: Iterable[Any], name: str, values: Iterable[bool]) -> None:
    for owner, value in zip(owners, values, strict=True):
        vars(owner)[name] = value
