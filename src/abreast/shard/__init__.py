"""Models of which each rank holds a slice. torch's `fully_shard` says when a block is needed whole,
and this package moves the weights and the gradients, however many pieces each rank has.

Only `wrapping.py` imports FSDP, which takes a second, and only `shard_model` imports that.
"""
