"""Let `DistributedDataParallel`, which only calls `forward`, run a LightningModule's steps."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abreast.errors import ConfigError
from abreast.nested import flatten
from abreast.runtime.torch_private import rebuild_buckets

_Wrapper = TypeVar("_Wrapper", bound="_LightningModuleWrapperBase")

# The trainer's flags, in the order in which they count, and the step that each calls for.
_STEPS = {
    "training": "training_step",
    "testing": "test_step",
    "sanity_checking": "validation_step",
    "validating": "validation_step",
    "predicting": "predict_step",
}
_IGNORED = "_ddp_params_and_buffers_to_ignore"


def _is_lightning(module: Any) -> bool:
    return isinstance(module, nn.Module) and hasattr(module, "_trainer")


def _find_lightning(module: Any) -> Any:
    return next(filter(_is_lightning, (module, getattr(module, "module", None))), None)


class _LightningModuleWrapperBase(nn.Module):
    """Its `forward` is the step that the trainer is at.

    `forward_module` is a LightningModule, or has one at `.module`.
    """

    def __init__(self, forward_module: nn.Module | None) -> None:
        super().__init__()
        if _find_lightning(forward_module) is None:
            raise ConfigError(
                "`forward_module` must be a LightningModule, or have one at `.module`, "
                f"but it is a {type(forward_module).__name__}."
            )
        self._forward_module: Any = forward_module
        self._device = torch.device("cpu")
        self._dtype: torch.dtype | str = torch.get_default_dtype()
        # DDP looks for this list on the module that it is given, and matches whole paths.
        ignored = getattr(forward_module, _IGNORED, ())
        setattr(self, _IGNORED, [f"_forward_module.{path}" for path in ignored])

    @property
    def lightning_module(self) -> Any:
        return _find_lightning(self._forward_module)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        trainer = module._trainer
        flag = None if trainer is None else next((f for f in _STEPS if getattr(trainer, f)), None)
        if flag is None:
            return self._forward_module(*inputs, **kwargs)
        output = getattr(self._forward_module, _STEPS[flag])(*inputs, **kwargs)
        if flag == "training" and not module.automatic_optimization:
            # The step has run its own backward passes, so DDP must not prepare for another.
            trainer.model.require_backward_grad_sync = False
        return output

    @property
    def device(self) -> torch.device:
        if self._device.type == "cuda" and self._device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self._device

    @property
    def dtype(self) -> torch.dtype | str:
        return self._dtype

    def to(self: _Wrapper, *args: Any, **kwargs: Any) -> _Wrapper:
        super().to(*args, **kwargs)
        for given in (*args, *kwargs.values()):
            if isinstance(given, Tensor):
                self._record(_device=given.device, _dtype=given.dtype)
            elif isinstance(given, torch.dtype):
                self._record(_dtype=given)
            elif isinstance(given, (str, int, torch.device)) and not isinstance(given, bool):
                self._record(_device=torch.device(given))
        return self

    def cpu(self: _Wrapper) -> _Wrapper:
        return super().cpu()._record(_device=torch.device("cpu"))

    def cuda(self: _Wrapper, device: int | torch.device | None = None) -> _Wrapper:
        device = torch.cuda.current_device() if device is None else device
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return super().cuda(target)._record(_device=target)

    def type(self: _Wrapper, dst_type: torch.dtype | str) -> _Wrapper:
        return super().type(dst_type)._record(_dtype=dst_type)

    def float(self: _Wrapper) -> _Wrapper:
        return super().float()._record(_dtype=torch.float32)

    def double(self: _Wrapper) -> _Wrapper:
        return super().double()._record(_dtype=torch.float64)

    def half(self: _Wrapper) -> _Wrapper:
        return super().half()._record(_dtype=torch.float16)

    def _record(self: _Wrapper, **attributes: Any) -> _Wrapper:
        """LightningModules remember their device and dtype, and torch does not tell a child."""
        for module in self.modules():
            is_wrapper = isinstance(module, _LightningModuleWrapperBase)
            if is_wrapper or module is self._forward_module or _is_lightning(module):
                vars(module).update(attributes)
        return self


class LightningDistributedModule(_LightningModuleWrapperBase):
    """The wrapper to hand to `DistributedDataParallel`. `pl_module` is an older keyword."""

    def __init__(
        self, forward_module: nn.Module | None = None, pl_module: nn.Module | None = None
    ) -> None:
        if pl_module is not None:
            message = "`pl_module` is deprecated. Pass it as `forward_module`."
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        super().__init__(forward_module if pl_module is None else pl_module)


def _find_tensors(obj: Any) -> list[Tensor]:
    """Return the tensors in a nested value, depth first."""
    return [leaf for leaf in flatten(obj)[0] if isinstance(leaf, Tensor)]


def prepare_for_backward(model: DistributedDataParallel, output: Any) -> None:
    """Ready `model` to average the gradients of `output`, as the end of its `forward` does."""
    will_average = torch.is_grad_enabled() and bool(model.require_backward_grad_sync)
    model.require_forward_param_sync = will_average
    if will_average:
        tensors = _find_tensors(output) if model.find_unused_parameters else []
        rebuild_buckets(model)
        model.reducer.prepare_for_backward(tensors)
