"""One training step on two ranks: abreast against DDP, Accelerate, Fabric and one process.

All figures are speed-ups over tuned DDP (see `rivals.py`). The one process takes the whole batch,
on both cores. The limit is two ranks that do not communicate at all, and have
abreast's setting of the heap.
"""

from functools import partial
from pathlib import Path

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, goal, quartiles, ratio, table

GOALS = {  # The most time over the limit.
    "small MLP": 1.35,
    "large MLP": 1.15,
    "embedding bag": 1.35,
    "transformer": 1.05,
    "conv net": 1.05,
}
LIMIT = "No communication"
RIVALS = {  # The function that makes the step, and the number of ranks.
    "DDP": (rivals.ddp, 2),
    "abreast": (rivals.ours, 2),
    LIMIT: (partial(rivals.with_our_heap, rivals.plain), 2),
    "Python path": (rivals.ours_in_python, 2),
    "Accelerate": (rivals.accelerate, 2),
    "Fabric": (rivals.fabric, 2),
    "One process": (rivals.plain, 1),
    "DDP, our heap": (partial(rivals.with_our_heap, rivals.ddp), 2),
}
OTHERS = list(RIVALS)[3:]
PLOT = Path(__file__).parent.parent / "docs" / "reference" / "performance.svg"

Times = dict[str, list[float]]


def row(name: str, times: Times, others: list[str]) -> list[object]:
    work, ddp, ours = WORKS[name], times["DDP"], times["abreast"]
    facts = [name, f"{work.weights() / 1e6:.2f} M", work.batch_size, duration(ddp), duration(ours)]
    verdict = [
        ratio(ddp, ours),
        ratio(ours, times[LIMIT]),
        goal(ours, times[LIMIT], most=GOALS[name]),
    ]
    return [*facts, *verdict, *(ratio(ddp, times[other]) for other in others)]


def draw(results: dict[str, Times], path: Path) -> None:
    """Draw in middle tones on no background, which suits light and dark pages alike."""
    import matplotlib
    from matplotlib.figure import Figure

    ink = "#7d8590"
    bars = {"abreast": "#2f81f7", "One process": "#c9862b", "Accelerate": "#3f9d6b"}
    bars |= {"Fabric": "#a371f7", "DDP, our heap": ink, "No communication": "none"}
    bars = {rival: bars[rival] for rival in bars if rival in next(iter(results.values()))}
    style = dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], ink)
    with matplotlib.rc_context({**style, "svg.fonttype": "none", "svg.hashsalt": "abreast"}):
        figure = Figure(figsize=(8, 3.8), layout="constrained")
        axes = figure.subplots()
        for slot, (rival, colour) in enumerate(bars.items()):
            places = [
                number + (slot - (len(bars) - 1) / 2) * 0.14 for number in range(len(results))
            ]
            gains = [quartiles(times["DDP"], times[rival]) for times in results.values()]
            medians = [median for _, median, _ in gains]
            edge = ink if colour == "none" else colour
            axes.bar(places, medians, 0.12, color=colour, edgecolor=edge, label=rival)
            axes.vlines(places, [gain[0] for gain in gains], [gain[2] for gain in gains], ink)
            if rival == "abreast":
                for place, (_, median, high) in zip(places, gains, strict=True):
                    text = {"ha": "center", "va": "bottom", "color": colour, "weight": "bold"}
                    axes.text(place, high + 0.03, f"{median:.2f}", **text)
        axes.axhline(1, color=ink, linewidth=0.8, linestyle="--")
        axes.set_xticks(range(len(results)), list(results))
        axes.set_ylabel("Speed-up over tuned DDP")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(ink)
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def main() -> None:
    peers = {"nargs": "*", "choices": OTHERS, "default": OTHERS, "help": "besides DDP"}
    plot = {"action": "store_true", "help": f"draw docs/reference/{PLOT.name}"}
    options = command_line(__doc__, GOALS, rounds=31, peers=peers, plot=plot)
    others = options.peers
    results: dict[str, Times] = {}

    def measure(name: str) -> list[object]:
        chosen = {label: RIVALS[label] for label in ("DDP", "abreast", LIMIT, *others)}
        jobs = {label: Rival(partial(make, name), n) for label, (make, n) in chosen.items()}
        results[name] = take_turns(jobs, options.rounds, seconds=0.12)
        return row(name, results[name], others)

    header = [
        "Model",
        "Weights",
        "Batch",
        "DDP",
        "abreast",
        "Speed-up",
        "Over the limit",
        "Goal",
        *others,
    ]
    table(header, map(measure, options.cases))
    if options.plot:
        draw(results, PLOT)


if __name__ == "__main__":
    main()
