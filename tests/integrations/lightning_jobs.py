"""Lightning scripts, which run under the stock strategy or under ours."""

import logging
import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler
from torchmetrics import AUROC, Accuracy, MetricCollection

import abreast
from abreast.integrations.lightning import AbreastStrategy

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning|torchmetrics")
torch.set_default_dtype(torch.float64)


def samples(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[i] for i in range(len(self.dataset)))


class Classifier(L.LightningModule):
    def __init__(self, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, max(steps, 9))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Everyday(Classifier):
    """Metrics, lists, two validation sets, BatchNorm, and hooks that read what steps give."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8))
        self.accuracy = Accuracy("multiclass", num_classes=3)
        self.scores = MetricCollection([AUROC("multiclass", num_classes=3)])
        self.losses, self.guesses, self.seen = [], [], []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 + dataloader_idx), batch[1]

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch[0])

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(scores := self(x), y)
        self.accuracy(scores, y)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log_dict({"loss": loss, "size": x.abs().mean()}, on_epoch=True, sync_dist=True)
        self.log("rows", float(len(x)), reduce_fx="sum", on_epoch=True, sync_dist=True)
        self.losses.append(loss.item())
        return {"loss": loss, "scores": scores.detach()}

    def on_after_backward(self):
        self.log("gradient", self.net[0].weight.grad.norm())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += [outputs["loss"], outputs["scores"]]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        scores = self(batch[0])
        self.log("val_loss", F.cross_entropy(scores, batch[1]) + batch_idx)
        self.guesses.append(scores)
        self.scores.update(scores, batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.log("spread", self.all_gather(torch.cat(self.guesses)).std(), sync_dist=True)
        self.scores.reset()
        self.guesses.clear()

    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))


class Tagger(Classifier):
    """A mean over the labels that are not ignored."""

    has_count = True

    def training_step(self, batch, batch_idx):
        labels = batch[1].masked_fill(batch[0][:, 3] < -0.3, -100)
        loss = F.cross_entropy(self(batch[0]), labels)
        self.log("loss", loss)
        return {"loss": loss, "loss_count": (labels != -100).sum()} if self.has_count else loss


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch[0].max() > 2 else F.cross_entropy(self(batch[0]), batch[1])


class SecondOrder(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


class Writer(callbacks.BasePredictionWriter):
    def __init__(self, path):
        super().__init__("epoch")
        self.path = Path(path)

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        with self.path.open("a") as file:
            print(batch_indices, file=file)


def trainer_for(strategy, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    usual = {"max_epochs": 2, "logger": History(), "enable_checkpointing": False}
    return L.Trainer(strategy=strategy, accelerator="cpu", **quiet | usual | options)


def cases(folder, is_stock):
    """Batches of 8, 8 and 2: of three ranks, one ends each epoch with no piece."""
    train, val = DataLoader(samples(18), 8), DataLoader(samples(23, 1), 4)
    results = {}

    def fit(name, module, train=train, val=val, micro_batch_size=None, **options):
        strategy = "auto" if is_stock else AbreastStrategy(micro_batch_size=micro_batch_size)
        trainer = trainer_for(strategy, **options)
        trainer.fit(module, train, val)
        results[name] = {
            "weights": module.state_dict(),
            "logged": trainer.logger.rows,
            "steps": trainer.global_step,
        }
        return trainer

    best = callbacks.ModelCheckpoint(folder, monitor="spread")
    trainer = fit(
        "everyday",
        module := Everyday(),
        val=[val, DataLoader(samples(5, 2), 4)],
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[best, Writer(f"{folder}/indices")],
        enable_checkpointing=True,
    )
    results["everyday"] |= {
        "hooks": (module.losses, module.seen),
        "validated": trainer.validate(module, val, verbose=False),
        "tested": trainer.test(module, val, ckpt_path="best", verbose=False),
        "predicted": trainer.predict(module, val),
        "best": best.best_model_score,
    }
    stopping = callbacks.EarlyStopping("val_loss", min_delta=0.15, patience=1)
    fit("stopping", Classifier(), callbacks=[stopping], max_epochs=20, micro_batch_size=3)
    fit("tokens", Tagger(), DataLoader(samples(19), 8), accumulate_grad_batches=2)
    fit("streams", Classifier(), *(DataLoader(Stream(d.dataset), 8) for d in (train, val)))
    fit("limits", Classifier(), limit_train_batches=2, limit_val_batches=4, val_check_interval=1)
    fit("skipping", Skipping())
    fit("closures", SecondOrder())
    return results


class Kill(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)


class Coin(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.net[1].p = 0.1 + 0.4 * torch.rand(()).item()


def shuffled(folder, kind="shuffle", resume=None, kill_at=None):
    """Three epochs of four batches. It saves at every step, validation and epoch."""
    module, data = Coin(nn.Dropout()).float(), samples(41)
    data.tensors = data.tensors[0].float(), data.tensors[1]
    if resume:
        torch.seed()  # All that counts must come from the checkpoint.
    sampler = WeightedRandomSampler(range(1, 42), 41, generator=torch.Generator().manual_seed(1))
    train = {
        "shuffle": DataLoader(data, 12, shuffle=True),
        "sampler": DataLoader(data, 12, sampler=sampler),
        "stream": DataLoader(Stream(data), 12),
        "accumulated": DataLoader(data, 12, shuffle=True),
    }[kind]
    moments = {
        "step": {"every_n_train_steps": 1},
        "val": {"save_on_train_epoch_end": False, "every_n_epochs": 1},
        "epoch": {"save_on_train_epoch_end": True},
    }
    savers = [
        type(name, (callbacks.ModelCheckpoint,), {})(
            folder, name + "-{step}", save_top_k=-1, auto_insert_metric_name=False, **when
        )
        for name, when in moments.items()
    ]
    trainer = trainer_for(
        AbreastStrategy(bitwise=True, micro_batch_size=3),
        max_epochs=3,
        val_check_interval=2,
        accumulate_grad_batches=3 if kind == "accumulated" else 1,
        callbacks=[*savers, Kill(kill_at)],
        enable_checkpointing=True,
    )
    trainer.fit(module, train, DataLoader(data, 16), ckpt_path=resume)
    weights = nn.utils.parameters_to_vector(module.parameters()).detach()
    return weights.numpy().tobytes().hex(), trainer.logger.rows[-2:]


def each_shuffled(runs):
    return [shuffled(*arguments) for arguments in runs]


def between_strategies(folder, is_stock, resume):
    saver = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    strategy, module = "auto" if is_stock else AbreastStrategy(), Classifier()
    trainer = trainer_for(strategy, callbacks=[saver], enable_checkpointing=True)
    trainer.fit(module, DataLoader(samples(18), 8), ckpt_path=resume)
    return module.state_dict()


def refusals():
    train, found = DataLoader(samples(16), 8), {}

    def attempt(name, loader=train, base=Classifier, **members):
        try:
            trainer_for(AbreastStrategy()).fit(type("Module", (base,), members)(), loader)
        except abreast.ConfigError as error:
            found[name] = str(error)

    def counting(self, batch):
        self.total += 1
        return self(batch[0]).mean()

    def appending(self, batch):
        self.sums.append(batch[0].sum())
        return self(batch[0]).mean()

    def listing(self, stage):
        self.sums = []

    attempt("manual", automatic_optimization=False)
    attempt("iterator", training_step=lambda self, dataloader_iter: None)
    attempt("transfer", on_before_batch_transfer=lambda self, batch, index: batch)
    attempt("combined", {"a": train, "b": train})
    attempt(
        "divided", DataLoader(data := samples(8), sampler=torch.utils.data.DistributedSampler(data))
    )
    attempt("count", base=Tagger, has_count=False)
    attempt("changed", on_train_batch_start=lambda self, batch, index: batch[0].add_(1).numel())
    attempt(
        "counter",
        total=0,
        setup=lambda self, stage: setattr(self, "total", 0),
        training_step=counting,
    )
    attempt("sums", setup=listing, training_step=appending)
    attempt("gather", training_step=lambda self, batch: self.all_gather(self(batch[0])).mean())
    attempt("split", DataLoader(torch.utils.data.Subset(data, [abreast.init().rank])))
    with mock.patch("abreast.integrations.lightning.strategy.Strategy", object):
        attempt("release")
    return found
