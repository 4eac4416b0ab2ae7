"""Loaders, batches, `map` and meters. They announce what they do, and know nothing of gradients."""
