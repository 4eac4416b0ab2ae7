"""Models of transformers and peft: filled from files, trained, asked to generate, and exported."""

import pytest
import torch
from safetensors.torch import load_file

import abreast
from harness import launch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SMALL = {"vocab_size": 31, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = SMALL | {"hidden_size": 8, "intermediate_size": 16}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": transformers.GPT2Config(
        n_embd=8, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **SMALL
    ),
    "llama": transformers.LlamaConfig(**LLAMA),
    "mixtral": transformers.MixtralConfig(num_key_value_heads=2, num_local_experts=3, **LLAMA),
}
RUNS = [("gpt2", False), ("llama", True)]
TOKENS = torch.randint(3, 31, (7, 6), generator=torch.Generator().manual_seed(0))
Auto = transformers.AutoModelForCausalLM


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"])
    return peft.get_peft_model(model, config)


def loss(model, tokens):
    logits = model(input_ids=tokens).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def complete(model, number):
    """Each prompt takes another number of passes through the model."""
    prompt = TOKENS[number : number + 1, :2]
    return model.generate(input_ids=prompt, max_new_tokens=1 + number, do_sample=False).tolist()


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5, momentum=0.5)


def on_ranks(folder):
    world, results = abreast.init(seed=0), {}
    for name, has_lora in RUNS:
        if has_lora:
            model = with_lora(Auto.from_pretrained(folder / name, dtype=torch.float64))
            model.gradient_checkpointing_enable()
            world.shard_model(model).train()
        else:
            with torch.device("meta"):
                model = Auto.from_config(CONFIGS[name], dtype=torch.float64)
            world.shard_model(model, weights=folder / name)
        optimizer = sgd(model)
        for batch in world.loader(TOKENS, 5, micro_batch_size=2, steps=4):
            for tokens in batch:
                loss(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        results[name] = world.map(lambda number, model=model: complete(model, number), range(4))
        world.export(model, folder / f"{name} whole")
        if has_lora:
            world.export(model, folder / f"{name} adapter", trainable_only=True)

    # Its rotary frequencies are in no file, its experts lie apart there, and its LoRA is new.
    with torch.device("meta"):
        model = with_lora(Auto.from_config(CONFIGS["mixtral"]))
    world.shard_model(model, weights=folder / "mixtral")
    body = world.shard_model(transformers.AutoModel.from_pretrained(folder / "llama"))
    with torch.no_grad():
        return results, (model(TOKENS).logits, hidden_states(body))


def hidden_states(model):
    return model(TOKENS, output_hidden_states=True).hidden_states


def test_they_learn_and_generate_as_in_one_process_and_their_export_loads(tmp_path):
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        Auto.from_config(config, dtype=torch.float64).save_pretrained(
            tmp_path / name, max_shard_size="4KB"
        )
    results = launch(on_ranks, tmp_path, n=3)

    def load(folder):
        model, report = Auto.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        return model

    mixtral = Auto.from_pretrained(tmp_path / "mixtral", dtype=torch.float32)
    expected = mixtral(TOKENS).logits, hidden_states(load("llama"))
    torch.testing.assert_close(results[0][1], expected, rtol=0, atol=1e-6)
    for name, has_lora in RUNS:
        model = with_lora(load(name)) if has_lora else load(name)
        optimizer, before = sgd(model), model(TOKENS).logits
        for tokens in TOKENS.split(5) * 2:
            loss(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        expected = model(TOKENS).logits
        assert (expected - before).abs().max() > 1e-3
        assert all(theirs[name] == [complete(model, n) for n in range(4)] for theirs, _ in results)
        exports = [load(f"{name} whole")]
        if has_lora:
            exports.append(peft.PeftModel.from_pretrained(load(name), tmp_path / f"{name} adapter"))
        for exported in exports:
            # Llama's norms work in float32.
            tolerance = 1e-6 if name == "llama" else 1e-11
            torch.testing.assert_close(exported(TOKENS).logits, expected, rtol=0, atol=tolerance)

    config = transformers.AutoConfig.from_pretrained(tmp_path / "gpt2 whole")
    assert config.architectures == ["GPT2LMHeadModel"]
    assert "lm_head.weight" not in load_file(tmp_path / "gpt2 whole/model.safetensors")
    written = {file.name for file in (tmp_path / "llama adapter").iterdir()}
    assert written == {"adapter_config.json", "adapter_model.safetensors"}
