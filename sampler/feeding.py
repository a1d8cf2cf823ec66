"""Getting batches to a learner without making it wait."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from replaystore.sampler.batch import Batch, map_arrays
from replaystore.sampler.limiter import RateLimiter
from replaystore.sampler.mix import Mix
from replaystore.sampler.sampler import Sampler
from replaystore.store.errors import InvalidError
from replaystore.store.values import whole_number

if TYPE_CHECKING:
    import torch


def prefetch(
    sampler: Sampler | Mix,
    batch_size: int,
    *,
    device: "str | torch.device | None" = None,
    depth: int = 2,
    limiter: RateLimiter | None = None,
    timeout: float | None = None,
) -> Generator[Batch, None, None]:
    """Endless batches, of which a thread keeps `depth` ready. Its errors are raised here, and it stops when the
    iterator is closed or dropped. With a `device` they are tensors; for CUDA they go through pinned memory.
    `timeout` bounds each wait for the `limiter`.
    """
    size, depth = whole_number(batch_size, "batch_size"), whole_number(depth, "depth", most=1024)
    if limiter is not None and limiter._batch != size:
        raise InvalidError(f"the limiter counts batches of {limiter._batch}, but batch_size is {size}")
    pinned = device is not None and _is_cuda(device)

    def prepare() -> Batch:
        batch = sampler.sample(size)
        if device is not None:
            batch = batch.to_torch("cpu" if pinned else device)
        return _each_tensor(batch, lambda tensor: tensor.pin_memory()) if pinned else batch

    def batches() -> Generator[Batch, None, None]:
        pool = ThreadPoolExecutor(1, "replaystore-prefetch")
        try:
            coming: deque[Future[Batch]] = deque()
            while True:
                if limiter is not None and not coming:
                    limiter.wait_to_sample(timeout)
                    coming.append(pool.submit(prepare))
                while len(coming) <= depth and (limiter is None or limiter._claim_batch()):
                    coming.append(pool.submit(prepare))
                batch = coming.popleft().result()
                # Copied on the learner's own stream, so its kernels see the batch whole without a synchronisation.
                yield _each_tensor(batch, lambda tensor: tensor.to(device, non_blocking=True)) if pinned else batch
        finally:
            pool.shutdown(cancel_futures=True)

    return batches()


def _is_cuda(device: "str | torch.device") -> bool:
    import torch

    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InvalidError(f"device is {device!r}, but torch finds no CUDA device; use 'cpu'")
    return torch.device(device).type == "cuda"


def _each_tensor(batch: Batch, function: Any) -> Batch:
    return batch._changed(lambda _, value: map_arrays(function, value))


def as_dataset(sampler: Sampler | Mix, batch_size: int) -> "torch.utils.data.IterableDataset[Batch]":
    """An endless torch dataset of whole batches, for `DataLoader(dataset, batch_size=None, num_workers=...)`."""
    from replaystore.sampler.dataset import BatchDataset

    return BatchDataset(sampler, whole_number(batch_size, "batch_size"))
