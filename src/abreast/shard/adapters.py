"""Tell a peft adapter from the model that it adapts. peft itself writes the adapter's files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

WRAPPERS = "base_layer", "original_module"
"""What peft puts into the names of the base model's tensors."""

Tensors = dict[str, Tensor]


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
