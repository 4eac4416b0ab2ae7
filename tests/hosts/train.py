"""The one script that every launcher runs. It crawls while there is a file named `slow`."""

import atexit
import hashlib
import os
import socket
import time

import torch
import torch.nn.functional as F
from torch import nn

import abreast

world = abreast.init(seed=0, bitwise=True)
data = torch.utils.data.TensorDataset(torch.randn(1190, 8), torch.randint(3, (1190,)))
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 3))
model = world.replicate(model)
optimizer = torch.optim.AdamW(model.parameters())
train = world.loader(data, 20, micro_batch_size=5, shuffle=True, progress=False)
state = {"model": model, "optimizer": optimizer, "train": train}
saver = world.checkpointer("run", state, every=int(os.environ.get("SAVE_EVERY", 1000)))
saver.restore()

if world.rank == 1 and "LINGER" in os.environ:
    # One rank is slow to end, and has closed its checkpointer when the launcher signals it.
    atexit.register(time.sleep, 5)
    atexit.register(saver.close)

hosts, start = world.gather(socket.gethostname()), train.step
world.print(f"began at step {start} on {' '.join(hosts)}", flush=True)
for _ in range(train.epoch, 2):
    for batch in train:
        for x, y in batch:
            F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if train.step == start + 3:
            saver.wait()
            world.print("under way", flush=True)
        if train.step >= start + 3 and os.path.exists("slow"):
            world.print(f"did step {train.step}", flush=True)
            time.sleep(1)

weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
world.print(f"ended on {hashlib.sha256(weights).hexdigest()}", flush=True)
