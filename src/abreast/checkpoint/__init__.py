"""Atomic checkpoints that resume at any number of processes.

Rank 0 alone touches the disk: `layout` is one checkpoint, `directory` a run's checkpoints, and
`writer` the thread that fills it. All ranks run `checkpointer`, and `keeper` lets them agree on
when to save.
"""
