"""Train on a Hugging Face `datasets` table, and write the predictions back as a column.

    pip install datasets
    abreast run -n 3 examples/table.py

The table goes to the loader whole: do not shard it. It is built here from the tumour measurements
that come with scikit-learn, so nothing is downloaded.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import Dataset, load_from_disk
from sklearn.datasets import load_breast_cancer
from torch import nn

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--folder", type=Path, default="runs/table")
args = parser.parse_args()


def build():
    features, labels = load_breast_cancer(return_X_y=True)
    table = Dataset.from_dict({"features": features, "label": labels})
    return table.train_test_split(test_size=0.25, seed=0)


def predict(piece):
    return model(piece["features"]).argmax(1)


world = abreast.init(seed=0)

with world.main_first():  # One process writes the files, and the others map them into memory.
    if not (args.folder / "tumours").exists():
        build().save_to_disk(args.folder / "tumours")
    tables = load_from_disk(args.folder / "tumours")
tensors = tables.with_format("torch")
train = world.loader(tensors["train"], batch_size=32, shuffle=True)

layers = nn.BatchNorm1d(30), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2)
model = world.replicate(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(args.epochs):
    for batch in train:
        for piece in batch:  # A dict of columns, on world.device.
            F.cross_entropy(model(piece["features"]), piece["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()

model.eval()
predictions = world.map(predict, world.loader(tensors["test"], 32))  # One for each row, in order.
scored = tables["test"].add_column("prediction", predictions.tolist())
world.on_main(scored.save_to_disk, args.folder / "scored")
hits = sum(row["prediction"] == row["label"] for row in scored)
world.print(f"{hits} of {len(scored)} right; the predictions are in {args.folder / 'scored'}")
