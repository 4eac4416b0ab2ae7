"""Reading Parquet shards on two ranks, where tokenising is the cost.

A timing is one epoch over Python's manual, in 16 shards, with a byte-pair tokenizer trained on it.
Every rival reads the same Hugging Face streaming dataset, and trains nothing.
"""

import os
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import abreast
from benchmarks.jobs import Rival, Step, take_turns
from benchmarks.timing import command_line, duration, goal, ratio, table

SHARDS, BATCH, DOCUMENTS, CHARACTERS, KEPT = 16, 32, 512, 4000, 256


def write(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import ByteLevelBPETokenizer

    text = "\n".join(topics.values())
    starts = range(0, len(text) - CHARACTERS, (len(text) - CHARACTERS) // DOCUMENTS)[:DOCUMENTS]
    for number in range(SHARDS):
        documents = [text[start : start + CHARACTERS] for start in starts[number::SHARDS]]
        pq.write_table(pa.table({"text": documents}), folder / f"{number:02}.parquet")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], 4000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def dataset(folder: Path) -> Any:
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    files = sorted(map(str, folder.glob("*.parquet")))
    rows = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))
    return rows.map(lambda row: {"ids": tokenizer.encode(row["text"]).ids[:KEPT]})


def collate(rows: list[Any]) -> torch.Tensor:
    return torch.tensor([row["ids"] for row in rows])


def ours(folder: Path, is_sharded: bool) -> Step:
    stream = abreast.ShardedStream(dataset(folder)) if is_sharded else dataset(folder)
    options = {"micro_batch_size": BATCH // 2, "collate_fn": collate, "progress": False}
    loader = abreast.init(seed=0).loader(stream, BATCH, **options)
    return lambda: sum(len(piece) for batch in loader for piece in batch)


def split_by_node(folder: Path) -> Step:
    from datasets.distributed import split_dataset_by_node

    torch.distributed.init_process_group("gloo")
    own = split_dataset_by_node(dataset(folder), int(os.environ["RANK"]), 2)
    loader = torch.utils.data.DataLoader(own, BATCH // 2, collate_fn=collate)
    # In training, the ranks meet after each batch too.
    return lambda: [torch.distributed.barrier() for _ in loader]


def main() -> None:
    options = command_line(__doc__, [], rounds=7)
    os.environ.update(TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        contest = {
            "`ShardedStream`": Rival(partial(ours, folder, True)),
            "the whole stream on each rank": Rival(partial(ours, folder, False)),
            "`split_dataset_by_node`": Rival(partial(split_by_node, folder)),
        }
        (name, own), *peers = take_turns(contest, options.rounds, seconds=0.5).items()
    rows = [
        [peer, duration(times), ratio(times, own), goal(times, own, least=least)]
        for (peer, times), least in zip(peers, (1.8, 0.9), strict=True)
    ]
    table(["", "An epoch", "Our speed-up", "Goal"], [[name, duration(own), "", ""], *rows])


if __name__ == "__main__":
    main()
