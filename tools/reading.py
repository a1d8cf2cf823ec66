"""Steps read in pieces of bounded size, and only in the columns asked for, so that no frame is decoded in vain."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from replaystore.store import EpisodeInfo, Store, priorities
from replaystore.store import layout as at
from replaystore.store.episodes import summarise
from replaystore.store.errors import InvalidError, UnknownKeyError
from replaystore.store.view import View
from replaystore.tools.columns import Column

PIECE_BYTES = 1 << 24
MOST_PIECE_ROWS = 1 << 14


class Block(NamedTuple):
    """Some values of one column, each with its place."""

    episode_ids: np.ndarray
    steps: np.ndarray
    values: np.ndarray


def find_episode(store: Store, id: int) -> EpisodeInfo:
    frozen = store._snapshot is not None
    try:
        return store._log.read(lambda view: summarise(view, [id]).infos(frozen=frozen))[0]
    except UnknownKeyError:
        raise UnknownKeyError(f"{store.path} has no episode {id}. `replaystore episodes` lists those it has.") from None


def held_steps(episode: EpisodeInfo) -> range:
    """The steps that have an observation. The final observation counts as step `length`."""
    return range(episode.first_step, episode.length + episode.has_final_observation)


def step_range(episode: EpisodeInfo, start: int, stop: int | None) -> range:
    """The held steps that `--start` and `--stop` pick, which count back from the end when negative."""
    held = held_steps(episode)
    low, high = (step + episode.length if step < 0 else step for step in (start, held.stop if stop is None else stop))
    if not (steps := range(max(low, held.start), min(high, held.stop))):
        raise InvalidError(f"Episode {episode.id} holds steps {held[0]} to {held[-1]}; --start and --stop pick none.")
    return steps


def read_pieces(
    store: Store, episode: EpisodeInfo, columns: Sequence[Column], steps: range
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Each piece's first step, and an array for each column. Only observations have a value at step `length`."""

    def locate(view: View) -> tuple[int, np.ndarray]:
        summary = summarise(view, [episode.id])
        return int(summary.first_steps[0]), summary.rows(0)

    def read(view: View, start: int, stop: int) -> list[np.ndarray]:
        here, following = rows[start - origin : stop - origin], rows[start - origin + 1 : stop - origin + 1]
        if here[0] < view.state.tail:
            raise UnknownKeyError(f"Step {start} of episode {episode.id} was evicted while it was being read.")
        return [_values(view, column, here if column.role == "obs" else following) for column in columns]

    origin, rows = store._log.read(locate)
    rows, size = rows[: max(episode.length - origin + 1, 0)], _piece_rows(columns)  # it may have grown since
    for start in range(max(steps.start, origin), steps.stop, size):
        yield start, store._log.read(partial(read, start=start, stop=min(start + size, steps.stop)))


def read_priorities(store: Store, episode: EpisodeInfo, name: str, steps: range) -> tuple[np.ndarray, np.ndarray]:
    """Those of `steps` that a priority set can draw, and their priorities."""

    def read(view: View) -> tuple[np.ndarray, np.ndarray]:
        summary = summarise(view, [episode.id])
        origin = int(summary.first_steps[0])
        start = max(steps.start, origin)
        values = priorities.along(view, name, summary.rows(0)[start - origin : max(steps.stop - origin + 1, 0)])
        drawable = np.flatnonzero(~np.isnan(values))
        return start + drawable, values[drawable]

    return store._log.read(read)


def scan(store: Store, ids: np.ndarray, columns: Sequence[Column]) -> Iterator[list[Block]]:
    """All steps of some episodes in commit order: a block for each column, again and again.

    Steps that are committed meanwhile are left out, as are those evicted before the scan reaches them.
    """

    def read(view: View, start: int) -> list[Block]:
        stop = min(start + size, state.head)
        start = min(max(start, view.state.tail), stop)
        index, rows = view.chunks.read(at.INDEX, start, stop), np.arange(start, stop)
        owners, steps = index[:, at.EPISODE], index[:, at.STEP]
        wanted = ids[np.searchsorted(ids[:-1], owners)] == owners
        observed = wanted & (index[:, at.INFO] & at.NO_OBSERVATION == 0)
        acted = wanted & (index[:, at.PREV] >= state.tail)  # a row carries the action that led to it
        places = {True: (owners[observed], steps[observed]), False: (owners[acted], steps[acted] - 1)}
        chosen = {True: rows[observed], False: rows[acted]}
        return [Block(*places[c.role == "obs"], _values(view, c, chosen[c.role == "obs"])) for c in columns]

    ids, size, state = np.sort(ids), _piece_rows(columns), store._log.state()
    for start in range(state.tail, state.head, size) if len(ids) else ():
        yield store._log.read(partial(read, start=start))


def _piece_rows(columns: Sequence[Column]) -> int:
    width = sum(column.dimensions * column.dtype.itemsize for column in columns)
    return min(max(PIECE_BYTES // max(width, 1), 1), MOST_PIECE_ROWS)


def _values(view: View, column: Column, rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return np.empty((0, *column.shape), column.dtype)
    return view.chunks.take(at.REWARDS, rows) if column.stored is None else view.values(column.stored, rows)
