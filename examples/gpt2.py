"""Fine-tune all of GPT-2 with no process ever holding the whole model, then export it.

    pip install transformers
    abreast run -n 2 examples/gpt2.py

The first run downloads 550 MB from the Hugging Face hub. Stop it at any time, and it goes on with
any number of processes. `from_pretrained("runs/gpt2/export")` loads the result.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="openai-community/gpt2", help="on the hub, or a folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--folder", type=Path, default="runs/gpt2")
args = parser.parse_args()

FILES, LENGTH = ["config.json", "tokenizer*.json", "model*.safetensors*"], 64
PROMPTS = ["A class", "If an exception is raised, the", "The return value"]


def loss(tokens):
    return model(tokens, labels=tokens).loss


def evaluate():
    model.eval()
    meter = world.meter()
    world.map(lambda tokens: meter.add({"loss": loss(tokens)}), test)
    return meter.mean()["loss"]


def complete(prompt):
    inputs = tokenizer(prompt, return_tensors="pt").to(world.device)
    tokens = model.generate(**inputs, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


world = abreast.init(seed=0)

with world.main_first():  # One process downloads, and the others find it in the cache.
    is_local = Path(args.model).is_dir()
    source = args.model if is_local else snapshot_download(args.model, allow_patterns=FILES)
tokenizer = AutoTokenizer.from_pretrained(source)
with torch.device("meta"):  # Shapes only. Each process reads its own rows from the files.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source))
world.shard_model(model, weights=source)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

manual = " ".join(" ".join(topics.values()).split())  # Python's reference manual.
tokens = torch.tensor(tokenizer(manual, verbose=False).input_ids)
rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
test = world.loader(rows[:6], 6)
train = world.loader(rows[6:], 4, micro_batch_size=2, shuffle=True, steps=args.steps)

state = {"model": model, "optimizer": optimizer, "train": train}
saver = world.checkpointer(args.folder, state, every=10, keep=1)
saver.restore()

before = evaluate()
model.train()
for batch in train:
    for tokens in batch:
        loss(tokens).backward()
    world.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
after = evaluate()
world.print(f"held-out loss {before:.4f} before, {after:.4f} after")
world.print(*map(repr, world.map(complete, PROMPTS)), sep="\n")

exported = world.export(model, args.folder / "export")
world.on_main(tokenizer.save_pretrained, exported)
