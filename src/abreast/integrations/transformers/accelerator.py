"""Make each rank's Trainer take itself for the only process, though only rank 0 saves and logs."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from abreast.nested import map_leaves
from abreast.world import World


def stand_alone(args: Any, world: World) -> None:
    """Set what `TrainingArguments` has found out about the processes and the device."""
    args.distributed_state = SimpleNamespace(
        distributed_type=DistributedType.NO,
        num_processes=1,
        process_index=world.rank,
        local_process_index=world.local_rank,
        device=world.device,
    )
    # With more than one GPU in sight, the Trainer would wrap the model in `nn.DataParallel`.
    args._setup_devices, args._n_gpu = world.device, int(world.device.type != "cpu")


class WorldAccelerator(Accelerator):
    """Takes over the settings of `stock`. It wraps no model, divides no data and gathers nothing,
    so that a subclass's own calls give what they give in one process."""

    num_processes = 1
    use_distributed = False

    def __init__(self, stock: Any, world: World) -> None:
        self.__dict__.update(vars(stock))
        self.world = world
        self.run_backward = world.backward
        """The Trainer sets it for each piece."""

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def process_index(self) -> int:
        return self.world.rank

    @property
    def local_process_index(self) -> int:
        return self.world.local_rank

    @property
    def is_main_process(self) -> bool:
        return self.world.is_main

    @property
    def is_local_main_process(self) -> bool:
        return self.world.is_local_main

    def wait_for_everyone(self) -> None:
        self.world.barrier()

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Add mixed precision and compile, as asked. For evaluation, it adds no DDP."""
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, data_loader: Any, *_: Any, **__: Any) -> Any:
        return data_loader

    def backward(self, loss: Tensor, **options: Any) -> None:
        self.run_backward(loss if self.scaler is None else self.scaler.scale(loss))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        if norm_type != 2:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return self.world.clip_grad_norm_(parameters, max_norm)

    def gather(self, tensor: Any) -> Any:
        return map_leaves(lambda x: x[None] if isinstance(x, Tensor) and not x.ndim else x, tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """The Trainer repeats a batch's loss for a full batch, and relies on this to cut it."""
        state, data = self.gradient_state, self.gather(input_data)
        if not (state.end_of_dataloader and state.remainder > 0):
            return data
        return map_leaves(lambda x: x[: state.remainder] if isinstance(x, Tensor) else x, data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor

    def pad_across_processes(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return tensor
