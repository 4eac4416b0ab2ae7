"""The strategy. Every rank runs Lightning's loops as one process would, and shares the steps."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from lightning.pytorch.utilities import CombinedLoader, rank_zero_only
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from abreast.data.batch import Batch
from abreast.integrations.lightning import processes, refusals
from abreast.integrations.lightning.loaders import EvaluatedBatches, Result, TrainingBatches
from abreast.integrations.lightning.steps import Steps
from abreast.integrations.loaders import loader_arguments
from abreast.integrations.starting import join_world, require_hooks
from abreast.model.combining import Rules
from abreast.order.seeds import derive
from abreast.runtime.randomness import export_state, import_state
from abreast.session import connected, init
from abreast.world import World

_HOOKS = """process_dataloader batch_to_device training_step validation_step test_step predict_step
backward model_to_device load_model_state_dict save_checkpoint on_train_start"""
_KEY = "abreast"


class AbreastStrategy(ParallelStrategy):
    """Gives Lightning's `Trainer` the result of one process, on any number of them.

    Each `DataLoader` describes whole batches. `self.log`, hooks and callbacks see the whole
    batch's values on every rank, and checkpoints resume at any number of processes.

    Args:
        micro_batch_size: Cut each training batch into pieces of this size, whatever the number
            of processes. Without it, each process gets one near-equal piece.
        bitwise: Give the same bits at any number of processes. It needs `micro_batch_size`.
        buffers: As for `world.replicate`.
        reduce_dtype: As for `world.replicate`.
    """

    strategy_name = "abreast"

    def __init__(
        self,
        *,
        micro_batch_size: int | None = None,
        bitwise: bool | None = None,
        buffers: Rules = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        require_hooks("lightning", Strategy, _HOOKS)
        require_hooks("lightning", Trainer, "is_last_batch num_sanity_val_batches")
        super().__init__()
        self.num_nodes = 1
        self._micro_batch_size, self._bitwise = micro_batch_size, bitwise
        self._buffers, self._reduce_dtype = buffers, reduce_dtype
        self._has_joined = False
        self._seed: int | None = None
        self._resumed: Mapping[str, Any] = {}
        self._training: TrainingBatches | None = None
        self._running: Steps | None = None

    # Processes

    @property
    def world(self) -> World:
        return init()

    @property
    def global_rank(self) -> int:
        return processes.numbers(len(self.parallel_devices or ()), self.num_nodes).rank

    @property
    def local_rank(self) -> int:
        return processes.numbers(len(self.parallel_devices or ()), self.num_nodes).local_rank

    @property
    def world_size(self) -> int:
        return processes.numbers(len(self.parallel_devices or ()), self.num_nodes).size

    @property
    def node_rank(self) -> int:
        connection = connected()
        return self.global_rank // (
            connection.local_size if connection else len(self.parallel_devices or ()) or 1
        )

    @property
    def root_device(self) -> torch.device:
        if self._has_joined:
            return self.world.device
        devices: list[torch.device] = self.parallel_devices
        if self.world_size == 1 or (len(devices) > 1 and self.local_rank < len(devices)):
            return devices[self.local_rank]
        return torch.device(devices[0].type)  # The launcher has more ranks than `devices=` names.

    def set_world_ranks(self) -> None:
        rank_zero_only.rank = self.global_rank

    def setup_environment(self) -> None:
        refusals.check_module(self.lightning_module)
        if not self._has_joined:
            processes.start(len(self.parallel_devices), self.num_nodes)
            join_world(self.root_device, self._bitwise)
            self._has_joined = True
        if self._seed is None:
            self._seed = self.world.broadcast(int(torch.randint(2**62, (), device="cpu")))
        self._resumed = {}
        self.set_world_ranks()
        super().setup_environment()
        # Values are whole without it.
        warnings.filterwarnings("ignore", r"It is recommended to use `self\.log\(.*sync_dist=True")
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def model_to_device(self) -> None:
        module = self.lightning_module.to(self.root_device)
        self.world.replicate(module, buffers=self._buffers, reduce_dtype=self._reduce_dtype)
        if scaler := getattr(self.precision_plugin, "scaler", None):
            self.world.replicate(scaler)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._running = Steps(self.world, trainer, self._prepare, bool(self._micro_batch_size))
        if not self.is_global_zero:  # Every rank has every prediction, and one writes it.
            kept = [c for c in trainer.callbacks if not isinstance(c, BasePredictionWriter)]
            trainer.callbacks[:] = kept

    def teardown(self) -> None:
        if self._running is not None:
            self._running.metrics.release()
        self._running = None
        Strategy.teardown(self)  # The cluster environment's would take WORLD_SIZE away.

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the module may take its trainer along, but not a loader in mid-epoch."""
        return {**super().__getstate__(), "_training": None, "_running": None}

    # Collectives. Outside a step, every rank already has what one process would have.

    def barrier(self, name: str | None = None) -> None:
        if self._has_joined:
            self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.world.broadcast(obj, src) if self._has_joined else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = self.world.sum(int(decision))
        return votes == self.world.size if all else votes > 0

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._running and self._running.is_in_the_loop:
            raise refusals.collective("strategy.reduce", "sum")
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._running and self._running.is_in_the_loop:
            raise refusals.collective("self.all_gather", "concat")
        return tensor.unsqueeze(0)

    # Data

    def process_dataloader(self, dataloader: Any) -> Any:
        world, trainer = self.world, self.lightning_module.trainer
        # Lightning puts what this returns into the user's `CombinedLoader`, which may come again.
        dataloader = getattr(dataloader, "_original", dataloader)
        arguments = loader_arguments(world, dataloader)
        if not trainer.training:
            return EvaluatedBatches(dataloader, world.loader(**arguments), world, self._plan)
        refusals.check_training(trainer, world.bitwise, self._micro_batch_size)
        loader = world.loader(**arguments, micro_batch_size=self._micro_batch_size, seed=self._seed)
        saved = self._resumed.get("place") if self._training is None else None
        self._training = TrainingBatches(dataloader, loader, trainer, saved)
        return self._training

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        if isinstance(batch, (Batch, Result)):
            return self._steps.receive(
                batch.get() if isinstance(batch, Result) else batch, self._stage
            )
        refusals.check_uncombined(batch)
        return super().batch_to_device(batch, device, dataloader_idx)

    def _prepare(self, piece: Any, index: int) -> Any:
        return super().batch_to_device(self.precision_plugin.convert_input(piece), None, index)

    # Steps

    @property
    def _steps(self) -> Steps:
        assert self._running is not None
        return self._running

    @property
    def _stage(self) -> str:
        stage = self.lightning_module.trainer.state.stage.value
        return "validation" if stage in ("sanity_check", "validate") else str(stage)

    def training_step(self, batch: Any, *arguments: Any) -> Any:
        assert self._training is not None
        self._training.note_step()
        step = super().training_step
        size = self._training.loader.batch_size
        return self._steps.train(lambda piece: step(piece, *arguments), size)

    def backward(self, closure_loss: Tensor, optimizer: Any, *_: Any, **__: Any) -> Tensor:
        loss = self.precision_plugin.pre_backward(closure_loss, self.lightning_module)
        self._steps.add_gradients()
        return self.precision_plugin.post_backward(loss, self.lightning_module)  # type: ignore[no-any-return]

    def validation_step(self, *_: Any, **__: Any) -> Any:
        return self._steps.repeat("validation")

    def test_step(self, *_: Any, **__: Any) -> Any:
        return self._steps.repeat("test")

    def predict_step(self, *_: Any, **__: Any) -> Any:
        return self._steps.repeat("predict")

    def _plan(self, batches: EvaluatedBatches) -> tuple[Callable[[Any, int], Any], int, int | None]:
        """Return how to evaluate one of these batches, with which seed, and how many of them."""
        module, stage = self.lightning_module, self._stage
        trainer, prefix = module.trainer, "val" if stage == "validation" else stage
        loaders = CombinedLoader(getattr(trainer, f"{prefix}_dataloaders")).flattened
        index = loaders.index(batches)
        limit = getattr(trainer, f"num_{'sanity_' * trainer.sanity_checking}{prefix}_batches")[
            index
        ]
        step, own = getattr(super(), f"{stage}_step"), getattr(module, f"{stage}_step")
        takes_number = is_param_in_hook_signature(own, "batch_idx", min_args=2)

        def evaluate(batch: Any, number: int) -> Any:
            rest = [number] * takes_number + [index] * (len(loaders) > 1)
            return self._steps.evaluate(stage, lambda ready: step(ready, *rest), batch, index)

        batches.loader.set_epoch(trainer.current_epoch)
        # In `fit` nothing is drawn, since a resumed run may evaluate once more or less.
        is_fitting = trainer.state.fn == "fit"
        moment = trainer.global_step if is_fitting else int(torch.randint(2**62, (), device="cpu"))
        seed = derive(self._seed or 0, zlib.crc32(stage.encode()), index, moment)
        return evaluate, seed, None if limit == float("inf") else limit

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if "optimizer_states" in checkpoint:
            place = self._training.state() if self._training is not None else None
            numbers = export_state(self.root_device)
            checkpoint[_KEY] = {"seed": self._seed, "place": place, "random": numbers}
            checkpoint[_KEY]["gradients"] = self._pending_gradients()
        super().save_checkpoint(checkpoint, *arguments, **options)

    def _pending_gradients(self) -> dict[str, Tensor]:
        """A checkpoint after a validation may fall between two batches that are accumulated."""
        module, trainer = self.lightning_module, self.lightning_module.trainer
        done = trainer.fit_loop.batch_idx + 1
        if trainer.is_last_batch or done % trainer.accumulate_grad_batches == 0:
            return {}
        return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        if self.lightning_module.trainer.state.fn == "fit":
            self._resumed, self._training = checkpoint.get(_KEY, {}), None
            self._seed = self._resumed.get("seed", self._seed)

    def on_train_start(self) -> None:
        if self._resumed:
            import_state(self._resumed["random"], self.root_device)
            for name, gradient in self._resumed["gradients"].items():
                self.lightning_module.get_parameter(name).grad = gradient.to(self.root_device)
