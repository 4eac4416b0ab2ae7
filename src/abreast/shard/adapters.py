"""Tell a peft adapter from the model that it adapts. peft itself writes the adapter's files."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")

Tensors = dict[str, Tensor]


def base_name(name: str) -> str:
    """Return the name that a tensor had before peft wrapped or copied its module.

    >>> base_name("h.0.q.base_layer.weight"), base_name("head.modules_to_save.default.bias")
    ('h.0.q.weight', 'head.bias')
    """
    return _WRAPPERS.sub("", name)


def new_loras(model: Any) -> dict[tuple[nn.Module, str], Callable[[], object]]:
    """Say how to give a LoRA's matrices their first values, where those need no base weights."""
    ways = {
        adapter: way
        for adapter, config in getattr(model, "peft_config", {}).items()
        if (way := getattr(config, "init_lora_weights", None)) in (True, "gaussian")
    }
    return {
        (matrices[adapter], name): partial(layer.reset_lora_parameters, adapter, way)
        for layer in model.modules()
        if hasattr(type(layer), "reset_lora_parameters")
        for matrices in (layer.lora_A, layer.lora_B)
        for adapter, way in ways.items()
        if adapter in matrices
        for name in ("weight", "bias")
    }


def split(model: Any, state: Tensors) -> tuple[nn.Module, Tensors, Tensors]:
    """Return the base model, its own tensors, and those of `state` that peft may want to save."""
    if not getattr(model, "peft_config", None):
        return model, state, {}
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    paths = {module: f"{path}.".lstrip(".") for path, module in model.named_modules()}
    # A layer keeps each adapter's weights in a dict, under the adapter's name.
    added = tuple(
        f"{path}{name}."
        for module, path in paths.items()
        if isinstance(module, (nn.ModuleDict, nn.ParameterDict))
        for name in model.peft_config
    )
    own = {
        name: tensor
        for name, tensor in state.items()
        if name.startswith(paths[base]) and not f"{name}.".startswith(added)
    }
    # It also saves biases if it is told to, and embeddings that were resized.
    ends = (getattr(base, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    embeddings = {id(p) for module in ends if module is not None for p in module.parameters()}
    wanted = {k: t for k, t in state.items() if k not in own or t.ndim < 2 or id(t) in embeddings}
    return base, {name.removeprefix(paths[base]): t for name, t in own.items()}, wanted


def trained_outside(model: Any, base: Mapping[str, Tensor]) -> str | None:
    """Return the name of a tensor of the base model that is trained, and that peft leaves out."""
    has_biases = any(getattr(c, "bias", "none") != "none" for c in model.peft_config.values())
    trained = (name for name, tensor in base.items() if tensor.requires_grad)
    return next((name for name in trained if not (has_biases and name.endswith("bias"))), None)


def write(model: Any, wanted: Tensors, folder: Path) -> None:
    model.save_pretrained(str(folder), state_dict=wanted)
    (folder / "README.md").unlink(missing_ok=True)  # It must not replace the user's own.
