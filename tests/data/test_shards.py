"""A ShardedStream: each sample once, in one order at any N, and from shards that are read once."""

import gc
import hashlib
import inspect
import json
import os
import random
import signal
import tarfile
import tracemalloc
import warnings
from collections import Counter
from functools import partial, wraps
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

import abreast
from abreast import ShardedStream
from harness import both_transports, failure, launch


def numbered(sizes):
    """Shards whose samples are all different."""
    return [range(1000 * k, 1000 * k + size) for k, size in enumerate(sizes)]


def everything(shards):
    return sorted(sample for shard in shards for sample in shard)


def batches_of(loader, most=None):
    """Each batch as a list of pieces, of all ranks."""
    world = abreast.init()
    return [world.concat(list(batch)) for batch in islice(loader, most)]


def flat(batches):
    return [sample for batch in batches for piece in batch for sample in piece]


def on_a_rank(test):
    """Run a test whose first argument is a world of one, in a process of its own."""

    @wraps(test)
    def outside(**arguments):
        def inside():
            warnings.filterwarnings("ignore", ".*the number of shards is only")
            test(abreast.init(seed=0), **arguments)

        launch(inside, n=1)

    _, *rest = inspect.signature(test).parameters.values()
    outside.__signature__ = inspect.Signature(rest)
    return outside


# Training


class Packer:
    """Filters at random, adds noise from a generator of its own, and packs rows of 5 tokens."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __call__(self, shard):
        tokens = []
        for document in range(shard % 7 * 3):
            if random.random() < 0.25:
                continue
            tokens += [(shard + document) % 16, *torch.randint(16, (document % 4,)).tolist()]
            tokens.append(int(self.generator.integers(16)))
            while len(tokens) >= 5:
                yield torch.tensor(tokens[:5])
                del tokens[:5]


def pretrain(folder=None, dies_at=None, steps=14, **options):
    world = abreast.init(seed=0, bitwise=True)
    model = world.replicate(nn.Sequential(nn.Embedding(16, 4), nn.Dropout(0.1), nn.Linear(4, 16)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    web = ShardedStream(range(11), Packer(), buffer=6)
    code = ShardedStream([101, 102, 103], Packer(), buffer=4)
    stream = ShardedStream.mix([web, code], [3, 1])
    loader = world.loader(stream, 14, micro_batch_size=3, shuffle=True, steps=steps, **options)
    if folder:
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        saver = world.checkpointer(folder, state, every=2)
        saver.restore()
    sizes = set()
    for _ in range(1) if steps else range(loader.epoch, 2):
        for batch in loader:
            for x in batch:
                F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            sizes.add(batch.size)
            if loader.step == dies_at:
                saver.wait()
                world.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    assert sizes == {14} if steps else min(sizes) < 14
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(weights).hexdigest()


@pytest.mark.parametrize("steps", [14, None])
def test_one_hash_at_any_number_of_ranks_and_workers_and_across_kills(tmp_path, steps):
    run = partial(pretrain, steps=steps)
    (expected,) = launch(run, n=1)
    persistent = {"num_workers": 2, "persistent_workers": True}
    for n, options in [(1, {"num_workers": 2}), (2, persistent), (3, {}), (5, {})]:
        assert launch(partial(run, **options), n=n) == [expected] * n
    for n, step, workers in [(2, 3, 2), (5, 7, 0), (1, 12, 0)]:
        with pytest.raises(abreast.RankFailed, match="SIGKILL"):
            launch(partial(run, num_workers=workers), tmp_path, step, n=n)
    assert launch(run, tmp_path, n=3, transport="torch") == [expected] * 3


def keeps_even(samples):
    return default_collate([sample for sample in samples if sample is not None])


@both_transports
def test_the_gradient_is_that_of_the_samples_that_the_batch_holds(transport):
    shards = numbered([9, 0, 2, 14, 5, 1])

    def read(shard):
        return (None if x % 3 == 0 else torch.tensor(x, dtype=torch.float64) for x in shard)

    def run():
        world = abreast.init(seed=0)
        w, seen = world.replicate(nn.Parameter(torch.ones((), dtype=torch.float64))), []
        stream = ShardedStream(shards, read)
        loader = world.loader(stream, 7, micro_batch_size=2, collate_fn=keeps_even)
        for batch in loader:
            own, w.grad = [], None
            for x in batch:
                (w * x).mean().backward()
                own += x.tolist()
            seen.append((world.concat(own), batch.size, w.grad.item()))
        return seen, world.map(lambda x: x, loader).tolist()

    for seen, mapped in launch(run, n=3, transport=transport):
        assert sorted(mapped) == [x for x in everything(shards) if x % 3]
        assert mapped == [x for samples, _, _ in seen for x in samples]
        for samples, size, gradient in seen:
            assert size == len(samples) and gradient == pytest.approx(np.mean(samples), rel=1e-14)


# The order

shard_sizes = st.lists(st.integers(0, 9), min_size=1, max_size=7)
cases = st.fixed_dictionaries(
    {
        "sizes": st.lists(shard_sizes, min_size=1, max_size=2),
        "batch_size": st.integers(1, 12),
        "micro": st.integers(1, 5),
        "buffer": st.sampled_from([0, 1, 3, 20]),
        "shuffle": st.booleans(),
    }
)


def loader_for(world, sizes, batch_size, micro, buffer, shuffle, **options):
    shards = iter(numbered([size for part in sizes for size in part]))
    parts = [ShardedStream(list(islice(shards, len(part))), buffer=buffer) for part in sizes]
    stream = ShardedStream.mix(parts, [2, 1]) if len(parts) > 1 else parts[0]
    options |= {"micro_batch_size": micro, "shuffle": shuffle, "collate_fn": list, "seed": 1}
    return world.loader(stream, batch_size, **options)


@on_a_rank
def test_an_epoch_has_each_sample_once(world):
    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(cases)
    def check(case):
        loader = loader_for(world, **case)
        expected = everything(numbered([size for part in case["sizes"] for size in part]))
        for _ in range(2):
            batches = batches_of(loader)
            assert sorted(flat(batches)) == expected
            assert all(0 < len(piece) <= case["micro"] for batch in batches for piece in batch)

    check()


@on_a_rank
def test_a_loader_goes_on_from_any_batch_as_if_it_had_not_stopped(world):
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(cases.filter(lambda case: all(map(any, case["sizes"]))), st.sampled_from([None, 9]))
    def check(case, steps):
        loader, batches, states = loader_for(world, **case, steps=steps), [], []
        for batch in loader:
            batches.append(list(batch))
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert not steps or [len(flat([batch])) for batch in batches] == [case["batch_size"]] * 9
        for done, state in enumerate(states[:10], 1):
            resumed = loader_for(world, **case, steps=steps)
            resumed.load_state_dict(state)
            assert batches_of(resumed) == batches[done:]

    check()


@on_a_rank
@pytest.mark.filterwarnings("ignore::abreast.AbreastWarning")
def test_a_saved_loader_goes_on_in_the_order_of_release_0_2(world):
    """Users' checkpoints rest on these numbers. Never change them."""
    first = ShardedStream([range(10 * k, 11 * k + 4) for k in range(5)], buffer=3)
    stream = ShardedStream.mix([first, ShardedStream([range(100, 105)])], [3, 1])
    loader = world.loader(stream, 4, micro_batch_size=2, shuffle=True, steps=10)
    source = {
        "order": "shuffled shards",
        "shards": "a mix of [5 from range(0, 4) (checksum eac52dad); "
        "1 from range(100, 105) (checksum 61f3d74e)]",
        "sub-streams (batch_size / micro_batch_size)": 2,
        "buffer": "3, 0",
    }
    bookmark = [3, [[[0, 0, 3, 0], [0, 0, 5, 0]], [[0, 0, 3, 2], [0, 0, 2, 0]]]]
    place = {"seed": 7, "epoch": 0, "position": 12, "step": 3, "bookmark": bookmark}
    loader.load_state_dict({**place, "source": source})

    assert [sample for batch in loader for piece in batch for sample in piece.tolist()] == [
        *(23, 24, 30, 31, 25, 40, 103, 33, 101, 42, 100, 32, 103, 100),
        *(102, 104, 41, 43, 36, 35, 102, 44, 101, 103, 104, 45, 34, 22),
    ]


@on_a_rank
def test_only_shuffle_changes_the_order_and_it_mixes_shards_and_blocks(world):
    stream = ShardedStream(numbered([8] * 6), buffer=4)
    options = {"micro_batch_size": 4, "collate_fn": list}
    plain = world.loader(stream, 4, **options)
    assert flat(batches_of(plain)) == flat(batches_of(plain)) == list(stream)
    shuffled = world.loader(stream, 4, shuffle=True, **options)
    first, second = ([piece for (piece,) in batches_of(shuffled)] for _ in range(2))
    assert [piece[0] // 1000 for piece in first] != [piece[0] // 1000 for piece in second]
    assert all(max(piece) - min(piece) == 3 for piece in first)
    assert len({tuple(np.argsort(piece)) for piece in first + second}) > 8


@on_a_rank
def test_random_numbers_in_read_depend_on_seed_epoch_and_shard_alone(world):
    def noise(seed, batch_size, shuffle):
        stream = ShardedStream(range(4), lambda k: [(k, random.random())], buffer=2)
        options = {"micro_batch_size": 1, "collate_fn": list, "shuffle": shuffle}
        loader = world.loader(stream, batch_size, seed=seed, **options)
        return [number for _ in range(2) for _, number in sorted(flat(batches_of(loader)))]

    before = random.getstate()
    assert noise(0, 1, False) == noise(0, 3, True) == noise(0, 8, True)
    assert len({*noise(0, 1, False), *noise(1, 1, False)}) == 16
    assert random.getstate() == before


@on_a_rank
def test_with_steps_every_shard_gets_its_due_and_a_mix_keeps_its_weights(world):
    uneven = ShardedStream(numbered([2, 2, 2]))
    loader = world.loader(uneven, 2, micro_batch_size=1, collate_fn=list, steps=60)
    assert set(Counter(flat(batches_of(loader))).values()) == {20}
    parts = [ShardedStream([[name] * 5] * 2) for name in "abc"]
    nested = ShardedStream.mix([ShardedStream.mix(parts[:2], [1, 0]), parts[2]], [0.8, 0.2])
    loader = world.loader(nested, 100, micro_batch_size=50, collate_fn=list, steps=40)
    assert Counter(flat(batches_of(loader))) == pytest.approx({"a": 3200, "c": 800}, abs=100)


# What is read, and what is held


def logged(folder, shard):
    with open(folder / "opened", "a") as log:
        log.write(f"{shard.start // 1000}\n")
    yield from shard


def opened(folder):
    counts = Counter(map(int, (folder / "opened").read_text().split()))
    (folder / "opened").unlink()
    return counts


@pytest.mark.parametrize("workers", [0, 2])
def test_all_ranks_together_open_each_shard_once_and_a_resume_only_those_left(tmp_path, workers):
    def run(state, most):
        stream = ShardedStream(numbered([7] * 40), partial(logged, tmp_path), buffer=3)
        options = {"micro_batch_size": 2, "shuffle": True, "collate_fn": list, "seed": 0}
        loader = abreast.init().loader(stream, 8, num_workers=workers, **options)
        if state:
            loader.load_state_dict(state)
        samples = []
        for batch in loader:
            samples += abreast.init().concat(list(batch))
            if loader.step == most:
                return flat([samples]), loader.state_dict()
        return flat([samples]), None

    whole, _ = launch(run, None, None, n=3)[0]
    assert opened(tmp_path) == dict.fromkeys(range(40), 1)
    early, state = launch(run, None, 30, n=2)[0]
    opened(tmp_path)
    late, _ = launch(run, state, None, n=3)[0]
    assert early + late == whole
    again, needed = opened(tmp_path), {sample // 1000 for sample in late}
    # A sub-stream's block may have begun in a shard of which nothing is left.
    assert set(again.values()) == {1} and needed <= set(again) and len(again) <= len(needed) + 4


@on_a_rank
def test_memory_does_not_grow_with_the_corpus(world):
    def peak(shards, samples):
        stream = ShardedStream(range(shards), lambda _: map(bytes, [999] * samples), buffer=50)
        loader = world.loader(stream, 32, micro_batch_size=8, shuffle=True, collate_fn=len)
        gc.collect()
        tracemalloc.start()
        try:
            assert sum(size for batch in loader for size in batch) == shards * samples
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(8, 10)
    assert max(peak(80, 100), peak(8, 1000)) < 1.2 * peak(8, 100)


@on_a_rank
def test_fewer_shards_than_micro_batches_say_once_what_that_costs(world):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = world.loader(ShardedStream(numbered([5, 5])), 10, micro_batch_size=2)
        batches_of(loader), batches_of(loader)
    (warning,) = caught
    assert "read up to 3 times" in str(warning.message) and "5 shards" in str(warning.message)


# Other libraries' readers, which would divide a shard again if they saw a worker


def write_parquet(folder, shards):
    import pyarrow
    import pyarrow.parquet

    folder.mkdir(exist_ok=True)
    for k, shard in enumerate(shards):
        pyarrow.parquet.write_table(pyarrow.table({"x": list(shard)}), folder / f"{k}.parquet")


def hugging_face(folder):
    import datasets

    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))


def web_dataset(path):
    import webdataset

    samples = webdataset.WebDataset(str(path), shardshuffle=False, nodesplitter=None)
    return ({"x": int(sample["txt"])} for sample in samples)


def test_datasets_and_webdataset_lose_no_sample_in_workers(tmp_path):
    shards = numbered([5, 3, 8, 1, 4, 6])
    write_parquet(tmp_path, shards)
    for k, shard in enumerate(shards):
        with tarfile.open(tmp_path / f"{k}.tar", "w") as archive:
            for x in shard:
                entry = tarfile.TarInfo(f"{x}.txt")
                entry.size = len(str(x))
                archive.addfile(entry, BytesIO(str(x).encode()))

    def run():
        world, dataset = abreast.init(seed=0), hugging_face(tmp_path)
        streams = [
            ShardedStream(dataset.filter(lambda row: row["x"] >= 0)),
            ShardedStream(dataset.shuffle(seed=1, buffer_size=3)),
            ShardedStream(sorted(tmp_path.glob("*.tar")), web_dataset),
        ]
        options = {"micro_batch_size": 2, "num_workers": 2, "shuffle": True}
        loaders = [world.loader(stream, 8, **options) for stream in streams]
        return [sorted(world.map(lambda rows: rows["x"], each).tolist()) for each in loaders]

    assert launch(run, n=2) == [[everything(shards)] * 3] * 2


@on_a_rank
def test_a_streaming_dataset_of_other_files_is_refused(world, tmp_path):
    for name in "ab":
        write_parquet(tmp_path / name, numbered([2, 2]))

    def loader(name):
        return world.loader(ShardedStream(hugging_face(tmp_path / name)), 2, micro_batch_size=1)

    loader("a").load_state_dict(loader("a").state_dict())
    with pytest.raises(abreast.ConfigError, match=r"saved with shards .*a/0.parquet.*b/0.parquet"):
        loader("b").load_state_dict(loader("a").state_dict())


# Faults


def read_json(path):
    with open(path) as lines:
        yield from map(json.loads, lines)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", ["FileNotFoundError", "first 3 samples: JSONDecodeError"])
def test_a_bad_shard_is_named_and_the_run_goes_on_once_it_is_mended(tmp_path, fault, workers):
    paths = [tmp_path / f"{k}.jsonl" for k in range(4)]
    for path, shard in zip(paths, numbered([6] * 4), strict=True):
        path.write_text("".join(f"[{x}]\n" for x in shard))

    def run(folder):
        world, seen = abreast.init(seed=0), {"samples": []}
        options = {"micro_batch_size": 2, "collate_fn": list, "num_workers": workers}
        loader = world.loader(ShardedStream(paths, read_json), 4, **options)
        saver = world.checkpointer(folder, {"loader": loader, "seen": seen})
        saver.restore()
        began_at = loader.step
        for batch in loader:
            seen["samples"] += world.concat(list(batch))
            saver.save()
        return began_at, seen["samples"]

    ((_, expected),) = launch(run, tmp_path / "unbroken", n=1)
    content = paths[3].read_text()
    paths[3].unlink() if fault == "FileNotFoundError" else paths[3].write_text(content[:24])
    error = failure(run, tmp_path / "run", n=2)
    assert isinstance(error, abreast.DataError)
    assert f"rank 1 cannot read shard 3 ({paths[3]})" in str(error) and fault in str(error)
    paths[3].write_text(content)
    began_at, samples = launch(run, tmp_path / "run", n=3)[0]
    assert began_at >= 3 and samples == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"names": "abd"}, "saved with shards"),
        ({"names": "acb"}, "saved with shards"),
        ({"micro": 1}, r"saved with sub-streams \(batch_size / micro_batch_size\) 2, but has 4"),
        ({"buffer": 3}, "saved with buffer"),
        ({"shuffle": False}, "saved with order"),
        ({"size": 1}, "saved place"),
    ],
)
@on_a_rank
def test_a_resume_over_other_shards_or_sub_streams_is_refused(world, change, words):
    def loader(names="abc", micro=2, buffer=4, shuffle=True, size=9):
        stream = ShardedStream(list(names), lambda name: range(size), buffer=buffer)
        return world.loader(stream, 4, micro_batch_size=micro, shuffle=shuffle, steps=8)

    saved = loader()
    batches_of(saved, 3)
    changed = loader(**change)
    with pytest.raises(abreast.AbreastError, match=words):
        changed.load_state_dict(saved.state_dict())
        batches_of(changed)


def test_ranks_that_list_their_shards_in_different_orders_are_told():
    def run():
        world = abreast.init()
        stream = ShardedStream(["a", "b"][:: 1 - 2 * world.rank], list)
        batches_of(world.loader(stream, 2, micro_batch_size=1))

    error = failure(run, n=2)
    assert isinstance(error, abreast.OutOfStep) and "2 from b" in str(error)


ONE = ShardedStream([[1, 2]])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ShardedStream("corpus/*.txt", open), "sorted\\(glob"),
        (lambda: ShardedStream(Path("corpus"), open), "list of shards"),
        (lambda: ShardedStream({"a", "b"}, open), "fixed order"),
        (lambda: ShardedStream([], open), "no shards"),
        (lambda: ShardedStream(["a.txt"]), "needs `read`"),
        (lambda: ShardedStream([iter([1])]), "only once"),
        (lambda: ShardedStream(["a"], "text"), "function of a shard"),
        (lambda: ShardedStream(["a"], open, buffer=-1), "buffer"),
        (lambda: ShardedStream.mix([ONE, [1]], [1, 1]), "list of ShardedStreams"),
        (lambda: ShardedStream.mix([ONE, ONE], [1]), "weight for each"),
        (lambda: ShardedStream.mix([ONE, ONE], [0, 0]), "not all zero"),
        (lambda: ShardedStream.mix([ONE, ONE], [1, float("nan")]), "weight for each"),
    ],
)
def test_a_bad_stream_is_refused_with_the_cause(make, words):
    with pytest.raises(abreast.ConfigError, match=words):
        make()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"micro_batch_size": None}, "needs micro_batch_size"),
        ({"drop_last": True}, "With steps="),
        ({"balance": True}, "pack samples"),
        ({"lengths": len, "max_tokens": 9}, "pack samples"),
        ({"sampler": [0]}, "no sampler"),
        ({"steps": 3}, "gives no sample"),
    ],
)
@on_a_rank
def test_what_a_loader_cannot_do_with_it_is_refused_with_the_cause(world, options, words):
    with pytest.raises(abreast.ConfigError, match=words):
        list(world.loader(ShardedStream([[], [], []]), 4, **{"micro_batch_size": 2, **options}))
