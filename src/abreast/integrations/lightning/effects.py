"""Record what a step leaves behind on the rank that ran it, and repeat that on every rank.

That is its calls of `self.log`, and what it appends to the module's lists.
"""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from abreast.errors import ConfigError
from abreast.integrations.lightning.combining import (
    Effects,
    Logged,
    Path,
    combine,
    detached,
    is_scalar,
    loss_of,
    merge,
)
from abreast.integrations.lightning.metrics import Metrics
from abreast.nested import map_leaves
from abreast.runtime.introspection import attributes_added_to
from abreast.runtime.torch_private import gradient_version

_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]
_LIGHTNINGS_OWN = frozenset(vars(LightningModule()))


class Recorder:
    def __init__(self, module: Any, metrics: Metrics) -> None:
        self._module, self._metrics = module, metrics
        self._loggers = [m for m in module.modules() if isinstance(m, LightningModule)]
        self._counters = _added_to(type(module))
        self._calls: list[tuple[str, Any, dict[str, Any]]] = []
        self._is_by_sample: dict[Path, bool] = {}
        self._log = torch.compiler.disable(self._keep)

    def record(self, step: Callable[[], Any], rows: int) -> tuple[Any, Effects]:
        """Run `step`, and return its output and what it did, which is undone for now."""
        lists = {path: (found, len(found)) for path, found in self._lists()}
        counters, updates = self._counter_values(), self._metrics.update_counts()
        self._calls = []
        # Lightning has no hook for `log`, so for the length of the step, ours hides the class's.
        for logger in self._loggers:
            vars(logger)["log"] = self._log
        try:
            output = step()
        finally:
            for logger in self._loggers:
                del vars(logger)["log"]
        for name, now in self._counter_values().items():
            if counters.get(name, now) != now:
                raise _counter_refusal(name)
        appended = {}
        for path, found in self._lists():
            before, length = lists.get(path, (found if path[1:] else None, 0))
            if before is found and len(found) > length:
                appended[path] = map_leaves(detached, found[length:])
                del found[length:]
        loss, count = loss_of(output)
        logged = [self._describe(*call) for call in self._calls]
        self._calls = []
        updated = [name for name, n in self._metrics.update_counts().items() if n != updates[name]]
        count = rows if count is None else float(count)
        loss = detached(loss) if is_scalar(loss) else None
        return output, Effects(rows, loss, count, logged, appended, updated)

    def repeat(self, pieces: Sequence[Effects], full_size: int | None) -> None:
        """Do what one step over all these pieces would have done."""
        calls: dict[tuple[str, int], list[tuple[Logged, Effects]]] = defaultdict(list)
        for piece in pieces:
            self._metrics.divide(piece.updated)
            times = Counter[str]()
            for call in piece.logged:
                times[call.name] += 1
                calls[call.name, times[call.name]].append((call, piece))
        self._append(pieces)
        rows = sum(piece.rows for piece in pieces)
        for same in calls.values():
            first = same[0][0]
            value, size = combine(same, full_size)
            if isinstance(value, Tensor):
                value = value.to(self._module.device)
            if first.metric is not None:
                value = self._metrics.with_step_value(first.metric, value)
            self._module.log(first.name, value, **first.options | {"batch_size": size or rows})

    def _append(self, pieces: Sequence[Effects]) -> None:
        for path in {path: None for piece in pieces for path in piece.appended}:
            name, *keys = path
            parts = [piece.appended.get(path, []) for piece in pieces]
            lengths, rows = list(map(len, parts)), [piece.rows for piece in pieces]
            if max(rows) > 1:  # With one row, an item for the piece looks like one for the sample.
                self._is_by_sample[path] = lengths == rows
            if len(set(lengths)) == 1 and not self._is_by_sample.get(path):
                what, columns = f"`self.{name}`", zip(*parts, strict=True)
                items = [merge(column, pieces, what, guess=False) for column in columns]
            else:
                items = [item for part in parts for item in part]
            found = getattr(self._module, name)
            (found.setdefault(keys[0], []) if keys else found).extend(items)

    def _keep(self, name: str, value: Any, *options: Any, **more: Any) -> None:
        self._calls.append((name, value, dict(zip(_OPTIONS, options, strict=False)) | more))

    def _describe(self, name: str, value: Any, options: dict[str, Any]) -> Logged:
        options.pop("sync_dist_group", None)  # It could not be sent, and nothing needs it.
        metric = None
        if isinstance(value, Metric):
            metric, value = self._metrics.describe(name, value)
        return Logged(name, options, detached(value), metric)

    def _lists(self) -> Iterator[tuple[Path, list[Any]]]:
        attributes = vars(self._module)
        for name in attributes.keys() - _LIGHTNINGS_OWN:
            if type(value := attributes[name]) is list:
                yield (name,), value
            elif isinstance(value, dict):
                yield from (((name, key), x) for key, x in value.items() if type(x) is list)

    def _counter_values(self) -> dict[str, Any]:
        """The loop settles buffers, but only in training."""
        module, values = self._module, {}
        for name in self._counters:
            value = (
                vars(module).get(name) if module.trainer.training else getattr(module, name, None)
            )
            if isinstance(value, Tensor):
                version = None if value.is_inference() else gradient_version(value)
                values[name] = id(value), version
            elif isinstance(value, Number):
                values[name] = value, None  # type: ignore[assignment]
        return values


def _added_to(kind: type) -> set[str]:
    """Return the attributes to which the user's methods apply `+=`."""
    own = [base for base in kind.__mro__ if base not in LightningModule.__mro__]
    methods = [x for base in own for x in vars(base).values() if inspect.isfunction(x)]
    return {name for method in methods for name in attributes_added_to(method)}


def _counter_refusal(name: str) -> ConfigError:
    return ConfigError(
        f"a step adds to `self.{name}`, but each process runs only a share of the steps, and "
        "would hold a part of the sum. Log it, or append to a list, which all then have:\n\n"
        f'    self.log("{name}", value, reduce_fx="sum", on_epoch=True)\n'
        "    self.values.append(value)"
    )
