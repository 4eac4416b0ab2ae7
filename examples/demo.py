"""Train the digits CNN on 1 and on 3 processes, and show that the weights are the same bits.

    python examples/demo.py

Arguments go on to `digits.py`. The exit code is 1 if the two runs differ.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

DIGITS = Path(__file__).with_name("digits.py")


def train(n, arguments):
    """Return the weights and the test accuracy that `abreast run -n n digits.py` ends with."""
    print(f"$ abreast run -n {n} examples/digits.py", *arguments, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.pt")
        command = ["abreast", "run", "-n", str(n), DIGITS, *arguments, "--out", out]
        if code := subprocess.call([sys.executable, "-m", *command]):
            sys.exit(code)
        print()
        return torch.load(out, map_location="cpu")


def weight_hash(weights):
    """Hash every bit of the parameters and buffers."""
    content = b"".join(tensor.numpy().tobytes() for tensor in weights.values())
    return hashlib.sha256(content).hexdigest()[:16]


def compare(runs):
    """Print the two runs side by side, and return whether their weights are the same bits."""
    print("processes  test accuracy  weight hash")
    for n, run in runs.items():
        print(f"{n:9}  {run['accuracy']:13.2%}  {weight_hash(run['weights'])}")
    first, second = (run["weights"] for run in runs.values())
    largest = max((first[name] - second[name]).abs().max().item() for name in first)
    print(f"\nlargest difference between the weights: {largest:g}")
    return weight_hash(first) == weight_hash(second)


if __name__ == "__main__" and not compare({n: train(n, sys.argv[1:]) for n in (1, 3)}):
    sys.exit("The two runs should have ended with the same bits, and did not.")
