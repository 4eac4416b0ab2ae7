"""Models with BatchNorm that were pickled under release 0.1 name this module's `_Hook`."""

from abreast.model.hooks import no_hook as _Hook  # noqa: F401
