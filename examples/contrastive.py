"""Match the top half of a handwritten digit with its bottom half, as CLIP matches text to images.

    abreast run -n 3 examples/contrastive.py

Every other sample of the batch is a negative, whichever process holds it. `world.concat` fetches
them and sends their gradients back, and BatchNorm takes its statistics from the whole batch.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()


def tower():
    hidden = nn.Linear(32, 128, bias=False), nn.BatchNorm1d(128), nn.GELU()
    return nn.Sequential(*hidden, nn.Linear(128, 32))


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = tower(), tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images):
        top, bottom = images.chunk(2, dim=1)
        return F.normalize(self.top(top)), F.normalize(self.bottom(bottom))


world = abreast.init(seed=0)

images = torch.Tensor(load_digits().data / 16)
held_out = torch.arange(len(images)) % 4 == 0
# No micro-batches here: each would be a forward pass of its own, with only its own negatives.
train = world.loader(images[~held_out], batch_size=128, shuffle=True)

model = world.replicate(Halves())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
meter = world.meter()

for epoch in range(args.epochs):
    for batch in train:
        for x in batch:
            top, bottom = model(x)
            all_tops, all_bottoms = world.concat((top, bottom))
            partners = batch.offset + torch.arange(len(x), device=world.device)
            scale = model.log_scale.exp()
            down = F.cross_entropy(scale * top @ all_bottoms.T, partners)
            up = F.cross_entropy(scale * bottom @ all_tops.T, partners)
            loss = (down + up) / 2
            loss.backward()
            meter.add({"loss": loss})
        optimizer.step()
        optimizer.zero_grad()
    world.print(f"epoch {epoch + 1:2}  loss {meter.mean()['loss']:.4f}")
    meter.reset()

model.eval()
tops, bottoms = world.map(model, world.loader(images[held_out], 128))
best = (tops @ bottoms.T).topk(10).indices.cpu()
recall = (best == torch.arange(len(best))[:, None]).sum().item() / len(best)
world.print(f"of {len(best)} held-out bottoms, the right one is in the best 10 for {recall:.1%}")
