"""Name the likely cause of a difference, and what to write in its place."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from abreast.insight.check.partings import Parting, rounding
from abreast.insight.check.records import BUFFER, GRADIENT, START, STEPPED, WEIGHT
from abreast.insight.check.runs import Turn, processes

_USE_THE_LOADER = """\
    loader = world.loader(dataset, batch_size=256, shuffle=True)  # 256 in all
    for batch in loader:
        for x, y in batch:
            ..."""

_NO_SEED = """\
the script is not repeatable, because each run has another seed. Give it one:

    world = abreast.init(seed=0)"""

_UNREPEATABLE = """\
the script is not repeatable, whatever the number of processes. Something in it escapes the seed:
the clock, `np.random.default_rng()` or `random.Random()` without one, random numbers drawn before
`abreast.init`, the order of a set or of `os.listdir`, or a file that an earlier run wrote."""

_START = """\
the model is built or initialised from `world.size` or `world.rank`, or from random numbers drawn
after code that depends on them. Build it the same way at any count."""

_BATCH_SIZE = """\
the batch size depends on the number of processes. `batch_size` is that of the whole batch, on all
ranks together, so do not scale it, or the number of batches in a step, by `world.size`:

    loader = world.loader(dataset, batch_size=256)"""

_OWN_BATCH_SIZE = f"""\
the batch grows with the number of processes, since each rank loads a batch of its own. Divide
your DataLoader's `batch_size` by `world.size`, or let abreast divide each batch:

{_USE_THE_LOADER}"""

_ORDER = """\
the samples or their order depend on the number of processes. Give `world.loader` the whole dataset,
with no `DistributedSampler`, and with no seed that comes from `world.size`."""

_OWN_SAMPLES = f"""\
other samples meet in a batch, or they are augmented or padded in another way, because the script
divides the data by itself. Let abreast divide it:

{_USE_THE_LOADER}"""

_SETTING = """\
{what} depends on the number of processes. The batch does not grow with `world.size`, so
do not scale by it, nor let a schedule follow one rank's own loss or number of batches."""

_NOT_REPLICATED = """\
the optimizer steps parameters that are not replicated, so each rank
learns from its own samples alone:

    model = world.replicate(Net())"""

_SUMMED = """\
the loss is summed over the piece, or divided by `world.size`, but `loss.backward()` takes it for
a mean over the piece's samples. Give a summed loss its weight:

    world.backward(loss, weight=1)"""

_SCALED = """\
the gradient is {factor:.3g} times as large, so the loss is scaled by something that depends on
`world.size`. abreast weights the pieces itself: call `loss.backward()` on the piece's own mean."""

_NAN = """\
the gradient is NaN in one run alone. A piece is smaller than the batch: look for a mean over
nothing, or the `std` of one sample. A piece whose `count` is 0 adds nothing:

    world.backward(loss, count=mask.sum())"""

_TOKEN_MEAN = """\
the pieces' gradients are right, but wrongly weighted: the loss is a mean over something other than
samples, such as tokens or class weights. Say how many of those the piece has:

    world.backward(loss, count=(labels != -100).sum())"""

_DROPOUT = """\
random numbers are drawn for each piece, as dropout does, and the pieces depend on the number of
processes. Fix their size:

    loader = world.loader(dataset, batch_size=256, micro_batch_size=32)"""

_COLLATE = """\
the same samples arrive with other values. Either `collate_fn`, which sees one piece, mixes, pads or
normalises it, or the dataset depends on `world.size` or `world.rank`. Fix the pieces' size:

    loader = world.loader(dataset, batch_size=256, micro_batch_size=32)"""

_STATISTICS = """\
statistics are taken over one piece, where one process takes them over the whole batch: `x.mean(0)`,
negatives in a contrastive loss, or BatchNorm with `sync_batch_norm=False`. Span the whole batch,
or fix the pieces with `micro_batch_size`:

    mean = world.mean(x.mean(0))
    negatives = world.concat(z)

It may also be that only one term of the loss is a sum or a mean over tokens."""

_LATE = """\
the gradient is right when the loop ends, and is changed before the step by something that depends
on the number of processes. `.grad` is already the whole batch's: do not scale or reduce it."""

_WEIGHTS = """\
with the same gradient and settings, the weights still differ. Something other than the optimizer
changes them, using `world.size`, or a variable that one piece left behind."""

_BUFFER = """\
the buffer is updated from statistics of one piece, and all ranks get the first piece's. Take them
over the whole batch, and without `micro_batch_size`, or update it outside the loop:

    self.centre.lerp_(world.mean(x.detach().mean(0)), 0.1)"""

_NOT_BITWISE = """\
this is only rounding, but `bitwise=True` promises none. Some sum is taken in an order that depends
on the count: a backward pass outside the loop, or a `world.sum` or `world.mean` of each rank's
floats. Use the loop with `micro_batch_size`, and a meter or `batch.total`."""

STEPS = """\
the number of steps depends on the number of processes. `len(loader)` counts whole batches at any
count, so do not divide it, or a number of steps, by `world.size`."""

_SETTING_NAMES = {"lr": "the learning rate"}


def present(cause: str) -> str:
    """Fill the lines of its prose, and leave those of its code."""
    paragraphs = f"Likely cause: {cause}".split("\n\n")
    return "\n\n".join(p if p.startswith(" ") else textwrap.fill(p, 96) for p in paragraphs)


def what_differs(parting: Parting, counts: tuple[int, int]) -> list[str]:
    """Return a line for each thing that differs, the earliest first."""
    one, other = map(processes, counts)
    if counts[0] == counts[1]:
        one, other = "the first run", "the second"
    theirs, ours = parting.reference, parting.other
    lines = []
    if theirs.intake.samples != ours.intake.samples:
        lines.append(
            f"the step has {theirs.intake.samples} samples with {one}, "
            f"and {ours.intake.samples} with {other}"
        )
    elif parting.has_other_samples:
        lines.append("the step has as many samples, but not the same ones")
    for name in parting.settings[:1]:
        wanted = theirs.main.settings[name]
        found = next(
            own for step in ours.ranks if (own := step.settings.get(name, wanted)) != wanted
        )
        values = [", ".join(f"{value:g}" for value in row) for row in (wanted, found)]
        lines.append(f"{name} is {values[0]} with {one}, and {values[1]} with {other}")
    if parting.tensors:
        (kind, name), size = next(iter(parting.tensors.items()))
        more = len(parting.of_kind(kind)) - 1
        rest = f", and {more} more differ{'s' * (more == 1)}" if more else ""
        lines.append(f"{describe(kind, name)} {_how_far(size)}{rest}")
    return lines


def describe(kind: str, name: str) -> str:
    if kind == BUFFER:
        return f"the buffer {name}"
    return f"the {GRADIENT if kind == STEPPED else kind} of {name}"


def _how_far(size: float) -> str:
    if size == math.inf:
        return "is missing from one run, or has another shape"
    if size < 1e-12:
        return "differs in its last bits"
    return f"differs by {size:.1%}" if size >= 0.001 else f"differs by {size:.1e} of its size"


def why_unrepeatable(parting: Parting) -> str:
    return _UNREPEATABLE if parting.reference.main.seed == parting.other.main.seed else _NO_SEED


def likely_causes(parting: Parting, counts: tuple[int, int]) -> list[str]:
    """Return one cause, or two if a setting differs as well as a gradient."""
    causes = list(_cause_in_tensors(parting, counts))[:1]
    for name in parting.settings[:1]:
        what = _SETTING_NAMES.get(name.split()[0], f"the optimizer's {name}")
        causes = [*(c for c in causes if c != _WEIGHTS), _SETTING.format(what=what)]
    return causes


def _cause_in_tensors(parting: Parting, counts: tuple[int, int]) -> Iterator[str]:
    """Yield what fits the evidence, the likeliest first."""
    theirs, ours = parting.reference.intake, parting.other.intake
    if parting.of_kind(START):
        yield _START
    if theirs.samples != ours.samples and (parting.has_other_samples or parting.of_kind(GRADIENT)):
        yield _BATCH_SIZE if theirs.source == "loader" else _OWN_BATCH_SIZE
    if parting.has_other_samples:
        yield _ORDER
    if parting.tensors and max(parting.tensors.values()) <= rounding(ours.epsilon):
        yield _NOT_BITWISE
    if parting.of_kind(GRADIENT):
        if parting.reference.main.is_gradient_nan != parting.other.main.is_gradient_nan:
            yield _NAN
        if not parting.other.main.is_replicated:
            yield _NOT_REPLICATED
        if (weighting := _wrong_weighting(parting, counts)) is not None:
            yield weighting
        has_other_values = not math.isclose(theirs.content, ours.content, rel_tol=1e-7)
        if has_other_values and theirs.source != "loader":
            yield _OWN_SAMPLES
        if ours.draws:
            yield _DROPOUT
        yield _COLLATE if has_other_values else _STATISTICS
    for kind, cause in ((STEPPED, _LATE), (WEIGHT, _WEIGHTS), (BUFFER, _BUFFER)):
        if parting.of_kind(kind):
            yield cause


def _wrong_weighting(parting: Parting, counts: tuple[int, int]) -> str | None:
    """If the reference's gradient is another mix of the same pieces, only the mix is wrong."""
    wanted, found = (np.array(turn.main.whole) for turn in (parting.reference, parting.other))
    gap = np.linalg.norm(wanted - found)
    if not (np.isfinite(gap) and gap and wanted.any() and found.any()):
        return None
    factor = float(found @ wanted / (wanted @ wanted))
    is_scaled = np.linalg.norm(found - factor * wanted) < 0.3 * np.linalg.norm(found)
    is_scaled &= abs(math.log(abs(factor) or 1)) > 0.9 * abs(math.log(counts[1] / counts[0]))
    slack = float(0.02 * gap + 4 * parting.other.intake.epsilon * np.linalg.norm(wanted))
    mix = _mix(parting.other, wanted, slack)
    own = _mix(parting.other, found, math.inf)
    if mix is not None and own is not None and mix.sum():
        factor = float(own.sum() / mix.sum())
        if abs(factor - 1) < 0.1:
            return _TOKEN_MEAN
    elif not is_scaled:
        return None
    if math.isclose(factor, counts[0] / counts[1], rel_tol=0.2):
        return _SUMMED
    return _SCALED.format(factor=factor)


def _mix(turn: Turn, target: NDArray[np.float64], slack: float) -> NDArray[np.float64] | None:
    """Return the weights with which the pieces' gradients add up to `target`, if there are any."""
    parts = np.array([part for step in turn.ranks for part in step.parts]).T
    # With no more numbers than pieces, anything is a mix of them.
    if not parts.size or not np.isfinite(parts).all() or np.count_nonzero(target) <= parts.shape[1]:
        return None
    weights = np.linalg.lstsq(parts, target, rcond=None)[0]
    return weights if np.linalg.norm(parts @ weights - target) <= slack else None
