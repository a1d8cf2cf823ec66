"""Derived columns: values computed from whole episodes, kept beside the rows.

`derived.NAME` has the values, on the same rows as rewards. `computed.NAME` has a mark for each: the CRC-32 of the row's
CHECK and the value, or 1 if that is 0. A value counts only while its mark holds, so neither a kill, a power cut nor a
rewritten row can leave a wrong one in use, and no commit is needed.
"""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaystore.store import layout as at
from replaystore.store import metadata
from replaystore.store.checksums import LOW, add_bytes, add_word
from replaystore.store.chunks import Chunks, address_table, allocate, is_whole
from replaystore.store.episodes import Episode
from replaystore.store.errors import BusyError, DamagedError, InvalidError, UnknownKeyError
from replaystore.store.files import disk_errors, sync_folder
from replaystore.store.links import previous_row
from replaystore.store.locks import FileLock
from replaystore.store.log import COMMIT_TIMEOUT, Log
from replaystore.store.mapping import Access, address_of
from replaystore.store.memory import Words, address, checks, copy, header, index_row, kernel, small, start_of
from replaystore.store.schema import MAX_CHUNK_BYTES, Array
from replaystore.store.values import cast, file_name
from replaystore.store.view import View

VALUES, MARKS = range(2)
MAX_STEP_BYTES = 1 << 24

Function = Callable[[Episode], Any]
logger = logging.getLogger(__name__)


class Mapped(NamedTuple):
    """A column as kernels see it. It stays valid for as long as it is kept."""

    table: np.ndarray
    array: Array
    chunks: dict[tuple[int, int], np.ndarray]


@small
def _mark(table: Words, column: Words, row: int) -> int:
    crc = add_word(LOW, index_row(table, row)[at.CHECK])
    return max(add_bytes(crc, address(column, VALUES, row), header(column, VALUES)[at.WIDTH]) ^ LOW, 1)


@kernel
def _keep_complete(table: Words, state: Words, column: Words, last_rows: Words, chosen: np.ndarray) -> None:
    """Clear `chosen` for each episode that has a held step without a value."""
    for k in range(len(last_rows)):
        row = last_rows[k]
        while chosen[k] and previous_row(table, state, row) != at.NO_ROW:
            chosen[k] = checks(address(column, MARKS, row), 1)[0] == _mark(table, column, row)
            row = previous_row(table, state, row)


@kernel
def _write(table: Words, column: Words, rows: Words, content: np.ndarray) -> None:
    width = header(column, VALUES)[at.WIDTH]
    for k in range(len(rows)):
        copy(address(column, VALUES, rows[k]), start_of(content) + k * width, width)
        checks(address(column, MARKS, rows[k]), 1)[0] = _mark(table, column, rows[k])


def _folders(root: Path, name: str) -> list[Path]:
    return [root / (prefix + file_name(name, "a derived column")) for prefix in metadata.DERIVED_PREFIXES]


def _users(log: Log, name: str) -> FileLock:
    return FileLock(log.control / f"{file_name(name, 'a derived column')}.derived-users", create=not log.readonly)


class DerivedColumn:
    """In a read-only store, whatever is computed stays in this process's memory."""

    def __init__(self, log: Log, name: str, function: Function | None, is_reward: bool) -> None:
        self._log, self.name, self.function, self._is_reward = log, name, function, is_reward
        self._folders = _folders(log.root, name)
        self.is_compared = function is None or not self._folders[VALUES].exists()
        self._access = Access.PRIVATE if log.readonly else Access.WRITE
        self._arrays: list[Array] = []
        self._chunks: dict[tuple[int, int], np.ndarray] = {}
        self._mapped: tuple[range, Mapped] | None = None
        self._users = _users(log, name)
        with disk_errors(log.root):
            if (not log.readonly or self._users.path.exists()) and not self._users.acquire(COMMIT_TIMEOUT, shared=True):
                raise BusyError(f"the derived column {name!r} of {log.root} is being deleted; try again")
        self._find()

    def _find(self) -> None:
        if not self._arrays and self._folders[VALUES].exists():
            self._adopt([metadata.read_array(folder) for folder in self._folders])

    def _adopt(self, arrays: list[Array]) -> None:
        values, marks = arrays
        if (marks.shape, marks.dtype, marks.chunk_rows) != ((), np.uint32, values.chunk_rows):
            raise self._log.view().damaged(f"the derived column {self.name!r}")
        if self._is_reward and (values.shape, values.dtype) != ((), np.float32):
            raise InvalidError(
                f"reward={self.name!r} needs one float a step, but its column is {values.dtype} of shape {values.shape}"
            )
        self._arrays, self._mapped = arrays, None

    def _design(self, shape: tuple[int, ...], dtype: np.dtype) -> list[Array]:
        width = Array("", shape, dtype, 1).width
        if not 0 < width <= MAX_STEP_BYTES:
            raise InvalidError(f"derived[{self.name!r}] may give 1 to {MAX_STEP_BYTES:,} bytes a step, not {width:,}")
        rows = min(self._log.schema.chunk_rows, 1 << (MAX_CHUNK_BYTES["raw"] // width).bit_length() - 1)
        values, marks = (folder.name for folder in self._folders)
        return [Array(values, shape, dtype, rows), Array(marks, (), np.dtype("uint32"), rows)]

    def _create(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        arrays = self._design(shape, dtype)
        self._adopt(arrays)
        if self._log.readonly:
            return
        self._arrays = []
        with self._log.sync_lock, disk_errors(self._log.root):
            if not self._folders[VALUES].exists():
                for slot in (MARKS, VALUES):  # the column exists once its values do
                    _remove(self._log, self._folders[slot])
                    metadata.create_array(self._log.control / "derived.new", arrays[slot])
                    (self._log.control / "derived.new").rename(self._folders[slot])
                    sync_folder(self._log.root)
        self._find()

    def mapped(self, view: View, *, refresh: bool = False) -> Mapped:
        """Chunks that nobody has written yet read as zeros. `refresh` looks for them again."""
        arrays = self._arrays or self._design((), np.dtype("float32"))
        span = arrays[VALUES].chunks(view.state.tail, view.state.head)
        if self._mapped is None or self._mapped[0] != span or refresh:
            self._chunks = {key: rows for key, rows in self._chunks.items() if key[1] in span}
            files = Chunks(self._log.root, arrays, [span, span], self._access)
            kept = {}
            for slot, array in enumerate(arrays):
                blank = np.zeros(array.chunk_bytes, np.uint8)
                for chunk in span:
                    if (slot, chunk) not in self._chunks and self._arrays and is_whole(self._log.root, array, chunk):
                        with contextlib.suppress(DamagedError):  # evicted this instant
                            self._chunks[slot, chunk] = files.mapped(slot, chunk)[1]
                    kept[slot, chunk] = self._chunks.get((slot, chunk), blank)
            table = address_table(arrays, [span, span], lambda slot, chunk: address_of(kept[slot, chunk]))
            self._mapped = span, Mapped(table, arrays[VALUES], kept)
        return self._mapped[1]

    def complete(self, view: View, last_rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        self._find()
        chosen = chosen & bool(self._arrays)
        lacks_chunks = self._mapped is not None and len(self._mapped[1].chunks) > len(self._chunks)
        _keep_complete(view.chunks.table, view.words, self.mapped(view, refresh=lacks_chunks).table, last_rows, chosen)
        return chosen

    def compute(self, view: View, episode: Episode, rows: np.ndarray) -> None:
        assert self.function is not None
        values = self._per_step(self.function(episode), episode)
        if not self._arrays:
            self._create(values.shape[1:], values.dtype)
        array = self._arrays[VALUES]
        if values.dtype.kind == "f" != array.dtype.kind and (values % 1).any():
            raise InvalidError(
                f"derived[{self.name!r}] gave fractions for episode {episode.id}, but {array.dtype} at first; always "
                f"return floats, and call store.delete_derived({self.name!r})"
            )
        values = cast(values, (len(rows), *array.shape), array.dtype, f"derived[{self.name!r}] of episode {episode.id}")
        with self._turn():
            self._allocate(view, np.unique(rows >> array.shift).tolist())
            table, whole = self.mapped(view).table, np.ones(1, bool)
            _keep_complete(view.chunks.table, view.words, table, rows[-1:], whole)
            if not whole[0]:  # or another process was quicker, and its values may be in use
                _write(view.chunks.table, table, rows, np.array(values, order="C").reshape(-1).view(np.uint8))

    def compare(self, view: View, episode: Episode, rows: np.ndarray) -> None:
        """Functions aren't stored, so only their results can show that one has changed."""
        assert self.function is not None
        self.is_compared, array, chunks = True, self._arrays[VALUES], self.mapped(view).chunks
        rows, values = rows[:1000], self._per_step(self.function(episode), episode)[:1000]
        stored = np.array([chunks[VALUES, row >> array.shift][row % array.chunk_rows] for row in rows.tolist()])
        if stored.shape != values.shape or not np.allclose(stored, values, 1e-3, 1e-5, equal_nan=True):
            logger.warning(
                f"derived[{self.name!r}] now gives other values for episode {episode.id} than {self._log.root} has, "
                "and those stay in use. If the function has changed, give it a new name, or call "
                f"store.delete_derived({self.name!r})."
            )

    def _per_step(self, result: Any, episode: Episode) -> np.ndarray:
        label = f"derived[{self.name!r}]"
        try:
            values = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
        except (TypeError, ValueError):
            values = np.asarray(None)
        if values.dtype.kind not in "biuf":
            raise InvalidError(f"{label} must return a number or an array of numbers, not {result!r:.80}")
        if values.ndim and len(values) != episode.length:
            raise InvalidError(
                f"{label} returned shape {values.shape} for the {episode.length} steps of episode {episode.id}; return "
                "one number, or an array with an entry for each step (np.broadcast_to repeats a vector)"
            )
        if values.dtype.kind == "f" or self._is_reward:
            values = values.astype(np.float32)
        return values if values.ndim else np.full(episode.length, values)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with contextlib.closing(FileLock(self._users.path.with_suffix(".derived-turn"))) as lock:
            with disk_errors(self._log.root):
                if not self._log.readonly and not lock.acquire(COMMIT_TIMEOUT):
                    raise BusyError(f"a process has held {lock.path} for {COMMIT_TIMEOUT:g} s; continue it or kill it")
            yield

    def _allocate(self, view: View, chunks: list[int]) -> None:
        for slot, array in enumerate(self._arrays):
            for chunk in (chunk for chunk in chunks if (slot, chunk) not in self._chunks):
                self._mapped = None
                if not self._log.readonly and not is_whole(self._log.root, array, chunk):
                    allocate(self._log.root, array, chunk)
                self.mapped(view)
                if (slot, chunk) not in self._chunks:  # read-only, or evicted this instant
                    self._chunks[slot, chunk] = np.zeros((array.chunk_rows, *array.shape), array.dtype)
                    self._mapped = None

    def close(self) -> None:
        self._users.close()
        self._chunks, self._mapped = {}, None


def _remove(log: Log, folder: Path) -> None:
    """Out of the group in one step, then deleted. The caller holds the sync lock."""
    shutil.rmtree(spare := log.control / "derived.new", ignore_errors=True)
    if folder.exists():
        folder.rename(spare)
        shutil.rmtree(spare)


def delete(log: Log, name: str) -> None:
    folders = _folders(log.root, name)
    if not any(folder.exists() for folder in folders):
        raise UnknownKeyError(f"{log.root} has no derived column {name!r}; it has {metadata.derived_names(log.root)}")
    with contextlib.closing(_users(log, name)) as users, disk_errors(log.root):
        if not users.acquire(0.2):
            raise BusyError(f"a live sampler uses the derived column {name!r} of {log.root}; close it first")
        with log.sync_lock:
            for folder in folders:
                _remove(log, folder)
            sync_folder(log.root)
