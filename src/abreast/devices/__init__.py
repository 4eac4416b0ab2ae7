"""Split work among several devices within one process, and join the results."""

from abreast.devices.functions import Broadcast, Gather, ReduceAddCoalesced, Scatter
from abreast.devices.parallel import data_parallel
from abreast.devices.targets import Target
from abreast.devices.values import gather, scatter, scatter_kwargs

__all__ = [
    "Broadcast",
    "Gather",
    "ReduceAddCoalesced",
    "Scatter",
    "Target",
    "data_parallel",
    "gather",
    "scatter",
    "scatter_kwargs",
]
