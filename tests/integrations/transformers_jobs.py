"""Scripts for `transformers`, which run under the stock Trainer or under ours."""

import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import peft
import torch
import torch.nn.functional as F
import transformers as T
from safetensors.torch import load_file
from torch import nn

import abreast
from abreast.integrations.transformers import AbreastMixin, Trainer

T.logging.set_verbosity_error()
T.logging.disable_progress_bar()
warnings.filterwarnings("ignore", module="torch|peft|accelerate")
torch.set_default_dtype(torch.float64)

WORDS = 16
TIMES = ("runtime", "per_second", "preparation_time", "total_flos")


def texts(count, seed=0, by_text=False):
    generator, found = torch.Generator().manual_seed(seed), []
    for length in torch.randint(3, 10, (count,), generator=generator).tolist():
        words = torch.randint(1, WORDS, (length,), generator=generator).tolist()
        tags = [-100 if word % 3 == 0 and i > 1 else word for i, word in enumerate(words)]
        found.append({"input_ids": words, "labels": words[0] % 2 if by_text else tags})
    return found


def collate(samples):
    def padded(name, value):
        rows = [torch.tensor(sample[name]) for sample in samples]
        if not rows[0].ndim:
            return torch.stack(rows)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    words = padded("input_ids", 0)
    return {
        "input_ids": words,
        "attention_mask": words.ne(0).long(),
        "labels": padded("labels", -100),
    }


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def gpt(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=WORDS, initializer_range=0.2, **sizes, **drops)
    )


def bert(kind, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    drops = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(T.BertConfig(vocab_size=WORDS, num_attention_heads=2, **sizes, **drops, **options))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = T.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return T.T5ForConditionalGeneration(config)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def arguments(folder, size, accumulate, kind=T.TrainingArguments, **options):
    usual = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulate,
        "per_device_eval_batch_size": 3,
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",  # Adam would hide a gradient of the wrong scale.
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(folder, **usual | options)


def build(kind, model, args, train, **options):
    trainer = kind(model, args, collate, train, **options)
    trainer.remove_callback(T.PrinterCallback)
    return trainer


def timeless(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(TIMES)}


def checksum(prediction):
    """It changes if a row is missing, repeated or out of place."""
    rows = prediction.predictions.reshape(len(prediction.label_ids), -1).sum(1)
    return {"checksum": sum(place * row for place, row in enumerate(rows, 1)) / 1000}


class OwnLoss:
    """As subclasses are often written: with no use for the count, and a gather for a log."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = self.accelerator.gather(inputs.pop("labels"))
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


class Seq2Seq(AbreastMixin, T.Seq2SeqTrainer):
    pass


def cases(folder, is_stock, sharding=False):
    """Of 19 samples, the last batch is short, and so is its last micro-batch."""
    results, base = {}, T.Trainer if is_stock else Trainer
    if is_stock:
        del os.environ["LOCAL_RANK"]  # Or it would wrap the model in DDP.

    def run(
        name, model, size, accumulate, *, kind=base, data=None, ours=None, more=None, **options
    ):
        by_text = "Sequence" in type(model).__name__
        args = arguments(f"{folder}/{name}", size, accumulate, **options)
        more = {**(more or {}), **({} if is_stock else ours or {})}
        if sharding:
            more["shard"] = True
        test = texts(11, 1, by_text)
        trainer = build(kind, model, args, data or texts(19, 0, by_text), eval_dataset=test, **more)
        trainer.train()
        trainer.evaluate()
        predicted = trainer.predict(test)
        trainer.save_model()
        results[name] = {
            "weights": load_file(next(Path(args.output_dir).glob("*model.safetensors"))),
            "logged": list(map(timeless, trainer.state.log_history)),
            "predicted": (predicted.predictions, predicted.label_ids, timeless(predicted.metrics)),
        }

    scoring = {"compute_metrics": checksum, "preprocess_logits_for_metrics": lambda x, _: x[..., 0]}
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    stopping = {"callbacks": [T.EarlyStoppingCallback(1, 10.0)]}
    tokens = {"include_num_input_tokens_seen": "non_padding"}
    run("micro-batches", gpt(), 2, 4, more=scoring | stopping, **best, **tokens, num_train_epochs=5)
    run("spread", gpt(), 6, 2, max_grad_norm=0.5, train_sampling_strategy="random", use_cpu=True)
    run("peft", lora(gpt()), 9, 1, **best)
    if sharding:
        return results
    run("max_tokens", gpt(), 4, 2, ours={"max_tokens": 18})
    run("stream", gpt(), 2, 4, data=Stream(texts(19)), max_steps=4, dataloader_drop_last=True)
    run("tagger", bert(T.BertForTokenClassification, num_labels=WORDS), 6, 2)
    own = type("Own", (OwnLoss, base), {})
    run(
        "own loss",
        bert(T.BertForSequenceClassification),
        6,
        2,
        kind=own,
        more={"compute_metrics": checksum},
    )
    size, accumulate = (2, 4) if is_stock else (2, 1)
    run(
        "batch_size",
        bert(T.BertForSequenceClassification),
        size,
        accumulate,
        ours={"batch_size": 8},
        dataloader_drop_last=True,
    )
    for row in results["batch_size"]["logged"]:
        del row["epoch"]  # The stock Trainer counts it in micro-batches.
    generating = {"predict_with_generate": True, "generation_max_length": 4}
    args = arguments(f"{folder}/t5", 5, 1, T.Seq2SeqTrainingArguments, **generating)
    trainer = build(T.Seq2SeqTrainer if is_stock else Seq2Seq, t5(), args, texts(11))
    trainer.train()
    results["seq2seq"] = {
        "weights": trainer.model.state_dict(),
        "predicted": trainer.predict(texts(7))[:2],
    }
    return results


class Kill(T.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def shuffled(folder, resume=None, kill_at=None, options=None):
    """Two epochs of four batches. It saves at every second step."""
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    adam = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1.0}
    args = arguments(folder, 2, 4, train_sampling_strategy="random", **saving, **adam)
    more = {"eval_dataset": texts(5), "callbacks": [Kill(kill_at)], **(options or {})}
    trainer = build(Trainer, gpt(0.1).float(), args, texts(27), bitwise=True, **more)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    weights = load_file(f"{folder}/model.safetensors")
    bits = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
    return bits.hex(), list(map(timeless, trainer.state.log_history[:-1]))


def each_shuffled(runs):
    return [shuffled(*run) for run in runs]


def refusals(folder, bitwise):
    found = {}

    def attempt(name, size=2, accumulate=4, kind=Trainer, model=None, more=None, **options):
        model = model or gpt()
        try:
            args, data = (
                arguments(folder, size, accumulate, **options),
                texts(16, 0, model.config.model_type == "bert"),
            )
            build(kind, model, args, data, **more or {}).train()
        except abreast.ConfigError as error:
            found[name] = str(error)

    class Stepping(Trainer):
        def training_step(self, *arguments):
            return super().training_step(*arguments)

    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **_):
            weight = torch.tensor([1.0, 9.0])
            return F.cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], weight)

    if bitwise:
        attempt("idle", 8, 1, more={"bitwise": True})
        return found
    attempt("step", kind=Stepping)
    attempt("class weights", 8, 1, Weighted, bert(T.BertForSequenceClassification))
    attempt("finding", auto_find_batch_size=True)
    attempt("sampler", train_sampling_strategy="batch_rebalance")
    attempt("size", more={"batch_size": 0})
    with mock.patch("transformers.Trainer", object):
        attempt("release")
    return found
