"""Which sample comes when, and on which rank: pure functions that every rank can work out.

Saved loaders depend on the values that these functions return. They must never change.
"""
