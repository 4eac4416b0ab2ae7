"""Keep replicas equal: their gradients, their BatchNorm statistics and their other buffers."""
