"""Give a batch the size that it has after `collate_fn` has dropped samples."""

from __future__ import annotations

from bisect import bisect_left

from abreast.comm.fingerprint import Call
from abreast.comm.group import Group
from abreast.data.dealing import Dealt
from abreast.errors import ConfigError, call_site


class Recount:
    """Serves one pass. It makes a round for each batch, until all know that nothing is dropped."""

    def __init__(self, may_drop: bool) -> None:
        self.is_needed, self.has_emptied = may_drop, False

    def __call__(self, group: Group, call: Call, dealt: Dealt, is_shared: bool) -> Dealt:
        """`is_shared` says that the batch is one forward pass, rather than micro-batches."""
        own = {piece.number: piece.size for piece in dealt.pieces}, dealt.may_drop
        reports = group.agree(call, own)
        verdicts = {may_drop for _, may_drop in reports.values}
        self.is_needed = group.size == 1 or True in verdicts or False not in verdicts
        numbered = [sizes for sizes, _ in reports.by_rank().values()]
        held = [list(sizes.values()) for sizes in numbered]
        totals = list(map(sum, held))
        if sum(totals) == dealt.size:
            return dealt
        rank, pieces = group.rank, [piece for piece in dealt.pieces if piece.size]
        holders = [r for r, total in enumerate(totals) if total]
        self.has_emptied |= not holders
        counts = [sum(map(bool, sizes)) for sizes in held]
        if is_shared:
            offset = sum(totals[:rank])
            pieces = [piece._replace(offset=offset, ranks=holders) for piece in pieces]
        else:  # The fixed tree needs numbers without a gap.
            kept = sorted(number for sizes in numbered for number in sizes if sizes[number])
            pieces = [piece._replace(number=bisect_left(kept, piece.number)) for piece in pieces]
        return dealt._replace(
            size=sum(totals),
            passes=min(sum(counts), dealt.passes),
            pieces=pieces,
            is_ragged=len(set(counts)) > 1,
            leader=holders[0] if holders else 0,
        )


def nothing_left() -> ConfigError:
    return ConfigError(
        f"the loader at {call_site()} has no batch, since every sample of the epoch is None, and "
        "collate_fn has dropped it. Look at `dataset[0]`."
    )


def unforeseen() -> ConfigError:
    return ConfigError(
        f"collate_fn has dropped a sample in the loader at {call_site()}, and the other ranks "
        "cannot know, since it does not drop a sample that is None. Return None for a bad sample, "
        "and drop those:\n\n"
        "    def collate(samples):\n"
        "        return default_collate([sample for sample in samples if sample is not None])"
    )
