import runpy
import sys

from harness import ROOT


def run(name, arguments, result):
    sys.argv = [str(ROOT / "examples" / name), *map(str, arguments)]
    return runpy.run_path(sys.argv[0], run_name="__main__")[result]
