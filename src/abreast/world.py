"""The World: every name that a training script uses. The work is done in the layers below."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from abreast.checkpoint.checkpointer import Checkpointer
from abreast.checkpoint.coordinator import Coordinator
from abreast.comm import objects, reductions, turns
from abreast.comm.concat import concat
from abreast.comm.rendezvous.connection import Connection
from abreast.data.arguments import make_source, optional_number
from abreast.data.divided import DividedSource
from abreast.data.loader import Loader
from abreast.data.mapping import Mapper
from abreast.data.meter import Meter
from abreast.data.seeding import Seeds
from abreast.events import Events
from abreast.model.combining import Rules
from abreast.model.replicas import Replicas
from abreast.optim.optimizer import Sharding
from abreast.runtime.threads import Threads
from abreast.runtime.uncompiled import uncompiled
from abreast.shard import clipping
from abreast.shard.choice import Blocks
from abreast.step.stepper import Stepper

_Value = TypeVar("_Value")
_Module = TypeVar("_Module", bound=torch.nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)
_Arguments = ParamSpec("_Arguments")


class World:
    """All processes of the run, as one of them sees it. `abreast.init()` returns it.

    A *value* is a tensor, a NumPy array or a number, or any nesting of them in mappings, lists,
    tuples and dataclasses. Collectives keep its types, leave it unchanged, and give every rank
    the same bits. In the loop, `sum`, `mean`, `min`, `max` and `concat` span the ranks that
    share the forward pass.
    """

    def __init__(
        self,
        connection: Connection,
        events: Events,
        threads: Threads | None,
        *,
        seed: int,
        bitwise: bool,
    ) -> None:
        self._connection, self._scope, self._events = connection, connection.scope, events
        self._seed, self._bitwise = seed, bitwise
        self._replicas = Replicas(self._scope, bitwise)
        self._stepper, self._threads = (
            Stepper(self._scope, events, self._replicas, bitwise),
            threads,
        )
        self._sharding = Sharding(self._scope, self._replicas.parameters)
        self._seeds = Seeds(self._scope)
        self._epochs_told = WeakKeyDictionary[Any, int]()
        self._mapper = Mapper(self._scope, connection.store, self._seeds)
        self._coordinator = Coordinator(self._stepper, seed)

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}, {self.device}, {self.transport}>"

    def __deepcopy__(self, memo: object) -> World:
        """A model that keeps the World as an attribute can be copied, and shares it."""
        return self

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._connection.rank

    @property
    def size(self) -> int:
        """The number of processes. It is 1 inside `on_main`."""
        return 1 if self._scope.on_main else self._connection.size

    @property
    def local_rank(self) -> int:
        """This process's number on its host."""
        return self._connection.local_rank

    @property
    def local_size(self) -> int:
        """The number of processes on this host."""
        return min(self._connection.local_size, self.size)

    @property
    def is_main(self) -> bool:
        """True on rank 0."""
        return self.rank == 0

    @property
    def is_local_main(self) -> bool:
        """True on exactly one rank of each host."""
        return self._connection.is_local_main

    @property
    def device(self) -> torch.device:
        """Where this rank's models and pieces go."""
        return self._scope.device

    @property
    def seed(self) -> int:
        """The seed that `init` was given, or drew."""
        return self._seed

    @property
    def bitwise(self) -> bool:
        """Whether any number of processes gives the same bits."""
        return self._bitwise

    @property
    def transport(self) -> str:
        """What carries CPU data between ranks: `shm` or `torch`."""
        return self._connection.transport

    # Collectives

    @uncompiled
    def sum(self, x: _Value, *, out: Tensor | None = None) -> _Value:
        """Sum element-wise over ranks, differentiably. `out` is a tensor to fill, or `x` itself."""
        return reductions.reduce(self._scope, x, "sum", out)  # type: ignore[no-any-return]

    @uncompiled
    def min(self, x: _Value, *, out: Tensor | None = None) -> _Value:
        """Take the element-wise least over ranks. A NaN spreads."""
        return reductions.reduce(self._scope, x, "min", out)  # type: ignore[no-any-return]

    @uncompiled
    def max(self, x: _Value, *, out: Tensor | None = None) -> _Value:
        """Take the element-wise greatest over ranks. A NaN spreads."""
        return reductions.reduce(self._scope, x, "max", out)  # type: ignore[no-any-return]

    @uncompiled
    def mean(self, x: Any, count: float | Tensor | None = None) -> Any:
        """Average over ranks, weighted by `count`: by default equally, or by the piece's size.

        A rank with `count=0` adds nothing, even if its `x` is NaN.
        """
        return reductions.mean(self._scope, x, count)

    @uncompiled
    def concat(self, x: Any, dim: int = 0, *, pad: float | None = None) -> Any:
        """Join the rows of all ranks in rank order, differentiably. Lengths may differ, or be 0.

        `pad` fills other dimensions that differ. A list that holds no tensor counts as rows.
        """
        return concat(self._scope, x, dim, pad)

    def gather(self, obj: _Value, dst: int | None = None) -> list[_Value] | None:
        """Return one picklable object from each rank, or None on ranks other than `dst`."""
        return objects.world_gather(self._scope, obj, dst)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Return the object of rank `src`. The other ranks' arguments are ignored."""
        return objects.world_broadcast(self._scope, obj, src)

    def scatter(self, objs: Sequence[_Value] | None, src: int = 0) -> _Value:
        """Return this rank's entry of the list that rank `src` passes."""
        return objects.world_scatter(self._scope, objs, src)  # type: ignore[no-any-return]

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        objects.world_barrier(self._scope)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once for the whole run. It is no collective, and waits for nobody."""
        if self._scope.rank == 0:
            builtins.print(*args, **{"flush": True, **kwargs})

    def on_main(
        self,
        fn: Callable[_Arguments, _Value],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Value:
        """Run `fn` on rank 0, as a world of one and with no time limit.

        Every rank gets its result or its exception, and random state stays common.
        """
        return turns.on_main(self._scope, partial(fn, *args, **kwargs))  # type: ignore[no-any-return]

    def main_first(self) -> AbstractContextManager[None]:
        """Let rank 0 run the block, then the others, with no time limit: downloads, caches."""
        return turns.main_first(self._scope)

    # Data

    def loader(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        micro_batch_size: int | None = None,
        lengths: Any = None,
        max_tokens: int | None = None,
        balance: bool = False,
        shuffle: bool = False,
        drop_last: bool = False,
        steps: int | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        seed: int | None = None,
        progress: bool | None = None,
        trust_state_dict: bool = False,
        **dataloader_options: Any,
    ) -> Loader:
        """Return a loader whose batches are those of one process. Nothing is padded or repeated.

        Args:
            dataset: A map-style dataset, an `IterableDataset` or a `ShardedStream`, whole on every
                rank.
            batch_size: The samples in a batch, on all ranks together.
            micro_batch_size: Cut each batch into pieces of this size, whatever the number of
                ranks. Without it, each rank gets one near-equal piece.
            lengths: One whole number for each sample, or for a stream, a function of the sample.
                Each batch is sorted by them before it is cut, and its pieces are dealt by cost.
            max_tokens: With `lengths`, the most that a piece's rows times its longest row may be.
            balance: Give ranks that prove slower fewer micro-batches.
            shuffle: Take a new order in each epoch.
            drop_last: Leave out a last batch that is short.
            steps: Run on across epochs until `loader.step` is this.
            sampler: The order of all ranks together, as is `batch_sampler`.
            seed: Fixes order and random numbers. By default it is drawn from torch's generator.
            progress: False for no bar or lines. True adds a first and a last line to a log.
            trust_state_dict: Resume a stream from its own `state_dict`, rather than read again
                what was done. It is quicker, and exact only if that state is whole.
            dataloader_options: Those of torch's `DataLoader`. `num_workers` is per process, and
                `collate_fn` sees one piece.
        """
        micro_batch_size = optional_number("micro_batch_size", micro_batch_size, least=1)
        source = make_source(
            dataset,
            batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            sampler=sampler,
            batch_sampler=batch_sampler,
            lengths=lengths,
            options=dataloader_options,
            scope=self._stepper.scope,
            micro_batch_size=micro_batch_size,
            is_endless=steps is not None,
            is_by_cost=lengths is not None or max_tokens is not None or bool(balance),
            trust_state_dict=trust_state_dict,
        )
        if self._threads is not None:
            self._threads.make_room(dataloader_options.get("num_workers", 0))
        return Loader(
            self._stepper,
            source,
            self._seeds,
            seed=optional_number("seed", seed, least=0),
            micro_batch_size=micro_batch_size,
            max_tokens=optional_number("max_tokens", max_tokens, least=1),
            balance=balance,
            steps=optional_number("steps", steps, least=0),
            progress=progress,
        )

    def batches(
        self,
        iterable: Iterable[Any],
        *,
        accumulate: int = 1,
        size: Callable[[Any], int] | None = None,
        seed: int | None = None,
        trust_state_dict: bool = False,
    ) -> Loader:
        """Return a loader over what is already divided by rank, such as your own `DataLoader`.

        Each item is one piece of `size(item)` samples, by default its first tensor's length. A
        batch takes up to `accumulate` items from each rank. Ranks may run dry at different times.
        `seed` and `trust_state_dict` are as for `loader`.
        """
        told = self._epochs_told if seed is None else WeakKeyDictionary()
        source = DividedSource(self._scope, iterable, accumulate, size, trust_state_dict, told)
        if self._threads is not None:
            self._threads.make_room(getattr(iterable, "num_workers", 0))
        seed = optional_number("seed", seed, least=0)
        return Loader(self._stepper, source, self._seeds, seed=seed)

    # Models

    def replicate(
        self,
        model: _Value,
        *,
        sync_batch_norm: bool = True,
        reduce_dtype: torch.dtype | None = None,
        buffers: Rules = None,
    ) -> _Value:
        """Move a module or a parameter to `device`, copy rank 0's values, and return it unwrapped.

        From then on its gradients are combined over ranks.

        Args:
            model: Or a `GradScaler`, which is readied for a rank with no piece.
            sync_batch_norm: If False, BatchNorm normalises each piece by itself.
            reduce_dtype: Round gradients to this dtype for their way between hosts or GPUs.
                `torch.bfloat16` halves the traffic.
            buffers: How to combine a buffer that the ranks change differently in the loop:
                "first", "mean", "min", "max" or "local", or a dict of those by the buffer's name.
        """
        self._replicas.add(model, sync_batch_norm, reduce_dtype, buffers)
        if not isinstance(model, torch.amp.GradScaler):
            self._events.replicated.emit(model)
        return model

    def shard_model(
        self,
        model: _Module,
        *,
        blocks: Blocks = None,
        param_dtype: torch.dtype | None = None,
        weights: str | os.PathLike[str] | None = None,
        init: Callable[[torch.nn.Module], object] | None = None,
    ) -> _Module:
        """Like `replicate`, but each rank keeps 1/N of the weights, gradients and optimizer state.

        The parameters become DTensors, and a block is whole only while it runs.

        Args:
            model: Its values are rank 0's. On the meta device, it is filled block by block.
            blocks: The modules, or their classes, that are gathered one at a time. By default,
                those of which a `ModuleList` or `Sequential` holds several of one class.
            param_dtype: Gather and compute in this dtype. The slices keep their own.
            weights: A safetensors file, or a folder of them as Hugging Face lays it out.
            init: Sets a module's tensors where they are on the meta device and not in `weights`.
                It is called as by `model.apply`, with random numbers that do not depend on N.
        """
        from abreast.shard.sharding import shard_model

        arguments = model, blocks, param_dtype, weights, init
        shard_model(self._scope, self._replicas, self._stepper.expect_shards, *arguments)
        self._events.replicated.emit(model)
        return model

    def export(
        self,
        model: torch.nn.Module,
        directory: str | os.PathLike[str],
        *,
        trainable_only: bool = False,
    ) -> Path:
        """Write any model, sharded or not, as safetensors that `from_pretrained` reads.

        Every rank calls it. Rank 0 writes, one tensor at a time, and all get its folder.

        Args:
            model: Its configuration is written too, if it has one as transformers' models do.
            directory: Files of an earlier export there are replaced once the new ones are whole.
            trainable_only: Write only a peft model's adapter. Of any other model, write only the
                buffers and the parameters that require a gradient.
        """
        from abreast.shard.export import export

        return export(self._scope, model, directory, trainable_only)

    @uncompiled
    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
        """Scale the gradients so that their norm is at most `max_norm`, and return what it was.

        The same gradients give the same bits at any N, sharded or replicated.
        """
        shards = self._stepper.shards
        found = clipping.checked(parameters, max_norm, shards and shards.replaced)
        return clipping.clip_grad_norm_(self._scope, found, max_norm, self._bitwise)

    @uncompiled
    def backward(
        self,
        loss: Tensor,
        *,
        count: float | Tensor | None = None,
        weight: float | Tensor | None = None,
        **options: Any,
    ) -> None:
        """Run the backward pass of a loss that is not a mean over the piece's samples.

        Args:
            loss: One number.
            count: `loss` is a mean over this many other things, such as tokens.
            weight: Add this many times the gradient as it is, as for a summed loss.
            options: Those of `Tensor.backward`, such as `retain_graph`.
        """
        self._stepper.backward(loss, count, weight, options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Outside the loop, defer the averaging of gradients to the next backward pass."""
        return self._stepper.no_sync()

    def raise_together(self) -> AbstractContextManager[None]:
        """Raise any rank's exception in the block on every rank, and abort the step under way.

        Put it around the loop, and catch the exception outside, to skip a batch on all ranks.
        """
        return self._stepper.raise_together()

    def shard_optimizer(
        self, optimizer: _Optimizer, *, by: Literal["element", "parameter"] | None = None
    ) -> _Optimizer:
        """Keep 1/N of an optimizer's state and work on each rank, and return the same object.

        Its results keep their bits. `step` and `state_dict` become collectives. For one that is
        not torch's, `by` says what a weight's update depends on: that weight, or its tensor.
        """
        self._sharding.add(optimizer, by)
        return optimizer

    # Evaluation

    def map(
        self,
        fn: Callable[[Any], Any],
        items: Any,
        *,
        dst: int | None = None,
        pad: float | None = None,
        seed: int | None = None,
    ) -> Any:
        """Apply `fn` to each item once, on some rank, as in a world of one.

        For a loader, return `fn(piece)` under `no_grad`, joined as by `concat` in the loader's
        order. For any other sequence, return the list of `fn(item)`. Off `dst`, return None.
        Each call draws other random numbers, unless it is given a `seed`.
        """
        return self._mapper.map(fn, items, seed, dst, pad)

    def imap(
        self,
        fn: Callable[[Any], Any],
        items: Any,
        *,
        dst: int | None = None,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """Yield each result of `fn` in order, in bounded memory. Every rank must iterate."""
        return self._mapper.imap(fn, items, seed, dst)

    def meter(self) -> Meter:
        """Return a new meter, for means of metrics over steps and ranks."""
        return Meter(self._scope)

    # Checkpoints

    def checkpointer(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | timedelta | None = None,
        keep: int | None = 3,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Checkpointer:
        """Return a checkpointer. From now on, SIGTERM and SIGUSR1 save before they end the run.

        Args:
            directory: A path, or any URL that fsspec knows, such as `s3://bucket/runs/a`. Only
                rank 0 needs to see it, and only one job can save there at a time.
            state: Names for objects with `state_dict` and `load_state_dict`, or for plain dicts,
                which are updated in place. Random state is always included.
            every: Save in the background at this many steps of the loader that trains, or
                after this much time.
            keep: How many of this run's unnamed checkpoints to keep, or None for all.
            storage_options: For a URL, the arguments of its fsspec file system.
        """
        return Checkpointer(
            self._coordinator,
            directory,
            state,
            every=every,
            keep=keep,
            storage_options=storage_options,
        )
