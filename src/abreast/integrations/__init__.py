"""Adapters for trainers that own the loop: `lightning` and `transformers`. Each is an extra."""
