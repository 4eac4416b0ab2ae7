"""What `from_pretrained` does besides reading files, for a model of transformers on meta."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abreast.runtime.torch_private import is_persistent

Read = Callable[[str], Tensor]
Recipe = Callable[[Read], Tensor]
"""Makes a tensor of the model from those in the files."""


def computed_buffers(model: nn.Module) -> dict[tuple[nn.Module, str], Callable[[], object]]:
    """Say how to make each buffer that no file holds, such as rotary frequencies."""
    return {
        (module, name): partial(part._init_weights, module)
        for part in _parts(model)  # The innermost has the last word.
        for module in part.modules()
        for name, _ in module.named_buffers(recurse=False)
        if not is_persistent(module, name)
    }


def conversions(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[tuple[int, ...], str | Recipe]]:
    """Return the tensors that transformers renames or joins as it loads, such as a layer's experts.

    Each has its shape, and its key in the files or its recipe.
    """
    if not (parts := _parts(model)):
        return {}
    try:
        from transformers import conversion_mapping, core_model_loading
    except ImportError:  # Before version 5, the names in the files are those in the model.
        return {}
    loading: Any = core_model_loading
    rules = conversion_mapping.get_model_conversion_mapping(parts[0])
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters: list[Any] = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    found: dict[str, tuple[tuple[int, ...], str | Recipe]] = {}
    sources: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if pattern is not None:
            sources.setdefault(name, []).append((key, pattern))
        elif name != key:
            found[name] = shapes[key], key

    def convert(name: str, read: Read) -> dict[str, Tensor]:
        rule = deepcopy(next(c for c in converters if sources[name][0][1] in c.source_patterns))
        for key, pattern in sources[name]:
            rule.add_tensor(name, key, pattern, partial(read, key))
        made = rule.convert(name, model=parts[0], config=parts[0].config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def recipe(name: str, result: str, read: Read) -> Tensor:
        return convert(name, read)[result]

    for name in sources:
        blanks = convert(name, lambda key: torch.empty(shapes[key], device="meta"))
        found |= {key: (tuple(t.shape), partial(recipe, name, key)) for key, t in blanks.items()}
    return found


def _parts(model: nn.Module) -> list[Any]:
    """Return the models of transformers in it, the outermost first."""
    return [module for module in model.modules() if hasattr(type(module), "_init_weights")]
