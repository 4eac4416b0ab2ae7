"""A GAN that writes digits: two models, two optimizers, and two loops over each batch.

    abreast run -n 2 examples/gan.py

The noise is drawn in the loop, so `micro_batch_size` is what makes it the same at any number of
processes. A GAN magnifies the least difference in rounding, so `bitwise=True` leaves none.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()

NOISE = 16


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def generate(count):
    return generator(torch.randn(count, NOISE, device=world.device)).tanh()


world = abreast.init(seed=0, bitwise=True)

images = torch.Tensor(load_digits().data / 8 - 1)
train = world.loader(images, batch_size=64, micro_batch_size=32, shuffle=True, steps=args.steps)

generator = world.replicate(network(NOISE, 64))
critic = world.replicate(network(64, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.99))
meter = world.meter()

for batch in train:
    critic.requires_grad_(True)
    for real in batch:
        fake = generate(len(real)).detach()
        loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()
        loss.backward()
        meter.add({"critic": loss})
    critic_optimizer.step()
    critic_optimizer.zero_grad()

    critic.requires_grad_(False)
    for real in batch:  # The same pieces again, with fresh random numbers.
        loss = F.softplus(-critic(generate(len(real)))).mean()
        loss.backward()
        meter.add({"generator": loss})
    generator_optimizer.step()
    generator_optimizer.zero_grad()

    if train.step % 200 == 0:
        world.print(f"step {train.step:4}", *(f" {k} {v:.3f}" for k, v in meter.mean().items()))
        meter.reset()

shades = ((generate(8).view(8, 8, 8) + 1) * 2).round().long()
for row in shades.transpose(0, 1).tolist():
    world.print("  ".join("".join(" .+#@"[shade] for shade in digit) for digit in row))
