"""The `transformers` Trainer on N processes, with the result of one.

from abreast.integrations.transformers import Trainer
"""

from abreast.integrations.starting import needing

with needing("transformers"):
    from abreast.integrations.transformers.trainer import AbreastMixin, Trainer

__all__ = ["AbreastMixin", "Trainer"]
