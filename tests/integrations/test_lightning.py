"""Lightning on N processes gives what its stock Trainer gives in one."""

import pytest
from torch.testing import assert_close

import abreast

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def stock(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return job("lightning_jobs.cases", folder, True, n=1)[0], (folder / "indices").read_text()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_weights_logs_and_predictions_are_those_of_one_process(job, stock, tmp_path, n):
    expected, indices = stock
    results = job("lightning_jobs.cases", tmp_path, False, n=n)

    assert 3 < expected["stopping"]["steps"] < 60
    for result in results:
        assert_close(result, expected, rtol=0, atol=1e-12)
    assert (tmp_path / "indices").read_text() == indices


def test_bitwise_gives_one_hash_at_any_count_and_across_a_kill(job, tmp_path):
    (one,) = job("lightning_jobs.shuffled", tmp_path / "one", n=1)
    with pytest.raises(abreast.RankFailed, match="SIGKILL"):
        job("lightning_jobs.shuffled", tmp_path, "shuffle", None, 7, n=2)
    runs = [(tmp_path / "whole",), (tmp_path / "rest", "shuffle", tmp_path / "step-6.ckpt")]

    assert job("lightning_jobs.each_shuffled", runs, n=3) == [[one] * 2] * 3


def test_a_run_resumes_from_any_moment_at_another_count(job, tmp_path):
    moments = {
        "shuffle": ["step-8", "val-6", "val-8", "epoch-8"],
        "sampler": ["step-9", "epoch-8"],
        "stream": ["step-9", "step-8", "val-8"],
        "accumulated": ["val-4"],  # Two of three batches are in the gradient.
    }
    (wholes,) = job("lightning_jobs.each_shuffled", [(tmp_path / k, k) for k in moments], n=1)
    expected = {kind: bits for kind, (bits, _) in zip(moments, wholes, strict=True)}
    pairs = [(kind, name) for kind, names in moments.items() for name in names]
    runs = [
        (tmp_path / kind / name, kind, tmp_path / kind / f"{name}.ckpt") for kind, name in pairs
    ]
    resumed, _ = job("lightning_jobs.each_shuffled", runs, n=2)

    found = dict(zip(pairs, resumed, strict=True))
    assert [pair for pair, (bits, _) in found.items() if bits != expected[pair[0]]] == []


def test_checkpoints_pass_between_this_strategy_and_the_stock_one(job, tmp_path):
    def train(name, is_stock, resume, n):
        resume = resume and tmp_path / resume
        return job("lightning_jobs.between_strategies", tmp_path / name, is_stock, resume, n=n)[0]

    whole = train("stock", True, None, 1)

    assert_close(train("ours", False, "stock/step=1.ckpt", 2), whole, rtol=0, atol=1e-12)
    assert_close(train("back", True, "ours/step=3.ckpt", 1), whole, rtol=0, atol=1e-12)


def test_what_cannot_be_exact_is_refused_by_name(job):
    expected = {
        "manual": "manual optimization",
        "iterator": "dataloader_iter",
        "transfer": "on_before_batch_transfer",
        "combined": "StackDataset",
        "divided": "DistributedSampler",
        "count": '"loss_count": (labels != -100).sum()',
        "changed": "`on_train_batch_start` has changed the batch",
        "counter": "adds to `self.total`",
        "sums": "appends a number to `self.sums`",
        "gather": "world.concat(x)",
        "split": "split the dataset differently",
        "release": "has no `object.process_dataloader`",
    }
    for found in job("lightning_jobs.refusals", n=2):
        assert [name for name, text in expected.items() if text not in found.get(name, "")] == []
