"""Find a model's tensors in safetensors files as Hugging Face lays them out, and write one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from abreast.comm.codec import raw
from abreast.errors import ConfigError, call_site
from abreast.shard import adapters, pretrained
from abreast.shard.choice import NAME

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What `torch.compile` and activation checkpointing put into a name.
_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"

DTYPES = {
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


def plain_name(name: str) -> str:
    """Return a tensor's name as it would be without the wrappers of its modules."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def write_weights(file: IO[bytes], outline: Mapping[str, Tensor], values: Iterator[Tensor]) -> None:
    """Write tensors like those of `outline` as they come. safetensors' writer needs all at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in outline.items():
        span = start, start + tensor.numel() * tensor.itemsize
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        start = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _ in outline:
        file.write(raw(next(values)))


class WeightFiles:
    """The files may be of a part of the model, such as its body, or of what peft has wrapped."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        self.path = Path(path)
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        try:
            for file in self._listing():
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118 (it is no dict)
                        self._files[key] = file
                        self.shapes[key] = tuple(opened.get_slice(key).get_shape())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise ConfigError(
                f"{NAME} at {call_site()} cannot read weights={str(path)!r} ({error}). It takes a "
                f"safetensors file, or a folder with {SINGLE} or {INDEX}, which every rank sees. "
                "For a model on the hub:\n\n"
                "    with world.main_first():\n"
                "        folder = huggingface_hub.snapshot_download(name)"
            ) from None
        conversions = pretrained.conversions(model, self.shapes)
        self._recipes = {key: recipe for key, (_, recipe) in conversions.items()}
        self.shapes |= {key: shape for key, (shape, _) in conversions.items()}
        names = [adapters.base_name(plain_name(name)) for name in model.state_dict()]
        paths = {".".join(n.split(".")[:k]) for n in names for k in range(min(n.count("."), 4) + 1)}
        ways = [(path, "") for path in sorted(paths)]
        ways.append(("", str(getattr(model, "base_model_prefix", ""))))
        self._outer, self._added = max(
            ways, key=lambda way: sum(_renamed(name, *way) in self.shapes for name in names)
        )

    def key_of(self, names: Sequence[str]) -> str | None:
        """Return the key in the files of a tensor that has these names in the model."""
        outer = self._outer.split(".")
        for length in range(len(outer), -1, -1):
            for name in names:
                key = _renamed(
                    adapters.base_name(plain_name(name)), ".".join(outer[:length]), self._added
                )
                if key in self.shapes:
                    return key
        return None

    def read(self, key: str, rows: slice | None) -> Tensor:
        if isinstance(source := self._recipes.get(key, key), str):
            return self._read(source, rows)
        whole = source(self._read)
        return whole if rows is None else whole[rows]

    def _read(self, key: str, rows: slice | None = None) -> Tensor:
        # Opened each time, or the pages that were read would count as this process's memory.
        with safe_open(self._files[key], "pt") as opened:
            tensor: Tensor = opened.get_tensor(key) if rows is None else opened.get_slice(key)[rows]
            return tensor

    def _listing(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        if (self.path / SINGLE).exists() or not (self.path / INDEX).exists():
            return [self.path / SINGLE]
        names = json.loads((self.path / INDEX).read_text())["weight_map"].values()
        return [self.path / name for name in sorted(set(names))]


def _renamed(name: str, outer: str, added: str) -> str | None:
    if outer and not name.startswith(f"{outer}."):
        return None
    return f"{added}.{name.removeprefix(outer).lstrip('.')}".lstrip(".")
