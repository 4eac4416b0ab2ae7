"""What the user must read after each fault of rank 1 in `faulty.train`, under any launcher."""

import re

from tests.faults.faulty import TIMEOUT, line

_WAITING = [
    rf"Stalled: nothing has moved for {TIMEOUT} s: ranks 0, 2 are waiting for rank 1\.",
    rf"ranks 0, 2 +waiting in world\.sum\(x\) at {line('sum')}",
    r"abreast: nothing has moved for 1\.5 s",
]
_SUM = rf"ranks 0, 2 +{line('sum')} +"
_OWN_SUM = rf"rank 1 +{line('sum')} +"
_LEAF = re.escape("x['loss']['train']")

FATAL = {
    "raises": [rf"rank 1 raised at {line('raises')}\.", "ValueError: a fault on purpose"],
    "is killed": ["rank 1 (was killed|died)"],
    "crashes": ["rank 1 (was killed|died)"],
    "exits with 0": ["rank 1 left", rf"waiting for it in world\.sum\(x\) at {line('sum')}"],
    "skips a call": ["OutOfStep", _SUM + r"world\.sum", r"rank 1 +faulty\.py:\d+ +.*end of"],
    "makes another call": [
        "OutOfStep",
        _SUM + r"world\.sum",
        rf"rank 1 +{line('barrier')} +world\.barrier",
    ],
    "has another shape": ["OutOfStep", rf"{_SUM}{_LEAF}.*\(2,\)", rf"{_OWN_SUM}{_LEAF}.*\(3,\)"],
    "has another dtype": ["OutOfStep", rf"{_SUM}{_LEAF}.*float32", rf"{_OWN_SUM}{_LEAF}.*int32"],
    "has another key": ["OutOfStep", rf"{_OWN_SUM}{_LEAF}: absent"],
    "is stuck": [*_WAITING, rf"rank 1 +busy at {line('stuck')}", r"time\.sleep\(1000\)"],
    "is frozen": [*_WAITING, "rank 1 +not responding: frozen"],
    "changes a weight": [r"OutOfStep: .* parameter \S*bias differs", "rank 1 +checksum"],
}
HARMLESS = {
    "works alone": [],
    "has a NaN": [
        r"gradient of \S*weight is not finite .* at step [23]\b.* came from rank 1\.",
        r"samples of rank 1 were \[14, 15\]\. The data of \[15\] is not finite",
    ],
}


def assert_told(fault, text):
    for pattern in (FATAL | HARMLESS)[fault]:
        assert re.search(pattern, text), f"{pattern!r} is not in:\n{text}"
    assert len(text.splitlines()) < 40, text
    assert text.count("Traceback") <= 1, text
    assert text.count("is not finite (") == (fault == "has a NaN"), text
    assert not re.search(r"ranks? [02][-\d, ]* (raised|left|died|w\w+ killed)", text), text
    if fault == "works alone":
        assert not text
