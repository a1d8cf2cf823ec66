"""A sampler as a torch dataset. The only module here that imports torch when it is imported."""

import itertools
from collections.abc import Iterator
from typing import Any

import cloudpickle
from torch.utils.data import IterableDataset, get_worker_info

from replaystore.sampler.batch import Batch
from replaystore.sampler.mix import Mix
from replaystore.sampler.sampler import Sampler
from replaystore.sampler.selections import Prioritized
from replaystore.store.errors import InvalidError


class BatchDataset(IterableDataset[Batch]):
    """Workers all make the same draws and gather in turn, so that on a store at rest they act as one sampler."""

    def __init__(self, sampler: Sampler | Mix, batch_size: int) -> None:
        self._sampler, self._batch_size = sampler, batch_size
        self._iterations = 0  # a persistent worker keeps its seed

    def __iter__(self) -> Iterator[Batch]:
        sampler, workers, mine = self._sampler, 1, 0
        if (worker := get_worker_info()) is not None:
            self._check_can_move()
            self._iterations += 1
            sampler = sampler._for_worker(worker.seed - worker.id + (self._iterations << 64))
            workers, mine = worker.num_workers, worker.id
        for turn in itertools.cycle(range(workers)):
            if turn == mine:
                yield sampler.sample(self._batch_size)
            else:
                sampler._skip(self._batch_size)

    def _check_can_move(self) -> None:
        samplers = self._sampler._samplers.values() if isinstance(self._sampler, Mix) else [self._sampler]
        if any(isinstance(sampler.selection, Prioritized) for sampler in samplers):
            raise InvalidError("priority updates can't reach worker processes; use num_workers=0, or prefetch()")

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_can_move()
        return _restore, (cloudpickle.dumps(self._sampler), self._batch_size)  # filters are mostly lambdas


def _restore(sampler: bytes, batch_size: int) -> BatchDataset:
    return BatchDataset(cloudpickle.loads(sampler), batch_size)
