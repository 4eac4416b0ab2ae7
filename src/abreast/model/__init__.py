"""A replicated model: its parameters, its BatchNorm layers and its other buffers."""
