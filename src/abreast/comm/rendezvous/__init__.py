"""From a rank's environment to a working `Group`.

`connection` does it, step by step. Ranks first talk through the `store`, learn from the `roster`
who shares a host, and `wiring` then connects the backends.
"""
