"""Every name of torch's that is not public API.

`tests/test_torch_private.py` holds each to the behaviour that is relied on. Where a later torch
lacks one, there is a slower way that gives the same result, or else an error that says so.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from abreast.errors import AbreastError


def _lacks(name: str) -> AbreastError:
    return AbreastError(
        f"torch {torch.__version__} has no `{name}`, which this release of abreast needs here. "
        "Upgrade abreast, or install an earlier torch."
    )


def _find(path: str, otherwise: Any = None) -> Any:
    """Return `torch.<path>`, or `otherwise`, which by default raises when it is called."""

    def refuse(*arguments: Any) -> NoReturn:
        raise _lacks(f"torch.{path}")

    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise or refuse


def _one_by_one(method: Callable[..., object]) -> Callable[..., object]:
    def each(targets: Sequence[Tensor], others: Any) -> list[object]:
        is_list = isinstance(others, Sequence)
        return [method(t, others[k] if is_list else others) for k, t in enumerate(targets)]

    return each


_copy = _find("_foreach_copy_", _one_by_one(Tensor.copy_))
_add = _find("_foreach_add_", _one_by_one(Tensor.add_))
_multiply = _find("_foreach_mul_", _one_by_one(Tensor.mul_))
_zero = _find("_foreach_zero_", lambda tensors: [tensor.zero_() for tensor in tensors])
_norm = _find("_foreach_norm", _one_by_one(torch.linalg.vector_norm))
_queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
_batch_norm_backward = _find("ops.aten.native_batch_norm_backward.default")
_SYNC_KERNELS = "stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt"
_will_execute = _find("_C._will_engine_execute_node")

backward_pass_id: Callable[[], int] = _find("_C._current_graph_task_id")
"""Tells the running backward pass from every other."""

BatchNorm: Any = next(
    kind for kind in torch.nn.BatchNorm1d.__mro__ if issubclass(torch.nn.BatchNorm2d, kind)
)
"""The base of all BatchNorm layers."""


modes: Callable[[], list[Any]] = _find("overrides._get_current_function_mode_stack")
"""Returns the `TorchFunctionMode`s that are on, the outermost first."""
_are_transforms_active = _find("_C._are_functorch_transforms_active")


def in_transform() -> bool:
    """Say whether this runs under one of `torch.func`'s transforms, or with forward-mode AD."""
    return bool(_are_transforms_active() or getattr(forward_ad, "_current_level", -1) >= 0)


def set_modes(wanted: Sequence[Any]) -> None:
    """Put these in place of the modes that are on. `with` can only undo the innermost."""
    for _ in modes():
        _find("overrides._pop_mode")()
    for mode in wanted:
        _find("overrides._push_mode")(mode)


@contextmanager
def outside_any_worker() -> Iterator[None]:
    """Make `get_worker_info` return None, as it does in the main process."""
    worker = torch.utils.data.get_worker_info()
    variables = torch.utils.data.get_worker_info.__globals__
    if worker is not None and variables.get("_worker_info") is not worker:
        raise _lacks("torch.utils.data._utils.worker._worker_info")
    variables["_worker_info"] = None
    try:
        yield
    finally:
        variables["_worker_info"] = worker


def compiled_module_kinds() -> tuple[type, ...]:
    """Return the class of what `torch.compile` makes of a module, if the compiler is loaded."""
    kind = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", None)
    return () if kind is None else (kind,)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Let the compiler, which is loaded, trace `function` only as part of its caller."""
    _find("_dynamo.eval_frame.skip_code", id)(function.__code__)


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    """Say whether a module's own buffer is in its `state_dict`."""
    return name not in getattr(module, "_non_persistent_buffers_set", ())


def version(tensor: Tensor) -> int:
    """Return a number that grows with each change in place."""
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return 0
    except AttributeError:
        raise _lacks("Tensor._version") from None


gradient_version: Callable[[Tensor], int] = version
"""The same without a call in Python, for what was not made in inference mode."""
if hasattr(Tensor, "_version"):
    gradient_version = attrgetter("_version")


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors in one call."""
    _copy(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], terms: list[Tensor] | int) -> None:
    """Add to many tensors in place in one call: a term for each, or one for all."""
    if targets:
        _add(list(targets), terms)


def multiply_each(targets: Sequence[Tensor], factor: float | Tensor) -> None:
    """Multiply many tensors in place, in one call for each dtype and device."""
    kinds: dict[tuple[torch.dtype, torch.device, bool], list[Tensor]] = {}
    for target in targets:
        kinds.setdefault((target.dtype, target.device, target.is_sparse), []).append(target)
    for (dtype, device, is_sparse), alike in kinds.items():
        own = factor
        if isinstance(factor, Tensor):  # CUDA takes one launch only if it has their dtype.
            own = factor.to(device, torch.promote_types(dtype, torch.float32))
        # The CPU gains nothing, and in 16 bits would round the factor first.
        (_one_by_one(Tensor.mul_) if is_sparse or device.type == "cpu" else _multiply)(alike, own)


def zero_each(targets: Sequence[Tensor]) -> None:
    """Fill many dense tensors with zeros in one call."""
    if targets:
        _zero(list(targets))


def largest_of_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the largest magnitude in each of many tensors, or NaN, in one call."""
    return _norm(list(tensors), torch.inf) if tensors else ()


def channel_moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance in `dtype`, by BatchNorm's own kernel."""
    unused = x.new_empty((2, x.shape[1]), dtype=dtype)  # The result gets their dtype.
    mean, variance = _find("batch_norm_update_stats")(x, unused[0], unused[1], 1.0)
    return mean, variance


def channel_sums(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> list[Tensor]:
    """Return each channel's sum of `gradient * (x - mean) * scale`, and of `gradient`."""
    wanted = [False, True, True]
    kernel = _batch_norm_backward
    # The first `scale` stands in for weights, which set only the result's dtype.
    return list(kernel(gradient, x, scale, None, None, mean, scale, True, 0.0, wanted)[1:])


sync_kernels = SimpleNamespace(**{name: _find(f"batch_norm_{name}") for name in _SYNC_KERNELS})
"""The kernels of `SyncBatchNorm`, less their prefix `batch_norm_`."""


@cache
def has_sync_kernels(device_type: str) -> bool:
    try:
        key = _find("_C._dispatch_key_for_device")(device_type)
        has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
        return all(has_kernel(f"aten::batch_norm_{name}", key) for name in _SYNC_KERNELS)
    except (AbreastError, RuntimeError):
        return False


def abort_process_groups() -> None:
    """End the collectives of all of torch's groups, whether or not they are through."""
    _find("distributed.distributed_c10d._abort_process_group", _abort_default_group)()


def _abort_default_group() -> None:
    _find("distributed.group.WORLD.abort")()


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` run at its end."""
    _queue_callback(callback)


def will_accumulate(leaf: Node) -> bool:
    """From within a backward pass, say whether it adds to the `.grad` of this leaf."""
    try:
        return bool(_will_execute(leaf))
    except RuntimeError:  # It is one of the inputs of `autograd.grad`.
        return False


def own_buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of a module's own buffers, which also lists those set to None."""
    try:
        return module._buffers
    except AttributeError:
        raise _lacks("Module._buffers") from None


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Return the live table of a module's own parameters."""
    try:
        return module._parameters
    except AttributeError:
        raise _lacks("Module._parameters") from None


def is_view(tensor: Tensor) -> bool:
    """Say whether autograd knows a tensor as a view of another."""
    return getattr(tensor, "_base", tensor) is not None


def distribute_like(distributed: Any, own: Tensor) -> Tensor:
    """Return a DTensor that is divided as `distributed` is, of which this rank holds `own`."""
    kind, spec = type(distributed), getattr(distributed, "_spec", None)
    if spec is not None and own.dtype == distributed.dtype:  # Making one anew takes far longer.
        result = kind(own, spec, requires_grad=False)
    else:
        layout = {"shape": distributed.shape, "stride": distributed.stride()}
        result = kind.from_local(own, distributed.device_mesh, distributed.placements, **layout)
    return cast("Tensor", result)


def initialise_fsdp(model: Any) -> None:
    """Make this the root of its FSDP modules, as otherwise the first of them to run would be."""
    try:
        initialise = model._get_fsdp_state()._lazy_init
    except AttributeError:
        raise _lacks("FSDPState._lazy_init") from None
    initialise()


def reset_fsdp(model: Any, sharded: Iterable[Tensor]) -> None:
    """Reshard all blocks of a root, and make FSDP forget the passes that it has seen."""
    if hasattr(model, "reset_iter_state"):
        kept = [(p, gradient) for p in sharded if (gradient := p.grad) is not None]
        model.reset_iter_state()
        for parameter, gradient in kept:  # torch 2.16 clears them.
            parameter.grad = gradient
        return
    state = model._get_fsdp_state()  # Earlier releases of torch have only the end of a backward.
    state._state_ctx.iter_forward_root = state._comm_ctx.all_gather_state = None
    for inner in state._state_ctx.all_states:
        if (group := inner._fsdp_param_group) is not None:
            group._training_state, group._all_gather_result = type(inner._training_state).IDLE, None
            group.reshard()
    state._root_post_backward_final_callback()


def unmark_fsdp(module: torch.nn.Module) -> None:
    """transformers looks for this mark, and then makes all ranks generate in step."""
    vars(module).pop("_is_fsdp_managed_module", None)


def split_compiled_graphs(bucket_bytes: int | None) -> None:
    """Have `torch.compile` cut what it compiles from now on at each bucket, as it does for DDP.

    A whole graph gives all its gradients at once, when it is through. None ends this.
    """
    like_ddp: Any = bucket_bytes and SimpleNamespace(bucket_bytes_cap=bucket_bytes)
    torch.nn.parallel.DistributedDataParallel._active_ddp_module = like_ddp


def rebuild_buckets(model: torch.nn.parallel.DistributedDataParallel) -> None:
    """Let DDP reorder its buckets, as its own forward pass does before each backward pass."""
    if not hasattr(model.reducer, "_rebuild_buckets"):
        raise _lacks("Reducer._rebuild_buckets")
    model.reducer._rebuild_buckets()
