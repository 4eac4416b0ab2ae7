"""What abreast costs in one process, against a plain loop whose batches are cut beforehand."""

from functools import partial

from benchmarks import rivals
from benchmarks.jobs import Rival, take_turns
from benchmarks.models import WORKS
from benchmarks.timing import command_line, duration, ratio, table


def measure(name: str, rounds: int) -> list[str]:
    makers = {"plain": rivals.plain, "ours": rivals.ours}
    makers["tuned"] = partial(rivals.with_our_heap, rivals.plain)
    jobs = {label: Rival(partial(make, name), ranks=1) for label, make in makers.items()}
    plain, ours, tuned = take_turns(jobs, rounds, seconds=0.1).values()
    return [name, duration(plain), duration(ours), ratio(ours, plain), ratio(ours, tuned)]


def main() -> None:
    options = command_line(__doc__, WORKS, rounds=31)
    header = ["Model", "Plain loop", "abreast", "Ratio", "To a plain loop with our heap"]
    table(header, (measure(name, options.rounds) for name in options.cases))


if __name__ == "__main__":
    main()
