"""Drop-in replacements for the distributed helpers of other projects.

They import none of those projects. `docs/reference/drop-ins.md` lists each difference.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in ("demucs", "lightning", "timm", "torch_parallel"):
            raise AttributeError(f"module 'abreast.compat' has no attribute {name!r}")
        return import_module(f"abreast.compat.{name}")
