"""The watchdog: tell a rank that is dead, frozen or busy from one that waits, and say so.

Each rank has a thread (`watchdog`) that reads its main thread's `heartbeat` and talks to a thread
on rank 0 (`hub`). They talk beside the transport, so they still can when it is stuck.
"""

TICK = 0.25
"""Seconds between heartbeats."""
