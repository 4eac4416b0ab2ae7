"""A drop-in for `pytorch_lightning.overrides.distributed` of Lightning 1.9."""

from abreast.compat.lightning.module import (
    LightningDistributedModule,
    _find_tensors,
    _LightningModuleWrapperBase,
    prepare_for_backward,
)
from abreast.compat.lightning.samplers import (
    IndexBatchSamplerWrapper,
    UnrepeatedDistributedSampler,
    UnrepeatedDistributedSamplerWrapper,
    _DatasetSamplerWrapper,
)

__all__ = [
    "IndexBatchSamplerWrapper",
    "LightningDistributedModule",
    "UnrepeatedDistributedSampler",
    "UnrepeatedDistributedSamplerWrapper",
    "_DatasetSamplerWrapper",
    "_LightningModuleWrapperBase",
    "_find_tensors",
    "prepare_for_backward",
]
