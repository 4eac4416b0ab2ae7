"""Tiny versions of real architectures train at three ranks as in one process.

Each runs as people write it. If that is refused, it runs with the fix that the error shows.
"""

import os
import warnings

import pytest
import torch

import abreast
from harness import ABREAST, launch, run, script

transformers = pytest.importorskip("transformers")

SIZE, BATCH, STEPS = 16, 7, 3  # The last batch leaves a rank with no piece.
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**SMALL, "vocab_size": 30}
IMAGE = {**SMALL, "image_size": 8, "patch_size": 4}


def text():
    ids = torch.randint(3, 30, (SIZE, 6))
    mask = torch.arange(6) < torch.randint(3, 7, (SIZE, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def classes(**inputs):
    return {**inputs, "labels": torch.randint(2, (SIZE,))}


def images(side=8):
    return torch.randn(SIZE, 3, side, side).double()


def labelled(piece):
    return (piece["labels"] != -100).sum()


def shifted(piece):
    return (piece["labels"][:, 1:] != -100).sum()


def build(name):
    """Return a model, its data, and the count that its error would ask for."""
    t = transformers

    def make(kind, **settings):
        return kind(kind.config_class(**settings))

    def gpt2():
        return make(t.GPT2LMHeadModel, vocab_size=30, n_embd=16, n_layer=1, n_head=2)

    match name:
        case "GPT-2":
            return gpt2(), text(), shifted
        case "LoRA":
            import peft

            config = peft.LoraConfig(
                r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False
            )
            return peft.get_peft_model(build("Llama")[0], config), text(), shifted
        case "Llama":
            return make(t.LlamaForCausalLM, **TEXT, num_key_value_heads=1), text(), shifted
        case "Mixtral":
            experts = {"num_local_experts": 4, "experts_implementation": "eager"}
            return (
                make(t.MixtralForCausalLM, **TEXT, **experts, num_key_value_heads=1),
                text(),
                shifted,
            )
        case "BERT, masked":
            return make(t.BertForMaskedLM, **TEXT), text(), labelled
        case "BERT, classes":
            return make(t.BertForSequenceClassification, **TEXT), classes(**text()), None
        case "T5":
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
            model = make(
                t.T5ForConditionalGeneration, vocab_size=30, decoder_start_token_id=0, **sizes
            )
            return model, text(), labelled
        case "ViT":
            return make(t.ViTForImageClassification, **IMAGE), classes(pixel_values=images()), None
        case "ResNet":
            sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
            return (
                make(t.ResNetForImageClassification, **sizes),
                classes(pixel_values=images(16)),
                None,
            )
        case "CLIP":
            words = {**TEXT, "eos_token_id": 2, "bos_token_id": 1}
            model = make(t.CLIPModel, text_config=words, vision_config=IMAGE, projection_dim=8)
            return model, {"input_ids": text()["input_ids"], "pixel_values": images()}, None
        case "Whisper":
            sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
            sizes = {f"{s}_{k}": v for s in ("encoder", "decoder") for k, v in sides.items()}
            ids = dict.fromkeys(
                ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1
            )
            model = make(
                t.WhisperForConditionalGeneration,
                vocab_size=30, d_model=16, num_mel_bins=4, max_source_positions=4, **sizes, **ids,
            )  # fmt: skip
            data = {"input_features": torch.randn(SIZE, 4, 8).double(), "labels": text()["labels"]}
            return model, data, labelled
        case "SAM":
            vision = {
                **IMAGE,
                "output_channels": 16,
                "mlp_dim": 16,
                "num_pos_feats": 8,
                "window_size": 2,
            }
            prompts = {
                "hidden_size": 16,
                "image_size": 8,
                "patch_size": 4,
                "mask_input_channels": 4,
            }
            decoder = {
                "hidden_size": 16,
                "mlp_dim": 16,
                "num_attention_heads": 2,
                "iou_head_hidden_dim": 8,
            }
            model = make(
                t.SamModel,
                vision_config={**vision, "global_attn_indexes": [0], "initializer_range": 0.02},
                prompt_encoder_config=prompts,
                mask_decoder_config=decoder,
            )
            return (
                model,
                {"pixel_values": images(), "input_points": torch.rand(SIZE, 1, 1, 2).double()},
                None,
            )


def loss_of(name, model, piece, concat=lambda x: x, offset=0):
    output = model(**piece)
    if name == "SAM":
        return (output.pred_masks - 1).square().mean() + (output.iou_scores - 1).square().mean()
    if name == "CLIP":
        scores = output.text_embeds @ concat(output.image_embeds).T * model.logit_scale.exp()
        return torch.nn.functional.cross_entropy(scores, offset + torch.arange(len(scores)))
    return output.loss


def prepare(name):
    torch.manual_seed(0)
    model, data, count = build(name)
    for module in model.modules():  # Dropout's masks depend on the pieces.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    return model.double().train(), data, count, torch.optim.SGD(model.parameters(), 0.1)


def train(name, with_count):
    world = abreast.init()
    model, data, count, optimizer = prepare(name)
    world.replicate(model)
    samples = [{key: column[row] for key, column in data.items()} for row in range(SIZE)]
    for batch in world.loader(samples, BATCH):
        for piece in batch:
            loss = loss_of(name, model, piece, world.concat, batch.offset)
            world.backward(loss, count=count(piece)) if with_count else loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


NAMES = [
    *("GPT-2", "Llama", "Mixtral", "LoRA", "BERT, masked", "BERT, classes", "T5", "ViT", "ResNet"),
    *("CLIP", "Whisper", "SAM"),
]


@pytest.mark.timeout(400)
def test_each_equals_one_process_after_at_most_the_fix_that_its_error_shows():
    def main():
        warnings.simplefilter("error", abreast.AbreastWarning)
        found = {}
        for name in NAMES:
            try:
                found[name] = train(name, False), False
            except abreast.ConfigError as error:
                assert "world.backward(loss, count=" in str(error), error
                found[name] = train(name, True), True
        return found if os.environ["RANK"] == "2" else None

    found = launch(main, n=3)[2]
    for name in NAMES:
        model, data, count, optimizer = prepare(name)
        start = {key: value.clone() for key, value in model.state_dict().items()}
        for rows in torch.arange(SIZE).split(BATCH):
            loss_of(name, model, {key: column[rows] for key, column in data.items()}).backward()
            optimizer.step()
            optimizer.zero_grad()
        state, was_refused = found[name]
        assert was_refused == (count is not None), name
        # Many of them compute their norms or their loss in float32.
        torch.testing.assert_close({name: state}, {name: model.state_dict()}, rtol=0, atol=1e-6)
        assert max((state[key] - start[key]).abs().max() for key in start) > 1e-4, name


BALANCED = """
    import abreast, torch, transformers

    world = abreast.init(seed=0)
    config = transformers.MixtralConfig(
        vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, num_local_experts=4,
        output_router_logits=True, router_aux_loss_coef=1.0,
    )
    model = world.replicate(transformers.MixtralForCausalLM(config))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in world.loader(torch.randint(30, (12, 6)), 6):
        for ids in batch:
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.timeout(400)
def test_check_finds_a_balance_loss_that_spans_the_batch(tmp_path):
    done = run(
        [*ABREAST, "check", "-n", "1,2", "--steps", "1", script(tmp_path, BALANCED)], timeout=350
    )
    assert done.returncode == 1 and "step 1" in done.stdout and "over one piece" in done.stdout, (
        done.stdout + done.stderr
    )
