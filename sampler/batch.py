"""A batch: a dict of arrays, nested as the spaces are. What only this package does to one is in functions here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from replaystore.store.errors import InvalidError
from replaystore.store.spaces import map_arrays
from replaystore.store.tensors import on_host
from replaystore.store.values import IdMemory, blank, stores_behind, whole_number

if TYPE_CHECKING:
    import torch

MAX_STEPS = 1 << 24  # in one window
_ID = np.dtype("int64")
_NEEDED_LATER = ("id", "mask", "source")


def as_numpy(value: Any) -> np.ndarray:
    return np.asarray(on_host(value))


def is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def padded(array: np.ndarray, steps: int) -> np.ndarray:
    if array.shape[1] >= steps:
        return array
    longer = np.full((len(array), steps, *array.shape[2:]), blank(array.dtype), array.dtype)
    longer[:, : array.shape[1]] = array
    return longer


def new_ids(shape: tuple[int, ...], stores: tuple[str, ...]) -> np.ndarray:
    owner = IdMemory(shape, _ID)
    owner.stores = stores
    return owner.view(np.ndarray)


def stores_of(batch: Any) -> tuple[str, ...]:
    """The UUID of the store of each source of a batch, or of its ids. Empty where nothing tells."""
    if stores := getattr(batch, "_stores", ()):
        return stores
    return stores_behind(batch.get("id") if isinstance(batch, Mapping) else batch)


def ids_as_drawn(batch: Any, store: str) -> np.ndarray | None:
    """A batch's ids, if they are one line of int64 and all from this store."""
    if type(batch) is not Batch or batch._stores != (store,) or "source" in batch:
        return None
    ids = batch.get("id")
    return ids if type(ids) is np.ndarray and ids.dtype is _ID and ids.ndim == 1 else None


class Batch(dict[str, Any]):
    """What a sampler returns: a dict of arrays with a row for each window, nested as the spaces are.

    The window decides the keys. The caller owns the arrays, and no later draw overwrites them.
    """

    position: int | None = None
    """The store's `num_added` when the batch was read. Give it to `sweep` or `all` as `since` to get what is new."""
    _burn_in = 0
    _stores: tuple[str, ...] = ()  # the UUID of each source's store
    _unlisted: Mapping[str, Any] = {}  # what `keys` left out, but splitting and updating priorities need

    def copy(self) -> "Batch":
        """Return a new batch with the same arrays. Unlike a plain dict, it still knows its store."""
        return _changed(self, lambda value: value)

    def __or__(self, other: Any) -> "Batch":  # type: ignore[override]
        batch = self.copy()
        batch.update(other)
        return batch

    def __ror__(self, other: Any) -> "Batch":  # type: ignore[override]
        batch = self.copy()
        batch.clear()
        batch.update({**other, **self})
        return batch

    def to_torch(self, device: "str | torch.device" = "cpu") -> "Batch":
        """Return a batch of tensors on `device`. On the CPU they share the arrays' memory. Text stays as it is."""
        import torch

        device = torch.device(device)
        on_cpu = device.type == "cpu"

        def tensor(array: Any) -> Any:
            if is_text_array(array):
                return array
            if on_cpu and type(array) is np.ndarray:
                return torch.from_numpy(array)  # four times as fast
            return torch.as_tensor(array, device=device)

        return map_batch(tensor, self)

    def split(self, length: int) -> "Batch":
        """Cut each sequence into chunks of `length` steps, for truncated backpropagation, and return those as a batch.

        Chunks of padding alone are left out. With burn-in, each chunk is preceded by as many steps as its sequence was.
        Raises `InvalidError` unless this is a batch of `Sequences` or `Episodes`, in NumPy arrays.
        """
        length, mask = whole_number(length, "length", most=MAX_STEPS), find(self, "mask")
        if not isinstance(mask, np.ndarray):
            raise InvalidError("split() is for batches of Sequences or Episodes, before to_torch()")
        windows, chunks = np.nonzero(mask[:, self._burn_in :: length])
        steps = chunks[:, None] * length + np.arange(self._burn_in + length)

        def cut(array: np.ndarray) -> np.ndarray:
            if array.ndim == 1:
                return array[windows]
            return padded(array, int(steps.max(initial=0)) + 1)[windows[:, None], steps]

        batch = map_batch(cut, self)
        batch._unlisted = {"window": windows, **batch._unlisted}
        return batch

    def minibatches(self, batch_size: int, seed: int | np.random.Generator | None = None) -> Iterator["Batch"]:
        """Iterate once over the rows, shuffled by `seed`, in batches of up to `batch_size`."""
        size = whole_number(batch_size, "batch_size")
        order = np.random.default_rng(seed).permutation(len(find(self, "id")))
        return (take_rows(self, order[start : start + size]) for start in range(0, len(order), size))


def new_batch(position: int | None, burn_in: int, stores: tuple[str, ...]) -> Batch:
    batch = Batch()
    batch.position, batch._burn_in, batch._stores = position, burn_in, stores
    return batch


def set_stores(batch: Batch, stores: tuple[str, ...]) -> None:
    """Say which stores a batch is from. Its ids are copied, to say so too."""
    batch._stores = stores
    if "id" in batch:
        ids, batch["id"] = batch["id"], new_ids(batch["id"].shape, stores)
        batch["id"][...] = ids


def set_ids(batch: Batch, ids: np.ndarray) -> None:
    if "id" in batch:
        batch["id"] = ids
    else:
        batch._unlisted = {**batch._unlisted, "id": ids}


def narrow(batch: Batch, keys: Sequence[str]) -> None:
    left_out = {key: batch.pop(key) for key in list(batch) if key not in keys}
    batch._unlisted = {key: left_out[key] for key in _NEEDED_LATER if key in left_out}


def with_unlisted(batch: Batch) -> dict[str, Any]:
    return {**batch._unlisted, **batch}


def _changed(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    new = Batch({key: change(value) for key, value in batch.items()})
    new.position, new._burn_in, new._stores = batch.position, batch._burn_in, batch._stores
    new._unlisted = {key: change(value) for key, value in batch._unlisted.items()}
    return new


def map_batch(function: Callable[[Any], Any], batch: Batch) -> Batch:
    return _changed(batch, lambda value: map_arrays(function, value))


def take_rows(batch: Batch, rows: np.ndarray) -> Batch:
    return map_batch(lambda array: array[rows], batch)


def find(batch: Mapping[str, Any], key: str) -> Any:
    return batch[key] if key in batch else getattr(batch, "_unlisted", {}).get(key)


def step_mask(batch: Mapping[str, Any]) -> Any:
    """The mask of a batch of padded sequences. Any other batch gives None, even if it has a mask for each key."""
    return None if isinstance(mask := find(batch, "mask"), dict) else mask


def join(batches: Sequence[Batch], keys: Sequence[str]) -> Batch:
    """One after the other. Whole episodes are padded to the longest."""
    masks = [step_mask(batch) for batch in batches]
    steps = 0 if masks[0] is None else max(mask.shape[1] for mask in masks)

    def concatenate(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate([padded(a, steps) for a in arrays] if steps and arrays[0].ndim > 1 else arrays)

    def joined(key: str) -> Any:
        values = [batch[key] if key in batch else batch._unlisted[key] for batch in batches]
        is_plain = not steps and type(values[0]) is np.ndarray
        return np.concatenate(values) if is_plain else map_arrays(concatenate, *values)

    batch = Batch({key: joined(key) for key in keys})
    batch._burn_in = batches[0]._burn_in
    batch._unlisted = {key: joined(key) for key in ("id", "mask")[: 1 + bool(steps)] if key not in keys}
    return batch
