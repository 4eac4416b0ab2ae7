"""Compile `device.cpp`, once for each release of torch, into the user's cache."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_name("device.cpp")


def obstacle():
    """Say why there can be no stand-in here, or return None."""
    if not shutil.which("g++"):
        return "the stand-in accelerator needs g++"
    if torch.__version__ < "2.13" or torch.version.cuda:
        return "the stand-in accelerator needs a CPU build of torch 2.13 or later"
    return None


@functools.cache
def library():
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    built = cache / "abreast" / f"stand-in-{key}" / "device.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with open(built.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            unfinished = built.with_suffix(".part")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", SOURCE]
            links = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", unfinished, *links], check=True)
            unfinished.rename(built)
    return built


def environment():
    """Return the variables with which `import torch` loads it, as it would a vendor's plug-in."""
    plug_in = library().with_name("stand_in-0.dist-info")
    if not plug_in.exists():
        plug_in.mkdir(exist_ok=True)
        (plug_in / "METADATA").write_text("Name: stand_in\nVersion: 0\n")
        (plug_in / "entry_points.txt").write_text("[torch.backends]\nstand_in = stand_in:load\n")
    paths = [plug_in.parent, SOURCE.parent.parent, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


if __name__ == "__main__":
    print(obstacle() or library())
