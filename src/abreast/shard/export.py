"""`export`: write a model as safetensors, one tensor at a time, with what `from_pretrained` needs.

Rank 0 writes into a hidden folder, and the files take their names only once all are whole.
"""

from __future__ import annotations

import copy
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.leaves import describe_tensor
from abreast.comm.scope import Scope
from abreast.comm.turns import run_on_main
from abreast.errors import CheckpointError, ConfigError, call_site
from abreast.model.replicate import is_distributed_tensor
from abreast.shard import adapters
from abreast.shard.slices import is_by_rows, local, rows_of
from abreast.shard.weight_files import DTYPES, SINGLE, plain_name, write_weights

NAME = "world.export(model, directory)"

_SAME_MODEL = "Every rank must export the same model."


def export(scope: Scope, model: Any, directory: Any, trainable_only: bool) -> Path:
    group, model = scope.enter(NAME), _bare(model)
    state = model.state_dict(keep_vars=True)
    _refuse_the_unfit(scope, state, directory)
    base, weights, adapter = adapters.split(model, state)
    if adapter and trainable_only:
        if lost := adapters.trained_outside(model, weights):
            raise _refusal(
                f"would lose {lost}, which is trained but no part of the adapter. Leave out "
                "`trainable_only`, or name its module in the adapter's `modules_to_save`."
            )
        weights = {}
    elif trainable_only:
        weights = {name: t for name, t in weights.items() if t.requires_grad or _is_buffer(t)}
        if all(map(_is_buffer, weights.values())):
            raise _refusal("has trainable_only=True, but all parameters are frozen.")
    # The widest first, so that each tensor is aligned in the file.
    named = sorted(_without_ties(base, weights).items(), key=lambda item: -item[1].itemsize)
    weights = {adapters.base_name(plain_name(name)): tensor for name, tensor in named}
    facts = tuple((k, describe_tensor(t.dtype, t.shape)) for k, t in (weights | adapter).items())
    group.barrier(call := Call(NAME, facts, _SAME_MODEL))

    draft = _Draft(directory, is_writing=scope.rank == 0)
    try:
        if weights:
            wholes = (_whole_on_main(scope, tensor) for tensor in weights.values())
            draft.add(lambda folder: _write(folder / SINGLE, weights, wholes))
            for _ in wholes:  # On the other ranks, and on rank 0 after an error.
                pass
        adapter = {name: _whole_on_main(scope, tensor) for name, tensor in adapter.items()}

        def finish() -> Path:
            if not trainable_only:
                draft.add(lambda folder: _write_configuration(base, weights, folder))
            if adapter:
                draft.add(lambda folder: adapters.write(model, adapter, folder))
            return draft.publish()

        path: Path = run_on_main(scope, call, finish)
        return path
    finally:
        draft.discard()


class _Draft:
    """Keeps an error for `publish`, since until then the other ranks expect this one to go on."""

    def __init__(self, directory: Any, is_writing: bool) -> None:
        self._path, self._is_writing = Path(directory).expanduser().absolute(), is_writing
        self._folder: Path | None = None
        self._error: OSError | None = None

    def add(self, write: Callable[[Path], object]) -> None:
        if self._is_writing and self._error is None:
            try:
                if self._folder is None:
                    self._path.mkdir(parents=True, exist_ok=True)
                    self._folder = Path(tempfile.mkdtemp(prefix=".abreast-new-", dir=self._path))
                write(self._folder)
            except OSError as error:
                self._error = error

    def publish(self) -> Path:
        self.add(self._move_up)
        if (error := self._error) is not None:
            reason = error.strerror or error
            raise CheckpointError(f"rank 0 could not export to {self._path}: {reason}.") from error
        return self._path

    def discard(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _move_up(self, folder: Path) -> None:
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            target = self._path / file.relative_to(folder)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


def _write(path: Path, outline: Mapping[str, Tensor], values: Iterator[Tensor]) -> None:
    with open(path, "xb") as file:
        write_weights(file, outline, values)
        file.flush()
        os.fsync(file.fileno())


def _whole_on_main(scope: Scope, tensor: Any) -> Tensor:
    """Return the tensor on the CPU. On the other ranks, the result has no use."""
    if not is_distributed_tensor(tensor):
        whole: Tensor = tensor.detach()
    elif is_by_rows(tensor, scope.size):
        own = local(tensor).contiguous()
        whole = own.new_empty(tensor.shape if scope.rank == 0 else 0)
        parts = [whole[rows_of(len(whole), rank, scope.size)] for rank in range(scope.size)]
        scope.world.gather(None, own, parts)
    else:
        whole = tensor.detach().full_tensor()
    return whole.cpu() if scope.rank == 0 else torch.empty(0)


def _bare(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise _refusal(f"takes a module, not this {type(model).__name__}.")
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _bare(model.module)
    compiled = (child for name, child in model.named_children() if not plain_name(name))
    return model if (inner := next(compiled, None)) is None else _bare(inner)


def _is_buffer(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter)


def _without_ties(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leave out the names that transformers ties again as it loads. Other ties go in twice."""
    declared = getattr(model, "all_tied_weights_keys", None)
    patterns = map(re.escape, declared) if declared else getattr(model, "_tied_weights_keys", None)
    again = re.compile("|".join(patterns or ["(?!)"]))
    tied = {name for name in weights if again.fullmatch(adapters.base_name(plain_name(name)))}
    sources = {id(tensor) for name, tensor in weights.items() if name not in tied}
    return {name: t for name, t in weights.items() if name not in tied or id(t) not in sources}


def _write_configuration(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        largest = max(weights.values(), key=lambda tensor: tensor.numel())
        if largest.is_floating_point():
            setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", largest.dtype)
        config.save_pretrained(folder)
        if getattr(model, "generation_config", None) is not None:
            model.generation_config.save_pretrained(folder)
    elif hasattr(model, "save_config"):  # diffusers
        model.save_config(folder)


def _refuse_the_unfit(scope: Scope, state: Mapping[str, Any], directory: Any) -> None:
    path = os.fspath(directory) if isinstance(directory, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip() or re.match(r"[A-Za-z][\w+.-]+:/", path):
        raise _refusal("takes the path of a folder on a disk, such as 'runs/a/model'.")
    if scope.alone and not scope.on_main:
        raise _refusal("is inside world.map, where each rank would write. Move it out.")
    if not state:
        raise _refusal("was given a model with no parameters.")
    for name, value in state.items():
        if not (isinstance(value, Tensor) and is_plain(value) and value.dtype in DTYPES):
            raise _refusal(
                f"cannot write {name}: safetensors holds only dense tensors with values. "
                "`world.checkpointer` saves more kinds."
            )
        if scope.alone and is_distributed_tensor(value):
            raise _refusal("is inside world.on_main, but a sharded model takes all ranks.")


def _refusal(problem: str) -> ConfigError:
    return ConfigError(f"{NAME} at {call_site()} {problem}")
