"""Each column's range, mean and deviation in one pass and bounded memory, and what looks wrong in them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from replaystore.store import EpisodeInfo, Store
from replaystore.store.reading.pieces import Block, scan
from replaystore.store.reading.running_figures import Moments
from replaystore.store.store import reader_of
from replaystore.tools.analysis.findings import time_limit
from replaystore.tools.analysis.named_columns import NamedColumn, columns_of
from replaystore.tools.analysis.selecting import filter_of_ids
from replaystore.tools.terminal.printing import count, number

MOST_DIMENSIONS_LISTED = 1024
MIN_TERMINATIONS_TO_SUSPECT = 3
FIGURES = ("min", "max", "mean", "std", "not_finite")
PLACES = ("min_at", "max_at")
MOST_DIMENSIONS_TRANSPOSED = 16  # NumPy reduces short rows several times slower than long columns


def _numeric_columns(store: Store) -> list[NamedColumn]:
    return [column for column in columns_of(store) if not column.is_text]


def measure(
    store: Store, episodes: Sequence[EpisodeInfo], update: Callable[[int], None] = lambda done: None
) -> dict[str, Any]:
    """The figures and warnings of `episodes`. NaN and infinity are counted, and left out of the other figures."""
    columns = _numeric_columns(store)
    tallies = [_Tally(column) for column in columns]
    (rewards,) = (tally for tally in tallies if tally.column.role == "reward")
    for blocks in scan(reader_of(store), np.array([episode.id for episode in episodes], np.int64), columns):
        for tally, block in zip(tallies, blocks, strict=True):
            tally.add(block)
        update(rewards.rows)
    return {
        "transitions": rewards.rows,
        "episodes": len(episodes),
        "columns": {tally.column.name: tally.report() for tally in tallies},
        "warnings": [*(warning for tally in tallies for warning in tally.warnings()), *_time_limit_warning(episodes)],
    }


def table_rows(store: Store, report: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A report's figures with a row for each dimension, or one for a column too wide to list."""
    for column in _numeric_columns(store):
        figures = report["columns"][column.name]
        if figures["dimensions"] is None:
            yield {"name": column.name, **{key: figures[key] for key in FIGURES}}
            continue
        for dimension in range(column.dimensions):
            each = {key: figures["dimensions"][key][dimension] for key in (*FIGURES, *PLACES)}
            yield {"name": column.name + column.subscript(dimension), **each}


def _warning(
    kind: str, column: str | None, message: str, place: tuple[int, int] | None = None, ids: Collection[int] = ()
) -> dict[str, Any]:
    episode_id, t = place or (None, None)
    first = f" The first is at step {t} of episode {episode_id}." if place else ""
    episodes = {"episodes": len(ids) or None, "where": filter_of_ids(sorted(ids)) if ids else None}
    return {"kind": kind, "column": column, "message": message + first, "episode_id": episode_id, "t": t} | episodes


def _time_limit_warning(episodes: Sequence[EpisodeInfo]) -> Iterator[dict[str, Any]]:
    if piled_up := next(time_limit(episodes), None):
        yield _warning("one_length", None, piled_up.message, ids=piled_up.ids.tolist())
        return
    lengths = [episode.length for episode in episodes if episode.ending == "terminated"]
    if len(lengths) >= MIN_TERMINATIONS_TO_SUSPECT and len(set(lengths)) == 1:
        yield _warning(
            "one_length",
            None,
            f"All {len(lengths):,} terminations fall at length {lengths[0]}. If that is a time limit, "
            "they should be truncations, or a learner will not bootstrap there.",
            ids=[episode.id for episode in episodes if episode.ending == "terminated"],
        )


def _bounds(column: NamedColumn) -> tuple[np.ndarray, np.ndarray]:
    space = column.space
    if isinstance(space, Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, Discrete | MultiDiscrete):
        start = np.ravel(space.start)
        sizes: Any = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        return start, start + (sizes - 1)
    return np.zeros(1), np.ones(1)


class _Tally:
    """One column's running figures, for each dimension."""

    def __init__(self, column: NamedColumn) -> None:
        self.column = column
        self.rows = 0
        self._low, self._high = _bounds(column)
        self._moments = Moments(column.dimensions)
        self._is_listed = column.dimensions <= MOST_DIMENSIONS_LISTED and not column.is_picture
        self._places: dict[str, dict[int, tuple[int, int]]] = {key: {} for key in PLACES}  # by dimension
        self._faults: dict[str, tuple[int, tuple[int, int]]] = {}  # how many steps, and where the first is
        self._faulty_ids: dict[str, set[int]] = {}

    def add(self, block: Block) -> None:
        if len(block.values):
            self.rows += len(block.values)
            with np.errstate(over="ignore", invalid="ignore"):
                self._take(block, block.values.reshape(len(block.values), -1))

    def _take(self, block: Block, values: np.ndarray) -> None:
        if values.shape[1] <= MOST_DIMENSIONS_TRANSPOSED:
            values = np.asfortranarray(values)
        least, greatest = self._moments.min, self._moments.max
        finite, low, high = self._moments.add(values)
        if self._is_listed:
            self._locate("min_at", block, values, low, np.flatnonzero(low < least))
            self._locate("max_at", block, values, high, np.flatnonzero(high > greatest))
        if finite is not True:
            self._note("not_finite", block, ~finite.all(1))
        if (low < self._low).any() or (high > self._high).any():
            self._note("outside_space", block, (((values < self._low) | (values > self._high)) & finite).any(1))

    def _locate(self, key: str, block: Block, values: np.ndarray, extremes: np.ndarray, new: np.ndarray) -> None:
        """Note the episode and step of each of the `new` dimensions' extremes."""
        rows = (values[:, new] == extremes[new]).argmax(0)
        places = zip(block.episode_ids[rows].tolist(), block.steps[rows].tolist(), strict=True)
        self._places[key].update(zip(new.tolist(), places, strict=True))

    def _note(self, kind: str, block: Block, faulty: np.ndarray) -> None:
        row = faulty.argmax()
        amount, place = self._faults.get(kind, (0, (int(block.episode_ids[row]), int(block.steps[row]))))
        self._faults[kind] = (amount + int(faulty.sum()), place)
        self._faulty_ids.setdefault(kind, set()).update(block.episode_ids[faulty].tolist())

    def report(self) -> dict[str, Any]:
        moments, total = self._moments, int(self._moments.count.sum())
        whole: dict[str, Any] = dict.fromkeys(FIGURES) | {"not_finite": self.rows * self.column.dimensions - total}
        with np.errstate(all="ignore"):
            if total:
                mean = (moments.count / total) @ moments.mean
                variance = (moments.squares.sum() + moments.count @ (moments.mean - mean) ** 2) / total
                whole |= {"min": moments.min.min(), "max": moments.max.max(), "mean": mean, "std": np.sqrt(variance)}
            each = moments.figures()
        dimensions = None
        if self._is_listed:
            dimensions = {key: np.where(moments.count > 0, values, None).tolist() for key, values in each.items()}  # type: ignore[call-overload]
            dimensions["not_finite"] = (self.rows - moments.count).tolist()
            for key, places in self._places.items():
                dimensions[key] = [places.get(dimension) for dimension in range(self.column.dimensions)]
        return {"count": self.rows, **whole, "dimensions": dimensions}

    def warnings(self) -> Iterator[dict[str, Any]]:
        name = self.column.name
        for kind, fault in (("not_finite", "holds NaN or infinity"), ("outside_space", "is outside its space")):
            if kind in self._faults:
                amount, place = self._faults[kind]
                yield _warning(kind, name, f"{name} {fault} at {count(amount, 'step')}.", place, self._faulty_ids[kind])
        if constant := self._constant():
            yield _warning("constant", name, constant)

    def _constant(self) -> str | None:
        column, moments = self.column, self._moments
        fixed = np.flatnonzero((moments.min == moments.max) & (moments.count > 1))
        if column.role == "reward" and moments.max[0] != 0:  # the same reward for each step survived is a usual design
            return None
        if column.is_picture:  # most pictures have pixels that never change
            return f"{column.name} never changes." if len(fixed) == column.dimensions else None
        listed = [f"{column.name}{column.subscript(each)} = {number(moments.min[each])}" for each in fixed[:8]]
        more = f" and {len(fixed) - 8:,} more" if len(fixed) > 8 else ""
        return f"Constant at every step: {', '.join(listed)}{more}." if listed else None
