"""A byte-level language model on the reference manual that ships with Python.

    abreast run -n 3 examples/language_model.py

Lines differ in length. With `lengths=` and `max_tokens=`, each batch is cut into pieces of like
lines, which need little padding. With `count=`, every byte weighs the same in the gradient and in
the log, whichever piece it falls to.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

LONGEST, WIDTH, IGNORED = 80, 64, -100


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, x):
        h = self.embedding(x) + self.positions.weight[: x.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for layer in self.layers:
            h = layer(h, mask, is_causal=True)
        return self.head(h).transpose(1, 2)


def encode(line):
    return list(f"\n{line}\n".encode()[:LONGEST])


def collate(lines):
    """Pad one piece to its own longest line. The targets are the inputs, one byte on."""
    rows = [torch.tensor(encode(line)) for line in lines]
    x = pad_sequence([row[:-1] for row in rows], batch_first=True)
    y = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED)
    return x, y


def losses_by_byte(piece):
    x, y = piece
    return F.cross_entropy(model(x), y, reduction="none")[y != IGNORED]


world = abreast.init(seed=0)

lines = sorted({line.strip() for text in topics.values() for line in text.splitlines()})
train_lines = [line for number, line in enumerate(lines) if number % 20]
by_length = {"lengths": [len(encode(line)) for line in train_lines], "max_tokens": 320}
train = world.loader(
    train_lines, 16, shuffle=True, steps=args.steps, collate_fn=collate, **by_length
)
test = world.loader(lines[::20], 32, collate_fn=collate)

model = world.replicate(Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
meter = world.meter()

for batch in train:  # With `steps=`, this runs on across epochs.
    for x, y in batch:
        loss = F.cross_entropy(model(x), y, ignore_index=IGNORED)
        count = (y != IGNORED).sum()
        world.backward(loss, count=count)
        meter.add({"bits": loss / math.log(2)}, count=count)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The whole batch's gradient is here now.
    optimizer.step()
    optimizer.zero_grad()
    if train.step % 50 == 0:
        world.print(f"step {train.step:4}  {meter.mean()['bits']:.3f} bits per byte")
        meter.reset()

model.eval()
bits = world.map(losses_by_byte, test).mean().item() / math.log(2)
world.print(f"held out   {bits:.3f} bits per byte")
