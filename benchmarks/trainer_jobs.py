"""Runs of Lightning and of the `transformers` Trainer, under DDP or under abreast.

Each function takes the side, and returns a function that trains once. DDP is tuned as far as its
trainer allows, and both sides have the same whole batch.
"""

import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from abreast.integrations.lightning import AbreastStrategy
from abreast.integrations.transformers import Trainer
from benchmarks.models import WORKS, mlp, optimizer_for
from benchmarks.rivals import TUNED

# Both sides do more in their first steps: DDP rebuilds its buckets, and abreast audits.
WARM_UP = 6
GPTS = {"small GPT-2": (64, 2, 32), "larger GPT-2": (256, 4, 32)}
STEPS = {"small MLP": 58, "large MLP": 8, "small GPT-2": 20, "larger GPT-2": 6}

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
transformers.logging.set_verbosity_error()
warnings.filterwarnings("ignore")


def _ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Lightning takes WORLD_SIZE away.


def _median_step(moments: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(moments[WARM_UP - 1 :]))


def _flat(model: nn.Module) -> list[float]:
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, optimizer: Callable[[nn.Module], Any]) -> None:
        super().__init__()
        self.net, self.make_optimizer = net, optimizer
        self.moments: list[float] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.moments.append(time.perf_counter())

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return self.make_optimizer(self.net)


def _lightning(side: str, **options: Any) -> tuple[L.Trainer, int]:
    """Return the Trainer, and what the whole batch must be divided by for its DataLoader."""
    strategy = {"abreast": AbreastStrategy, "DDP": partial(DDPStrategy, **TUNED)}.get(side)
    trainer = L.Trainer(
        strategy=strategy() if strategy else "auto",
        accelerator="cpu",
        devices=_ranks(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    return trainer, _ranks() if side == "DDP" else 1


def time_lightning(side: str, name: str) -> float:
    work, steps = WORKS[name], WARM_UP + STEPS[name]
    module = Classifier(work.model(), optimizer_for)
    trainer, parts = _lightning(side, max_steps=steps, limit_val_batches=0)
    trainer.fit(module, DataLoader(work.dataset(), work.batch_size // parts, shuffle=True))
    return _median_step(module.moments)


def train_lightning(side: str) -> tuple[list[float], float]:
    torch.manual_seed(0)
    x = torch.randn(100, 10, dtype=torch.float64)
    module = Classifier(mlp(10, 32).double(), lambda net: torch.optim.SGD(net.parameters(), 0.1))
    trainer, parts = _lightning(side, max_epochs=3, precision="64-true")
    loader = DataLoader(TensorDataset(x, x.argmax(1)), 24 // parts)
    trainer.fit(module, loader)
    return _flat(module), trainer.validate(module, loader, verbose=False)[0]["val_loss"]


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.moments: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.moments.append(time.perf_counter())


def _transformers(
    side: str, model: Any, data: Any, batch_size: int, passes: int, **options: Any
) -> Any:
    """Each process takes one forward pass. In one process they are accumulated."""
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_size // passes,
            gradient_accumulation_steps=1 if side == "DDP" else passes,
            use_cpu=True,
            ddp_find_unused_parameters=False,
            ddp_broadcast_buffers=False,
            ddp_static_graph=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        kind = Trainer if side == "abreast" else transformers.Trainer
        trainer = kind(model, args, train_dataset=data, eval_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return trainer


def time_transformers(side: str, name: str) -> float:
    (width, layers, length), steps = GPTS[name], WARM_UP + STEPS[name]
    config = transformers.GPT2Config(vocab_size=1000, n_embd=width, n_layer=layers, n_head=4)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (8 * steps, length))]
    model = transformers.GPT2LMHeadModel(config)
    trainer = _transformers(side, model, data, 8, passes=2, max_steps=steps, learning_rate=1e-6)
    return _median_step(trainer.pop_callback(Clock).moments)


def train_transformers(side: str) -> tuple[list[float], float]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=50, num_attention_heads=2, **sizes, **drops)
    model = transformers.BertForTokenClassification(config).double()
    rows = torch.randint(50, (100, 8))
    data = [{"input_ids": row, "labels": (row % 2).masked_fill(row > 35, -100)} for row in rows]
    options = {"optim": "sgd", "learning_rate": 0.1, "train_sampling_strategy": "sequential"}
    trainer = _transformers(side, model, data, 24, passes=3, num_train_epochs=3, **options)
    return _flat(model), trainer.evaluate()["eval_loss"]


JOBS = {
    "Lightning": (time_lightning, train_lightning),
    "transformers": (time_transformers, train_transformers),
}


def run(trainer: str, is_timed: bool, *arguments: str) -> Any:
    return JOBS[trainer][not is_timed](*arguments)
