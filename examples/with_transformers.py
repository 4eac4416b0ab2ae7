"""Train a small GPT-2 on Python's reference manual with the Trainer. One import is abreast's.

    pip install "abreast[transformers]"
    abreast run -n 3 examples/with_transformers.py

A batch is 32 lines at any number of processes, and every token in it counts alike.
"""

import argparse
from pydoc_data.topics import topics

import transformers

from abreast.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--folder", default="runs/with_transformers")
options = parser.parse_args()

tokenizer = transformers.ByT5Tokenizer()  # Bytes, so there is nothing to download.
lines = sorted({line.strip() for text in topics.values() for line in text.splitlines()})
samples = [tokenizer(line[:100]) for line in lines if len(line.split()) >= 4]

transformers.set_seed(0)
ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=2, n_head=2, **ends)
args = transformers.TrainingArguments(
    options.folder,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    max_steps=options.steps,
    learning_rate=0.005,
    logging_steps=50,
)
trainer = Trainer(
    transformers.GPT2LMHeadModel(config),
    args,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[sample for number, sample in enumerate(samples) if number % 100],
    eval_dataset=samples[::100],
)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()
