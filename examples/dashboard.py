"""Score a classifier with torchmetrics, and log its curves to TensorBoard.

    pip install torchmetrics tensorboard
    abreast run -n 3 examples/dashboard.py
    tensorboard --logdir runs/dashboard

No sample is repeated to fill a batch, so the scores and the curves are those of one process.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--folder", default="runs/dashboard")
args = parser.parse_args()

world = abreast.init(seed=0)

digits = load_digits()
images, labels = torch.Tensor(digits.data / 16), torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 4 == 0
train = world.loader(TensorDataset(images[~held_out], labels[~held_out]), 64, shuffle=True)
test = world.loader(TensorDataset(images[held_out], labels[held_out]), 256)

model = world.replicate(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
meter = world.meter()
# A metric of counts can stay on each rank: `compute` adds them up through torch's default group.
running = MulticlassF1Score(10).to(world.device)
# AUROC keeps every sample, and cannot join a rank that got none. So `map` does the joining.
final = MetricCollection(
    {
        "f1": MulticlassF1Score(10, sync_on_compute=False),
        "auroc": MulticlassAUROC(10, sync_on_compute=False),
    },
    prefix="test/",
).to(world.device)
writer = SummaryWriter(args.folder) if world.is_main else None

for epoch in range(args.epochs):
    for batch in train:
        for x, y in batch:
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            loss.backward()
            meter.add({"train/loss": loss})
            running.update(logits.detach(), y)
        optimizer.step()
        optimizer.zero_grad()

    final.update(*world.map(lambda xy: (model(xy[0]).softmax(1), xy[1]), test))
    # Every rank computes, since that takes all of them. One writes.
    scores = {**meter.mean(), "train/f1": running.compute(), **final.compute()}
    if writer:
        for name, score in scores.items():
            writer.add_scalar(name, score, train.step)
    world.print(f"epoch {epoch + 1:2}", *(f"{k} {v:.4f}" for k, v in scores.items()), sep="  ")
    for metric in (meter, running, final):
        metric.reset()

if writer:
    writer.close()
