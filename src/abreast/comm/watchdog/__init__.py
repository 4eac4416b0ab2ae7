"""The watchdog: tell a rank that is dead, frozen or busy from one that waits, and say so.

Each rank has a thread (`watchdog`) that reads its main thread's `heartbeat` and talks to a thread
on rank 0 (`hub`). They talk beside the transport, so they still can when it is stuck. Where
nobody waits, `standstill` finds the ranks that are stuck.
"""

TICK = 0.25
"""Seconds between heartbeats."""

_REPORT_AFTER = 30.0


def report_after(timeout: float) -> float:
    """Return the seconds of standstill after which the user hears of it."""
    return min(_REPORT_AFTER, timeout / 2)
