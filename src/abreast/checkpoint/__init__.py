"""Atomic checkpoints that resume at any number of processes.

All ranks run `checkpointer`, the user's handle, and `saver`, which saves and restores a `state`.
`schedule` knows when one saver is due, and `coordinator` lets the ranks agree before each batch.
`layout` and `manifest` are one checkpoint, `directory` many, `search` finds the one to restore, and
`writer` is the thread that adds one. Under a directory lies a `storage`: a `disk` or a `bucket`.
After each step, `points` takes a `point` of `frozen` entries. If the run fails, `rescue` writes
the `assembly` of the last one that is fit.

A sharded state is cut into `slices`, which each rank writes and reads for itself.
"""
