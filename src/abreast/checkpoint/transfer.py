"""Give all ranks what rank 0 has read, with no more memory than one copy."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from abreast.comm import objects
from abreast.comm.codec import is_plain
from abreast.comm.fingerprint import Call
from abreast.comm.scope import Scope


def from_main(scope: Scope, call: Call, value: Any) -> Any:
    """Return rank 0's `value`, whose tensors are on the CPU. They keep their strides and ties."""
    if scope.size == 1:
        return value
    outline, blocks = None, []
    if scope.rank == 0:
        packer = _Packer(file := io.BytesIO())
        packer.dump(value)
        blocks = packer.blocks
        outline = file.getvalue(), [len(block) for block in blocks]
    pickled, sizes = objects.broadcast(scope.world, call, outline)
    if scope.rank != 0:
        blocks = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes]
    scope.world.broadcast(None, blocks)
    return value if scope.rank == 0 else _Unpacker(pickled, blocks).load()


class _Packer(pickle.Pickler):
    """Pickles all but the tensors' memory, which it collects in `blocks`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: list[Tensor] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or not is_plain(value):
            return None
        storage = value.untyped_storage()
        number = self._numbers.setdefault(storage.data_ptr(), len(self.blocks))
        if number == len(self.blocks):
            self.blocks.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        return number, value.dtype, value.storage_offset(), tuple(value.shape), value.stride()


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, blocks: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._blocks = blocks

    def persistent_load(self, description: Any) -> Tensor:
        number, dtype, *geometry = description
        storage = self._blocks[number].untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)
