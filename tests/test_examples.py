"""Every example learns, and gives what one process gives."""

import functools
import re
import runpy
import sys
from collections import Counter
from math import log2

import pytest
import torch

from harness import IS_THOROUGH, ROOT, launch, run

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.timeout(900)  # These really train, and one downloads a model.


def as_script(name, *arguments):
    torch.set_num_threads(1)  # On a busy machine, threads spend their time waiting for each other.
    sys.argv = [str(EXAMPLES / name), *arguments]
    return runpy.run_path(sys.argv[0], run_name="__main__")


def globals_of(name, arguments, names, dtype):
    torch.set_default_dtype(dtype)
    found = as_script(name, *arguments)
    return {name: found[name].state_dict() if name == "model" else found[name] for name in names}


def example(name, arguments, names, *, n, dtype=torch.float32):
    """Run an example on `n` ranks, and return each rank's globals of the given names."""
    return launch(globals_of, name, arguments.split(), names.split(), dtype, n=n)


def test_the_demo_trains_to_97_percent_and_prints_one_hash(tmp_path):
    done = run([sys.executable, EXAMPLES / "demo.py", "--epochs", "4"], cwd=tmp_path, timeout=800)

    assert done.returncode == 0, done.stderr
    rows = re.findall(r"^ +(\d) +([\d.]+)%  ([0-9a-f]{16})$", done.stdout, re.MULTILINE)
    assert [n for n, _, _ in rows] == ["1", "3"]
    assert rows[0][1:] == rows[1][1:]
    assert float(rows[0][1]) >= 97
    assert "largest difference between the weights: 0\n" in done.stdout
    assert not list(tmp_path.iterdir())


def test_the_demo_notices_one_bit(capsys):
    compare = runpy.run_path(str(EXAMPLES / "demo.py"))["compare"]
    one = torch.ones(3)
    other = torch.tensor([1, 1 + 2**-23, 1])

    def runs(*weights):
        return {n: {"weights": {"w": w}, "accuracy": 1.0} for n, w in enumerate(weights)}

    assert compare(runs(one, one.clone()))
    assert not compare(runs(one, other))
    assert "between the weights: 1.19209e-07" in capsys.readouterr().out


def test_the_language_model_beats_byte_frequencies_at_any_count():
    train = functools.partial(example, "language_model.py", "--steps 60", dtype=torch.float64)
    (one,) = train("model bits lines", n=1)
    three = train("model bits", n=3)

    counts = Counter("".join(f"{line}\n" for line in one.pop("lines")).encode())
    entropy = -sum(c / counts.total() * log2(c / counts.total()) for c in counts.values())
    assert one["bits"] < entropy - 0.3
    torch.testing.assert_close(three, [one] * 3, rtol=0, atol=1e-8)


def test_pretraining_on_shards_learns_and_resumes_with_the_same_bits_at_any_count(tmp_path):
    def train(folder, steps, n):
        return example("pretrain.py", f"--steps {steps} --folder {folder}", "model bits", n=n)

    (one,) = train(tmp_path / "unbroken", 40, n=1)
    train(tmp_path / "resumed", 25, n=2)

    assert one["bits"] < 4.5  # A model that knows nothing needs 8.
    torch.testing.assert_close(train(tmp_path / "resumed", 40, n=3), [one] * 3, rtol=0, atol=0)


def test_the_contrastive_model_finds_partners_at_any_count():
    train = functools.partial(example, "contrastive.py", "--epochs 5", "model recall")
    (one,), three = train(n=1, dtype=torch.float64), train(n=3, dtype=torch.float64)

    assert one["recall"] > 0.5  # Chance is 10 in 450.
    torch.testing.assert_close(three, [one] * 3, rtol=0, atol=1e-10)


def gan(steps):
    found = as_script("gan.py", "--steps", str(steps))
    with torch.no_grad():
        weights = [found[name].state_dict() for name in ("generator", "critic")]
        return weights, found["generate"](500), found["images"]


def test_the_gan_writes_varied_digits_with_the_same_bits_at_any_count():
    (one,), two = launch(gan, 500, n=1), launch(gan, 500, n=2)

    torch.testing.assert_close(two, [one] * 2, rtol=0, atol=0)
    _, fakes, images = one
    # Near real digits, and spread like them: neither noise nor one average digit is both.
    distances = torch.cdist(fakes, images).min(1).values
    assert distances.mean() < 0.7 * torch.cdist(images, images).mean()
    assert fakes.std(0).mean() > 0.7 * images.std(0).mean()


def test_distilgpt2_learns_and_generates_in_order_at_any_count():
    fetch = (
        "import huggingface_hub as hub; hub.snapshot_download("
        "'distilbert/distilgpt2', allow_patterns=['*.json', 'merges.txt', 'model.safetensors'],"
        " ignore_patterns='*/*')"
    )
    if (fetched := run([sys.executable, "-c", fetch], timeout=600)).returncode:
        pytest.skip(f"distilgpt2 cannot be had: {fetched.stderr.strip().splitlines()[-1]}")
    names = "before after completions PROMPTS"
    (one,), two = (example("finetune.py", "--steps 2", names, n=n) for n in (1, 2))

    assert one["after"] < one["before"] - 0.05
    for prompt, completion in zip(one["PROMPTS"], one["completions"], strict=True):
        assert completion.startswith(prompt) and len(completion) > len(prompt)
    for rank in two:
        assert rank["completions"] == one["completions"]
        assert rank["after"] == pytest.approx(one["after"], abs=1e-4)


def fine_tuned_gpt2(source, folder):
    found = as_script("gpt2.py", "--model", source, "--steps", "3", "--folder", folder)
    return found["source"], found["before"], found["after"], found["rows"][:6]


def test_a_sharded_gpt2_learns_and_its_export_loads_in_transformers(tmp_path):
    """A small one with a word for each byte, unless ABREAST_TEST_MATRIX=1 asks for the hub's."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    source = "openai-community/gpt2"
    if not IS_THOROUGH:
        source, words = str(tmp_path / "small"), [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
        sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "bos_token_id": 256, "eos_token_id": 256}
        torch.manual_seed(0)
        small = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=257, **sizes))
        small.save_pretrained(source)
        vocabulary = {word: number for number, word in enumerate(words)}
        transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(source)
    (original, before, after, rows), _ = launch(fine_tuned_gpt2, source, str(tmp_path), n=2)

    assert after < before - 0.005
    for folder, loss in ((original, before), (tmp_path / "export", after)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
        assert model(rows, labels=rows).loss.item() == pytest.approx(loss, abs=1e-4)


def beside_other_libraries(folder):
    """Run both examples in one launch, since their imports take longer than their training."""
    from datasets import load_from_disk
    from sklearn.metrics import f1_score, roc_auc_score
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    table = as_script("table.py", "--folder", f"{folder}/table")
    scored = load_from_disk(f"{folder}/table/scored").with_format("torch")[:]
    assert torch.equal(scored["prediction"], table["model"](scored["features"]).argmax(1))
    assert (scored["prediction"] == scored["label"]).float().mean() > 0.9

    found = as_script("dashboard.py", "--epochs", "2", "--folder", f"{folder}/board")
    found["world"].barrier()
    labels = found["labels"][found["held_out"]]
    chances = found["model"](found["images"][found["held_out"]]).softmax(1).detach()
    expected = {
        **{name: float(score) for name, score in found["scores"].items()},
        "test/f1": f1_score(labels, chances.argmax(1), average="macro"),
        "test/auroc": roc_auc_score(labels, chances, multi_class="ovr"),
    }
    board = EventAccumulator(f"{folder}/board").Reload()
    curves = {name: board.Scalars(name) for name in board.Tags()["scalars"]}
    assert [[point.step for point in curve] for curve in curves.values()] == [[22, 44]] * 4
    return {name: curve[-1].value for name, curve in curves.items()}, expected


def test_a_table_is_scored_in_order_and_tensorboard_gets_the_whole_jobs_metrics(tmp_path):
    results = launch(beside_other_libraries, tmp_path, n=2, env={"HF_HUB_OFFLINE": "1"})

    for logged, expected in results:
        assert logged == pytest.approx(expected, abs=1e-6)
        assert logged["test/f1"] > 0.8
    assert len(list((tmp_path / "board").iterdir())) == 1
