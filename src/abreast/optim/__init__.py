"""`world.shard_optimizer`: each rank updates a share of the weights, and keeps its state alone."""
