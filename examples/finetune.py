"""Fine-tune DistilGPT2 on Python's reference manual, then complete prompts in order.

    pip install transformers
    abreast run -n 2 examples/finetune.py

The first run downloads 350 MB from the Hugging Face hub. Nothing is wrapped: a piece is the
tokenizer's `BatchEncoding`, the result is a `ModelOutput`, and `generate` is the model's own.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

NAME, IGNORED = "distilbert/distilgpt2", -100
PROMPTS = ["A class", "If an exception is raised, the", "The return value", "Names in a module"]


def collate(lines):
    piece = tokenizer(lines, padding=True, return_tensors="pt")
    piece["labels"] = piece.input_ids.masked_fill(piece.attention_mask == 0, IGNORED)
    return piece


def count_targets(piece):
    return (piece.labels[:, 1:] != IGNORED).sum()  # Nothing predicts a line's first token.


def evaluate():
    model.eval()
    meter = world.meter()
    world.map(lambda piece: meter.add({"loss": model(**piece).loss}, count_targets(piece)), test)
    return meter.mean()["loss"]


def complete(prompt):
    inputs = tokenizer(prompt, return_tensors="pt").to(world.device)
    tokens = model.generate(**inputs, max_new_tokens=12, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


world = abreast.init(seed=0)

with world.main_first():  # One process downloads, and the others find it in the cache.
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model.requires_grad_(False)
model.transformer.h[-2:].requires_grad_(True)  # Only the last two blocks learn.
world.replicate(model)
optimizer = torch.optim.AdamW(model.transformer.h[-2:].parameters(), lr=2e-4)

lines = {line.strip() for text in topics.values() for line in text.splitlines()}
prose = sorted(line for line in lines if len(line.split()) >= 8 and line[0].isalpha())
test = world.loader(prose[::128], 4, collate_fn=collate)
train_lines = [line for number, line in enumerate(prose) if number % 128]
# Pieces of like lines need little padding, and are the same at any number of processes. So are the
# masks of the model's dropout.
by_length = {"lengths": list(map(len, tokenizer(train_lines).input_ids)), "max_tokens": 64}
train = world.loader(
    train_lines, 8, shuffle=True, steps=args.steps, collate_fn=collate, **by_length
)

before = evaluate()
model.train()
for batch in train:
    for piece in batch:
        world.backward(model(**piece).loss, count=count_targets(piece))
    optimizer.step()
    optimizer.zero_grad()
after = evaluate()
world.print(f"held-out loss {before:.4f} before, {after:.4f} after")

completions = world.map(complete, PROMPTS)  # Each goes to whichever process is free.
world.print(*map(repr, completions), sep="\n")
