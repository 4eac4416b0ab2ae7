"""Pretrain a small language model on packed text from Parquet shards.

    pip install pyarrow
    abreast run -n 2 examples/pretrain.py

Each process opens only the shards that feed its pieces. Stop it and start it again with another
number of processes: it goes on from its last checkpoint, and ends on the same bits.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--folder", type=Path, default="runs/pretrain")
args = parser.parse_args()

CONTEXT, WIDTH, SHARDS = 64, 64, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, x):
        h = self.embedding(x) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for layer in self.layers:
            h = layer(h, mask, is_causal=True)
        return self.head(h).transpose(1, 2)


def write_corpus(folder):
    """Python's reference manual stands in for a corpus that you already have."""
    folder.mkdir(parents=True, exist_ok=True)
    paragraphs = sorted({part for text in topics.values() for part in text.split("\n\n")})
    for number in range(SHARDS):
        table = pa.table({"text": paragraphs[number::SHARDS]})
        pq.write_table(table, folder / f"{number:03}.parquet")


def read(name):
    """Join a shard's paragraphs, and cut them into rows of equal length."""
    tokens = []
    for rows in pq.ParquetFile(corpus / name).iter_batches(64, columns=["text"]):
        for text in rows["text"].to_pylist():
            tokens += f"{text}\n\n".encode()
            while len(tokens) > CONTEXT:
                yield torch.tensor(tokens[: CONTEXT + 1])
                del tokens[:CONTEXT]


def loss_of(rows, reduction="mean"):
    return F.cross_entropy(model(rows[:, :-1]), rows[:, 1:], reduction=reduction)


world = abreast.init(seed=0, bitwise=True)

corpus = args.folder / "corpus"
world.on_main(write_corpus, corpus)
held_out, *names = sorted(path.name for path in corpus.glob("*.parquet"))
stream = abreast.ShardedStream(names, read, buffer=64)
# Four micro-batches, each fed by shards of its own: work for up to four processes.
train = world.loader(stream, 16, micro_batch_size=4, shuffle=True, steps=args.steps)

model = world.replicate(Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
meter = world.meter()
state = {"model": model, "optimizer": optimizer, "train": train, "meter": meter}
saver = world.checkpointer(args.folder / "checkpoints", state, every=100)
saver.restore()

for batch in train:
    for rows in batch:
        loss = loss_of(rows)
        loss.backward()
        meter.add({"bits": loss / math.log(2)})
    optimizer.step()
    optimizer.zero_grad()
    if train.step % 50 == 0:
        world.print(f"step {train.step:4}  {meter.mean()['bits']:.3f} bits per byte")
        meter.reset()
saver.save()

model.eval()
losses = world.map(lambda rows: loss_of(rows, "none"), world.loader(list(read(held_out)), 32))
bits = losses.mean().item() / math.log(2)
world.print(f"held out   {bits:.3f} bits per byte")
