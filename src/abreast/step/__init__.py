"""One gradient from its beginning to its end. Start with `step.py`."""
