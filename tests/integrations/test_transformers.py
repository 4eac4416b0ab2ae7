"""The `transformers` Trainer on N processes gives what the stock one gives in one."""

import pytest
from torch.testing import assert_close

import abreast

pytestmark = pytest.mark.timeout(400)

# These models take their loss or their norms in float32, whatever their own dtype.
IN_FLOAT32 = {"micro-batches", "spread", "peft", "max_tokens", "stream", "seq2seq"}


@pytest.fixture(scope="module")
def stock(job, tmp_path_factory):
    return job("transformers_jobs.cases", tmp_path_factory.mktemp("stock"), True, n=1)[0]


def compare(results, stock):
    for result in results:
        for name, found in result.items():
            tolerance = 2e-6 if name in IN_FLOAT32 else 1e-12
            assert_close({name: found}, {name: stock[name]}, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("n", [1, 2, 3])
def test_weights_logs_and_predictions_are_those_of_one_process(job, stock, tmp_path, n, capfd):
    results = job("transformers_jobs.cases", tmp_path, False, n=n)

    assert stock["micro-batches"]["logged"][-1]["step"] == 6  # It has stopped early.
    assert results[0].keys() == stock.keys()
    compare(results, stock)
    assert capfd.readouterr().err.count("each optimizer step takes 9 samples") == 1


def test_bitwise_gives_one_hash_at_any_count_and_across_a_kill(job, tmp_path):
    (one,) = job("transformers_jobs.shuffled", tmp_path / "one", n=1)
    with pytest.raises(abreast.RankFailed, match="SIGKILL"):
        job("transformers_jobs.shuffled", killed := tmp_path / "killed", None, 7, n=2)
    (killed / "checkpoint-8").mkdir()  # As a kill during a save leaves it.
    runs = [
        (tmp_path / "whole",),
        (tmp_path / "edge", str(killed / "checkpoint-4")),
        (killed, True),
    ]

    assert job("transformers_jobs.each_shuffled", runs, n=3) == [[one] * 3] * 3


def test_what_cannot_be_exact_is_refused_by_name(job, tmp_path):
    expected = {
        "idle": "Trainer(..., batch_size=16)",
        "step": "`Stepping.training_step`",
        "class weights": "Trainer(..., batch_size=16)",
        "finding": "`auto_find_batch_size`",
        "sampler": "batch_rebalance",
        "size": "batch_size",
        "release": "has no `object.create_accelerator_and_postprocess`",
    }
    found = job("transformers_jobs.refusals", tmp_path, False, n=2)[1]
    found |= job("transformers_jobs.refusals", tmp_path, True, n=2)[1]

    assert [name for name, text in expected.items() if text not in found.get(name, "")] == []


def test_a_sharded_model_gives_what_one_process_gives(job, stock, tmp_path):
    results = job("transformers_jobs.cases", tmp_path, False, True, n=3)

    assert list(results[0]) == ["micro-batches", "spread", "peft"]
    compare(results, stock)


def test_sharded_or_not_a_run_has_the_same_bits_and_resumes_as_the_other(job, tmp_path):
    whole, sharded, shard = tmp_path / "whole", tmp_path / "sharded", {"shard": True}
    first = job("transformers_jobs.each_shuffled", [(whole,), (sharded, None, None, shard)], n=2)
    runs = [
        (tmp_path / "a", str(sharded / "checkpoint-6"), None, shard),
        (tmp_path / "b", str(sharded / "checkpoint-6")),
        (tmp_path / "c", str(whole / "checkpoint-6"), None, shard),
    ]
    resumed = job("transformers_jobs.each_shuffled", runs, n=3)

    assert not (sharded / "checkpoint-6/optimizer.pt").exists()
    assert first[0] + resumed[0] == [first[0][0]] * 5
