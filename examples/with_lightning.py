"""Classify handwritten digits with Lightning. Only the `strategy=` line is abreast's.

    pip install "abreast[demo,lightning]"
    python examples/with_lightning.py --devices 3
    abreast run -n 3 examples/with_lightning.py

Both give the bits that one process gives, with shuffling, dropout and a short last batch.
"""

import argparse
import hashlib

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

from abreast.integrations.lightning import AbreastStrategy

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


L.seed_everything(0, verbose=False)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
train, held_out = random_split(TensorDataset(images.float() / 16, labels), [0.8, 0.2])

model = Classifier()
trainer = L.Trainer(
    strategy=AbreastStrategy(bitwise=True, micro_batch_size=16),
    devices=args.devices,
    max_epochs=args.epochs,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, DataLoader(train, batch_size=96, shuffle=True), DataLoader(held_out, 64))

weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
accuracy, digest = trainer.callback_metrics["accuracy"], hashlib.sha256(weights).hexdigest()[:16]
trainer.print(f"accuracy {accuracy:.1%}, weights {digest}")
