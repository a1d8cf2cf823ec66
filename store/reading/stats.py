"""`Store.stats`: what normalisation needs, in one pass."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from replaystore.store import spaces
from replaystore.store.episodes import Where, check_fit, check_where
from replaystore.store.errors import EmptyError, InvalidError
from replaystore.store.format.schema import Column
from replaystore.store.hints import did_you_mean
from replaystore.store.progress import RowProgress
from replaystore.store.reading.added_values import AddedValues
from replaystore.store.reading.pieces import scan
from replaystore.store.reading.running_figures import Moments, Quantiles
from replaystore.store.reading.store_reader import StoreReader
from replaystore.store.values import real_number

MAX_QUANTILES = 1024
MAX_QUANTILE_ROW_BYTES = 1 << 18
_NARROW = 64  # NumPy reduces rows of fewer values faster if each dimension is contiguous


class _Leaf(NamedTuple):
    path: tuple[spaces.Key, ...]  # as in a batch
    shape: tuple[int, ...]
    dtype: np.dtype
    role: str
    stored: Column | AddedValues | None

    def names(self) -> list[str]:
        """Of the whole value, then of each part that holds this leaf, and last its own."""
        return [".".join(map(str, self.path[: k + 1])) for k in range(len(self.path))]


def _leaves(reader: StoreReader) -> list[_Leaf]:
    schema = reader.schema
    roots: list[tuple[tuple[str, ...], Space, str, Sequence[Column | AddedValues | None]]] = [
        (("obs",), schema.observation_space, "obs", schema.obs),
        (("action",), schema.action_space, "step", schema.action),
        (("reward",), Box(-np.inf, np.inf, (), np.float64), "step", [None]),
        (("info",), schema.info_spaces, "obs", schema.infos),
        ((), schema.extra_spaces, "step", schema.extras),
        *(((name,), column.layout.space, "step", [column]) for name, column in reader.added().items()),
    ]
    return [
        _Leaf((*root, *leaf.keys), leaf.shape, leaf.dtype, role, stored)
        for root, space, role, columns in roots
        for leaf, stored in zip(spaces.leaves(space), columns, strict=True)
    ]


def _under(name: Any, leaves: list[_Leaf], argument: str) -> list[_Leaf]:
    if not (found := [leaf for leaf in leaves if name in leaf.names()]):
        known = list(dict.fromkeys(known for leaf in leaves for known in leaf.names()))
        raise InvalidError(f"{argument} names {name!r:.80}, which is none of {known}.{did_you_mean(str(name), known)}")
    if not (found := [leaf for leaf in found if leaf.dtype.kind != "O"]):
        raise InvalidError(f"{name!r} is text, which has no mean; leave it out")
    return found


class _Tally:
    def __init__(self, leaf: _Leaf, pooled: Any, fractions: list[float]) -> None:
        name, self._fractions = leaf.names()[-1], fractions
        try:
            self._pooled = np.lib.array_utils.normalize_axis_tuple(pooled, len(leaf.shape))
        except (TypeError, ValueError):
            raise InvalidError(f"pool has {pooled!r:.80} for {name!r}; give axes of its shape {leaf.shape}") from None
        self._shape = tuple(size for axis, size in enumerate(leaf.shape) if axis not in self._pooled)
        self._dimensions, self.rows = math.prod(self._shape), 0
        if fractions and self._dimensions * leaf.dtype.itemsize > MAX_QUANTILE_ROW_BYTES:
            raise InvalidError(
                f"quantiles are for values of up to {MAX_QUANTILE_ROW_BYTES:,} bytes, and {name!r} has the shape "
                f"{self._shape}; leave it out, or take some of its axes together with pool="
            )
        self._moments, self._quantiles = Moments(self._dimensions), Quantiles(self._dimensions * leaf.dtype.itemsize)

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        self.rows += len(values)
        values = np.moveaxis(values, [axis + 1 for axis in self._pooled], range(len(self._pooled)))
        values = values.reshape(-1, self._dimensions)
        values = np.asfortranarray(values) if self._dimensions < _NARROW else values
        self._moments.add(values)
        if self._fractions:
            self._quantiles.add(values)

    def figures(self) -> dict[str, Any]:
        count, shape = self._moments.count, self._shape
        found = {key: np.where(count, value, np.nan).reshape(shape) for key, value in self._moments.figures().items()}
        quantiles = self._quantiles.at(self._fractions) if self._fractions else np.zeros(0)
        return found | {"quantiles": quantiles.reshape(len(self._fractions), *shape), "count": count.reshape(shape)}


def measure(
    reader: StoreReader,
    keys: Iterable[str] | None,
    quantiles: Iterable[float],
    where: Where | None,
    pool: Mapping[str, Any] | None,
    progress: RowProgress,
) -> dict[str, Any]:
    if not isinstance(quantiles, Iterable) or len(quantiles := list(quantiles)) > MAX_QUANTILES:
        raise InvalidError(f"quantiles must be a list of up to {MAX_QUANTILES:,} fractions, such as [0.01, 0.99]")
    check_where(where)
    check_fit(where, [reader.schema.uuid], reader.iter_episodes())
    if not isinstance(pool := {} if pool is None else pool, Mapping):
        raise InvalidError(f"pool must be a dict such as {{'obs.camera': (0, 1)}}, not {pool!r:.80}")
    leaves, fractions = _leaves(reader), [real_number(fraction, "a quantile", 0, 1) for fraction in quantiles]
    if keys is None:
        keys = [leaf.names()[0] for leaf in leaves if leaf.dtype.kind != "O"]
    names = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not (chosen := {name: found for found, name in ((_under(name, leaves, "keys"), name) for name in names)}):
        raise InvalidError("keys is empty; name at least one, or leave keys out")
    wanted = list({leaf.path: leaf for found in chosen.values() for leaf in found}.values())
    pooled = {leaf.path: axes for name, axes in pool.items() for leaf in _under(name, wanted, "pool")}
    tallies = {leaf.path: _Tally(leaf, pooled.get(leaf.path, ()), fractions) for leaf in wanted}

    accepted = ((e.id, e.length - e.first_step) for e in reader.iter_episodes() if where is None or where(e))
    ids, lengths = np.fromiter(accepted, np.dtype((np.int64, 2))).T
    steps, done, total = _Leaf((), (), np.dtype(float), "step", None), 0, int(lengths.sum())
    for counted, *blocks in scan(reader, ids, [steps, *wanted]):
        with np.errstate(over="ignore", invalid="ignore"):
            for tally, block in zip(tallies.values(), blocks, strict=True):
                tally.add(block.values)
        progress(done := min(done + len(counted.values), total), total)
    if not all(tally.rows for tally in tallies.values()):
        raise EmptyError(
            "there is nothing to measure: " + ("no episode passes `where`" if where else "no step is held")
        )

    result: dict[Any, Any] = {}
    figures = {path: tally.figures() for path, tally in tallies.items()}
    for name, found in chosen.items():
        for leaf in found:
            *outer, last = name, *leaf.path[leaf.names().index(name) + 1 :]
            nest = result
            for key in outer:
                nest = nest.setdefault(key, {})
            nest[last] = figures[leaf.path]
    return result
