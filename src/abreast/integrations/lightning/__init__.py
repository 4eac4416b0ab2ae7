"""Lightning's `Trainer` on N processes, with the result of one.

trainer = lightning.Trainer(strategy=AbreastStrategy())
"""

from abreast.integrations.starting import needing

with needing("lightning"):
    from abreast.integrations.lightning.strategy import AbreastStrategy

__all__ = ["AbreastStrategy"]
