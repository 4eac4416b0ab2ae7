"""A CNN on scikit-learn's handwritten digits: the same bits at any number of processes.

    abreast run -n 3 examples/digits.py

Dropout, BatchNorm and random augmentation usually tie a result to the number of processes.
Here `micro_batch_size` fixes the pieces, and `bitwise=True` the order in which they are summed.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", help="a file for the weights and the test accuracy")
args = parser.parse_args()


class Jittered(Dataset):
    """Turns, stretches and shifts each image a little. The loader seeds every sample."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index : index + 1]
        warp = torch.eye(2, 3) + 0.05 * torch.randn(1, 2, 3)
        grid = F.affine_grid(warp, image.shape, align_corners=False)
        return F.grid_sample(image, grid, align_corners=False)[0], self.labels[index]


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


world = abreast.init(seed=args.seed, bitwise=True)

digits = load_digits()
images, labels = torch.Tensor(digits.images / 16).unsqueeze(1), torch.tensor(digits.target)
held_out = torch.arange(len(images)) % 4 == 0
train_set = Jittered(images[~held_out], labels[~held_out])
test_set = TensorDataset(images[held_out], labels[held_out])
train = world.loader(train_set, batch_size=72, micro_batch_size=24, shuffle=True)

features = nn.Sequential(block(1, 16), block(16, 32), nn.MaxPool2d(2), block(32, 32), nn.Flatten())
model = world.replicate(nn.Sequential(features, nn.Dropout(0.25), nn.Linear(32 * 4 * 4, 10)))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, args.epochs * len(train))
meter = world.meter()

for epoch in range(args.epochs):
    for batch in train:
        for x, y in batch:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            meter.add({"loss": loss})
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    world.print(f"epoch {epoch + 1:2}  loss {meter.mean()['loss']:.4f}")
    meter.reset()

model.eval()
hits = world.map(lambda xy: model(xy[0]).argmax(1) == xy[1], world.loader(test_set, 128))
accuracy = hits.sum().item() / len(hits)
world.print(f"test accuracy {accuracy:.2%} on {len(hits)} images")
if args.out:
    world.on_main(torch.save, {"weights": model.state_dict(), "accuracy": accuracy}, args.out)
