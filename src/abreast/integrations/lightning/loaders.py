"""What Lightning iterates in place of the user's `DataLoader`s."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import count, islice
from typing import Any

from abreast.data.batch import Batch
from abreast.data.loader import Loader
from abreast.errors import ConfigError
from abreast.world import World


class _InPlaceOf:
    """Scripts read `trainer.train_dataloader.dataset` and the like, so it has those too."""

    def __init__(self, original: Any, loader: Loader) -> None:
        self._original, self.loader = original, loader

    def __len__(self) -> int:
        return len(self.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A Trainer can be pickled or copied, and then has the user's own loader again."""
        return _identity, (self._original,)

    def __getattr__(self, name: str) -> Any:
        # With a state of Lightning's kind, only this strategy could open the checkpoint.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._original, name)


class TrainingBatches(_InPlaceOf):
    """Lightning counts the epochs. `saved` is what `state` gave in the run that is resumed."""

    def __init__(
        self, original: Any, loader: Loader, trainer: Any, saved: dict[str, Any] | None
    ) -> None:
        super().__init__(original, loader)
        self._trainer, self._saved = trainer, saved
        self._batches: Generator[Batch, None, None] | None = None
        self._epoch = 0
        self._next_epoch: int | None = None
        """That of the next batch, once a batch has been trained on."""

    def note_step(self) -> None:
        self._saved, self._next_epoch = None, self._epoch + self._trainer.is_last_batch

    def state(self) -> dict[str, Any] | None:
        if self._next_epoch is None:
            return self._saved
        is_between = self._next_epoch > self._epoch
        return {"loader": self.loader.state_dict(), "epoch": self._next_epoch, "edge": is_between}

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning settles its epoch only after it has called this.
        loader, saved, epoch = self.loader, self._saved, self._trainer.current_epoch
        self._end_pass()
        if saved is not None:
            epoch = max(epoch, saved["epoch"])
            if not saved["edge"] and epoch == saved["epoch"]:
                loader.load_state_dict(saved["loader"])
            elif saved["loader"]["carried"]:
                # Bring the sampler's generator to where that epoch left it. The data may be new.
                with suppress(ConfigError):
                    loader.load_state_dict(saved["loader"])
                    next(iter(loader), None)
        loader.set_epoch(epoch)
        self._epoch = epoch
        self._batches = (batch for batch in loader)
        # A checkpoint of another strategy says only how many batches were done.
        is_foreign = saved is None and self._next_epoch is None and self._trainer.ckpt_path
        done = self._trainer.fit_loop.batch_idx + 1 if is_foreign else 0
        yield from islice(self._batches, done, None)

    def _end_pass(self) -> None:
        """Lightning stops at an epoch's last batch, and the loader learns of the end only now."""
        if self._batches is not None:
            if self._next_epoch is not None:
                next(self._batches, None)
            self._batches.close()


class Result:
    """Stands for a batch that some rank evaluates. `get` returns what came of it."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = cache(get)


class EvaluatedBatches(_InPlaceOf):
    """Whole batches go to the ranks in turn, and every rank gets every result, in order.

    `plan` returns the function of a batch and its index, a seed, and how many batches count.
    """

    def __init__(
        self,
        original: Any,
        loader: Loader,
        world: World,
        plan: Callable[[EvaluatedBatches], tuple[Callable[[Any, int], Any], int, int | None]],
    ) -> None:
        super().__init__(original, loader)
        self._world, self._plan = world, plan

    def __iter__(self) -> Iterator[Result]:
        results = self._results()
        # Lightning fetches a stream's first batch before it puts the model in evaluation mode.
        first = Result(partial(next, results))
        yield first
        try:
            first.get()
        except StopIteration:
            return
        for result in results:
            yield Result(partial(_identity, result))

    def _results(self) -> Iterator[Any]:
        world, (step, seed, limit) = self._world, self._plan(self)
        indices = count(world.rank, world.size)

        def evaluate(batch: Any) -> Any:
            # `imap` runs ahead, and a batch too many would still reach the module's metrics.
            index = next(indices)
            return step(batch, index) if limit is None or index < limit else None

        yield from islice(world.imap(evaluate, self.loader, seed=seed), limit)


def _identity(value: Any) -> Any:
    return value
