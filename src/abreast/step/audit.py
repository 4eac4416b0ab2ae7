"""Watch the first steps of each loop in a script, for code whose result depends on the split.

A `TorchFunctionMode` sees means with a denominator of their own, BatchNorm that is not
synchronised, and calls of `torch.distributed`. After those steps it is gone.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from abreast.comm.differentiable import upstream
from abreast.comm.scope import Scope
from abreast.errors import call_site, warn
from abreast.model.replicas import Replicas
from abreast.pieces import Loop, Piece
from abreast.runtime import torch_private
from abreast.runtime.introspection import argument_of_caller
from abreast.step import means
from abreast.step.means import Mean, Means

_STEPS = 5
_STEPS_WITH_IGNORED_LABELS = 20
_ADDITIONS = (Tensor.add_, Tensor.add, torch.add, Tensor.__add__, Tensor.__iadd__)
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_WITH_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer


class Audit(TorchFunctionMode):
    def __init__(self, scope: Scope, replicas: Replicas) -> None:
        super().__init__()
        self._scope, self._replicas = scope, replicas
        self.done: Counter[Hashable] = Counter()
        """How many steps each loop has had audited."""
        self._longer: set[Hashable] = set()
        self._key: Hashable = None
        self._is_watching = self._is_even = self.is_excused = False
        """Whether the user has said how the backward pass under way is weighted."""
        self.was_compiled = False
        """Once the compiler has traced this mode, it stays, or the code would compile again."""
        self._unwatched: WeakSet[nn.Module] = WeakSet()
        self._replaced: list[tuple[nn.Module, Any]] = []
        self._warned: set[str] = set()
        self._seen: list[tuple[Node, str, Callable[[], Mean | None]]] = []
        self._pieces: list[tuple[int, dict[str, list[Mean]]]] = []
        self._data: Any = None

    def wants(self, key: Hashable) -> bool:
        """Say whether the loop that `key` names is still in its first steps."""
        return self.done[key] < (_STEPS_WITH_IGNORED_LABELS if key in self._longer else _STEPS)

    @staticmethod
    def kinds_to_avoid() -> tuple[type, ...]:
        """A mode would turn off attention's fast path, and make a compiled model compile twice."""
        return _WITH_FAST_PATH + torch_private.compiled_module_kinds()

    def avoid(self, found: Sequence[Any]) -> None:
        """Take note of the modules among `found` in which this mode must be off."""
        modules = [x for x in found if issubclass(type(x), self.kinds_to_avoid())]
        # An object that is still being made has no children yet.
        inner = {m for x in modules if "_modules" in vars(x) for m in list(x.modules())[1:]}
        self._unwatched = WeakSet(module for module in modules if module not in inner)

    def start(self, key: Hashable, is_even: bool) -> None:
        self._key, self._is_even, self._is_watching = key, is_even, self.wants(key)
        self.done[key] += 1
        self._seen, self._pieces = [], []
        if torch_private.compiled_module_kinds() and "_watch" not in vars(self):
            # Between two graphs, the compiler would take these calls for code to compile.
            torch_private.never_compile_alone(Audit.__torch_function__)
            for name in ("_watch", "_before_backward"):
                setattr(self, name, torch.compiler.disable(getattr(self, name)))
        for module in self._unwatched:
            self._replaced.append((module, vars(module).get("forward")))
            vars(module)["forward"] = partial(self._unseen, module.forward)
        torch_private.set_modes([*torch_private.modes(), self])

    def piece(self, piece: Piece) -> None:
        self._seen, self._data = [], piece.data
        self._pieces.append((piece.size, defaultdict(list)))

    def stop(self) -> None:
        torch_private.set_modes([m for m in torch_private.modes() if m is not self])
        self._is_watching, self._seen, self._data = False, [], None
        while self._replaced:
            module, forward = self._replaced.pop()
            vars(module).pop("forward") if forward is None else vars(module).update(forward=forward)

    def report(self) -> tuple[Means, ...]:
        """Return the means of this rank's pieces that had a plain backward pass."""
        return tuple(
            (size, tuple((place, tuple(found)) for place, found in table.items()))
            for size, table in self._pieces
            if table
        )

    def judge(self, pieces: Sequence[Means], loop: Loop) -> None:
        """Given all ranks' pieces, refuse a wrong mean, or warn if no other count would differ."""
        if any(m.may_vary for _, table in pieces for _, found in table for m in found):
            self._longer.add(self._key)
        if (problem := means.find_wrong(pieces)) is None:
            return
        if loop.micro_batch_size and pieces[1:]:
            self._warn("mean", means.explain(problem, "so this is not the whole batch's mean"))
        elif self._scope.size == 1:
            self._warn("mean", means.explain(problem, "so with more processes it is refused"))
        elif pieces[1:]:
            consequence = "so the gradient would depend on the number of processes"
            raise self._scope.refuse(means.explain(problem, consequence))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            self.was_compiled = True
            return func(*args, **kwargs)
        if func in _BACKWARD:
            self._before_backward(args[0])
            return func(*args, **kwargs)
        return self._watch(func, args, kwargs)

    def _watch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.l1_loss and "weight" not in kwargs:  # torch does not pass it on to a mode.
            kwargs = {**kwargs, "weight": argument_of_caller(F.l1_loss, "weight")}
        if not self._is_watching or self._scope.alone or not self._pieces:
            return func(*args, **kwargs)
        if func in _ADDITIONS and isinstance(args[0], Tensor):
            self._replicas.buffers.note_addition(args[0])
        elif getattr(func, "__name__", "").partition(".")[0] == "batch_norm":
            self._before_batch_norm(func, dict(enumerate(args)) | kwargs)
        elif str(getattr(func, "__module__", "")).startswith("torch.distributed.distributed_c10d"):
            self._before_collective(func.__name__)
        result = func(*args, **kwargs)
        is_scalar = type(result) is Tensor and result.ndim == 0 and result.grad_fn is not None
        if is_scalar and func in means.READERS and not torch_private.in_transform():
            # It is read only if a plain backward pass meets it, since that waits for the device.
            arguments = {k: _light(k, x) for k, x in (dict(enumerate(args)) | kwargs).items()}
            known = self._pieces[-1][0], arguments, self._scope.shares_backward
            read = partial(means.READERS[func], *known)
            self._seen.append((result.grad_fn, _place(func.__name__), read))
        return result

    def _unseen(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        modes = torch_private.modes()
        torch_private.set_modes([mode for mode in modes if mode is not self])
        try:
            return forward(*args, **kwargs)
        finally:
            torch_private.set_modes(modes)

    def _before_backward(self, losses: Any) -> None:
        roots = [t.grad_fn for t in (losses if isinstance(losses, (list, tuple)) else [losses])]
        nodes = {node for root in roots if root and self._seen for node in upstream(root)}
        for node, place, read in self._seen:
            if node in nodes and not self.is_excused and (mean := read()):
                self._pieces[-1][1][place].append(mean)
        self._seen = [seen for seen in self._seen if seen[0] not in nodes]
        is_plain = self._is_watching and not (self.is_excused or self._scope.alone)
        if is_plain and self._data is not None and any(r and means.is_compiled(r) for r in roots):
            (size, table), data, self._data = self._pieces[-1], self._data, None
            for place, mean in means.infer(size, data, self._scope.shares_backward).items():
                table[place].append(mean)

    def _before_batch_norm(self, func: Any, arguments: dict[Any, Any]) -> None:
        scope, replicas = self._scope, self._replicas
        places = (1, 3) if func is F.batch_norm else (3, 1)
        running = arguments.get(places[0], arguments.get("running_mean"))
        weight = arguments.get(places[1], arguments.get("weight"))
        if not arguments.get(5, arguments.get("training")) or replicas.norms.is_running():
            return
        # With one row it normalises that row by itself, as in weight standardisation.
        is_over_rows = scope.group.size > 1 and not (len(arguments[0]) == 1 and weight is None)
        if scope.size > 1 and (is_over_rows or running is not None):
            raise scope.refuse(replicas.norms.unsynchronised())
        if scope.size == 1 and running is not None and not replicas.buffers.has_norm(running):
            self._warn(
                "norm", f"{replicas.norms.unsynchronised()}\n\nWith more processes it is refused."
            )

    def _before_collective(self, name: str) -> None:
        scope = self._scope
        if not self._is_even and not scope.heartbeat.is_waiting:
            scope.world.fail_together(
                scope.refuse(
                    f"torch.distributed.{name} is called at {call_site()}, inside `for ... in "
                    "batch`, where the ranks have unequal numbers of pieces. It would wait for "
                    "those with fewer. Use a collective that spans the forward pass:\n\n"
                    "    total = world.sum(x)  # or mean, min, max or concat\n\n"
                    "If the call is a library's, give each rank as many pieces: pass "
                    "drop_last=True, and a batch_size that the ranks can share evenly."
                )
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and self._scope.rank == 0:
            self._warned.add(topic)
            warn(message)


def _light(key: int | str, argument: Any) -> Any:
    """Keep only the shape of scores and the like, which would otherwise be freed by now."""
    is_heavy = isinstance(argument, Tensor) and argument.ndim and argument.is_floating_point()
    return torch.empty(argument.shape, device="meta") if is_heavy and key != "weight" else argument


def _place(name: str) -> str:
    """Name an operation by the user's line, and by the innermost one, which may be a library's."""
    user, inner = call_site(), call_site(nearest=True)
    return f"{name.strip('_')} at {user}" + ("" if inner == user else f" ({inner})")
