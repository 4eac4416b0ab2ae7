import atexit
import gc
import getpass
import os
import re
import secrets
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

import harness

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Every process that a test starts inherits this, and keeps it when it is orphaned.
MARK = "ABREAST_TEST_RUN"
os.environ[MARK] = secrets.token_hex(8)

# They would also inherit what `nohup` or `&` makes us ignore. A handler is not passed on.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# They get a temporary folder of their own, to show what they leave in it.
compiled = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", compiled)
TEMPORARY = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="abreast-")
atexit.register(shutil.rmtree, TEMPORARY, ignore_errors=True)
KEPT_BY_OTHERS = ("torchinductor_", "torchelastic_", "ompi.", "pytest-of-")


def marked_processes():
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == os.environ[MARK] and process.pid != os.getpid():
                found.add(process)
    return found


def is_someone_elses(name):
    # When a worker dies, torch's DataLoader makes empty files to test the limit on open ones, and
    # its own SIGCHLD handler may interrupt that.
    with suppress(FileNotFoundError):
        path = Path(TEMPORARY, name)
        is_probe = name.startswith("tmp") and not path.stat().st_size
        # Importing torch 2.9's compiler writes this, and only a clean exit removes it.
        is_generated = (path / "_remote_module_non_scriptable.py").exists()
        return is_probe or is_generated or name.startswith(KEPT_BY_OTHERS)
    return True


def is_in_use(trace):
    """Whether a live process maps this segment, as one of a test in another worker may."""
    if not str(trace).startswith("/dev/shm/"):
        return False
    with suppress(FileNotFoundError):
        # By inode, since a semaphore is mapped under another name.
        mapping = re.compile(rf" {os.stat(trace).st_ino} +/dev/shm/")
        for pid in psutil.pids():
            with suppress(OSError):
                if mapping.search(Path(f"/proc/{pid}/maps").read_text(errors="replace")):
                    return True
        return False
    return True


def traces():
    sockets = {c.laddr for c in psutil.Process().net_connections("inet")}
    # The OpenMP of conda's torch registers there, and only a clean exit removes that.
    shared = [name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_REGISTERED")]
    segments = {f"/dev/shm/{name}" for name in shared}
    names = [name for name in os.listdir(TEMPORARY) if not is_someone_elses(name)]
    return marked_processes() | sockets | segments | {f"{TEMPORARY}/{name}" for name in names}


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    """Fail a test after which a process, a socket, a shared segment or a file is still there."""
    before = traces()
    yield
    deadline = time.monotonic() + 5
    while True:
        left = {trace for trace in traces() - before if not is_in_use(trace)}
        if harness.fork_server.cache_info().currsize:
            left = {t for t in left if getattr(t, "pid", None) != harness.fork_server().process.pid}
        if not left or time.monotonic() > deadline:
            break
        gc.collect()
        time.sleep(0.05)
    for process in left:
        with suppress(AttributeError, psutil.Error):
            process.kill()
    assert not left, f"left behind: {left}"
