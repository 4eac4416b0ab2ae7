"""Give one unit of a model its values, just before it is sharded. No rank holds more at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm.codec import is_plain
from abreast.comm.scope import Scope
from abreast.errors import ConfigError, call_site
from abreast.model.replicate import copy_from_main
from abreast.order.seeds import derive
from abreast.runtime.randomness import Snapshot, seed_all
from abreast.runtime.torch_private import own_buffers, version
from abreast.shard import adapters, pretrained
from abreast.shard.choice import NAME, Unit, Weight
from abreast.shard.slices import rows_of
from abreast.shard.weight_files import WeightFiles

Init = Callable[[nn.Module], object]

_INIT = """\
    def init(module):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()

    model = world.shard_model(model, init=init)  # For transformers: init=model._init_weights"""


@dataclass(eq=False)
class _Buffer(Weight):
    def get(self) -> Any:
        module, name = self.places[0]
        return own_buffers(module)[name]

    def put(self, parameter: Any) -> None:
        for module, name in self.places:
            own_buffers(module)[name] = parameter


class Filler:
    """A tensor's values come from `files`, or else from rank 0, or if it has none, from `init`.
    What transformers or peft would compute needs no `init`.

    What can be refused beforehand is refused as this is made, while the model is untouched.
    """

    def __init__(
        self, scope: Scope, root: Unit, files: WeightFiles | None, init: Init | None
    ) -> None:
        self._scope, self._root, self._files, self._init = scope, root, files, init
        self.seed = 0
        self._tensors = {unit: [*unit.weights] for unit in root.walk()}
        self._numbers = {module: n for n, module in enumerate(root.module.modules())}
        buffers: dict[int, _Buffer] = {}
        for unit in root.walk():
            for module, path in unit.modules.items():
                for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
                    if id(tensor) not in buffers:
                        buffers[id(tensor)] = _Buffer(is_whole=True)
                        self._tensors[unit].append(buffers[id(tensor)])
                    buffers[id(tensor)].names.append(f"{path}.{name}".lstrip("."))
                    buffers[id(tensor)].places.append((module, name))
        everything = [weight for weights in self._tensors.values() for weight in weights]
        self._keys = {w: key for w in everything if files and (key := files.key_of(w.names))}
        self._blank = {w for w in everything if w.get().is_meta and w not in self._keys}
        self._known = pretrained.computed_buffers(root.module) | adapters.new_loras(root.module)
        self.may_draw = init is not None or any(type(w) is Weight for w in self._blank)
        self._refuse_the_unfit([weight for weight in everything if weight in self._blank])

    def __call__(self, unit: Unit) -> None:
        scope, weights = self._scope, self._tensors[unit]
        blank = [weight for weight in weights if weight in self._blank]
        given = {w: w.get().detach() for w in weights if w not in self._keys and w not in blank}
        for weight in weights:
            old = weight.get()
            # `init` is called on whole modules, and must not overwrite what was given.
            if weight in given and not (blank and is_plain(old)):
                new = given.pop(weight).to(scope.device)
                new = new if isinstance(weight, _Buffer) else new.contiguous()
            else:
                new = torch.empty(old.shape, dtype=old.dtype, device=scope.device)
            if not isinstance(weight, _Buffer):
                new = nn.Parameter(new, old.requires_grad)
                vars(new).update(vars(old))
            elif not old.is_meta and old.device == scope.device and weight not in given:
                new = old
            weight.put(new)
        if blank:
            self._initialise(unit, blank)
        with torch.no_grad():
            for weight, values in given.items():
                weight.get().copy_(values)
            for weight in filter(self._keys.__contains__, weights):
                self._load(weight)
        common = [w.get() for w in weights if w not in self._keys and w not in blank]
        copy_from_main(scope, [tensor for tensor in common if is_plain(tensor)])

    def _load(self, weight: Weight) -> None:
        assert self._files is not None
        tensor, key = weight.get(), self._keys[weight]
        if weight.is_whole:
            tensor.copy_(self._files.read(key, None))
            return
        rows = rows_of(len(tensor), self._scope.rank, self._scope.size)
        if rows.start < rows.stop:
            tensor[rows].copy_(self._files.read(key, rows))

    def _initialise(self, unit: Unit, blank: list[Weight]) -> None:
        """Every rank makes the whole unit, so the numbers do not depend on how many there are."""
        device, owners = self._scope.device, {module for w in blank for module, _ in w.places}
        inner = [w for u in unit.walk() if u is not unit for w in u.weights if w in self._blank]
        versions = [version(weight.get()) for weight in inner]
        with Snapshot(device), torch.no_grad(), device:
            for weight in blank:
                weight.get().fill_(_mark(weight.get()))
            for module in unit.modules:
                if self._init is not None and not owners.isdisjoint(module.modules()):
                    seed_all(derive(self.seed, self._numbers[module]), device)
                    self._init(module)
            for weight in blank:
                # Last, since an `init` for all linear layers would spoil a new LoRA's zeros.
                if (place := weight.places[0]) in self._known:
                    seed_all(derive(self.seed, self._numbers[place[0]]), device)
                    self._known[place]()
        for weight, before in zip(inner, versions, strict=True):
            if version(weight.get()) != before:
                raise _refusal(
                    f"called `init` on a module outside the block of {weight.names[0]}, and it "
                    "wrote to that parameter, which has no memory then. Let `init` set a module's "
                    "own parameters, as in `module.parameters(recurse=False)`."
                )
        if unset := [weight for weight in blank if _has_mark(weight.get())]:
            raise _refusal(f"called `init`, which left {_listing(unset)} without values.")

    def _refuse_the_unfit(self, blank: list[Weight]) -> None:
        files = self._files
        if files is not None and not self._keys:
            theirs, own = (
                next(iter(files.shapes), "nothing"),
                next(iter(self._root.module.state_dict())),
            )
            raise _refusal(f"finds none of the model in {files.path}: it has {theirs}, not {own}.")
        for weight, key in self._keys.items():
            if files is not None and files.shapes[key] != (shape := tuple(weight.get().shape)):
                raise _refusal(
                    f"finds {key} with the shape {files.shapes[key]} in {files.path}, but the "
                    f"model's {weight.names[0]} has {shape}."
                )
        if self._init is not None and not blank and files is None:
            raise _refusal(
                "has `init`, but the model has its values already. Build it without:\n\n"
                '    with torch.device("meta"):\n        model = Net()'
            )
        blank = [weight for weight in blank if weight.places[0] not in self._known]
        if blank and self._init is None:
            where = f"{files.path} lacks" if files else "the meta device has no values for"
            raise _refusal(
                f"cannot fill the model: {where} {_listing(blank)}. Pass `weights=folder` that "
                f"has them, or say how to make them:\n\n{_INIT}"
            )


def _mark(tensor: Tensor) -> float:
    """Return a value that no `init` gives. Booleans and bytes have none to spare."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return 0 if tensor.itemsize == 1 else torch.iinfo(tensor.dtype).min + 1


def _has_mark(tensor: Tensor) -> bool:
    mark = _mark(tensor)
    return bool(mark and (tensor == mark if isinstance(mark, int) else tensor.isnan()).any())


def _listing(weights: list[Weight]) -> str:
    more = f" and {len(weights) - 3} more" if weights[3:] else ""
    return ", ".join(weight.names[0] for weight in weights[:3]) + more


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"{NAME} at {call_site()} {problem}")
