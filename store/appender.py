"""The writing side of an open store: it takes the commit lock, makes room, and keeps the periodic sync going."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from replaystore.store import budget, commit, counters, liveness, recovery, syncing
from replaystore.store import layout as at
from replaystore.store.chunks import Chunks, allocate, chunk_path
from replaystore.store.errors import DiskError, InvalidError, ReplayStoreError, StateError
from replaystore.store.files import FULL, disk_errors
from replaystore.store.layout import State
from replaystore.store.log import Log
from replaystore.store.mapping import Access
from replaystore.store.view import View

if TYPE_CHECKING:
    from replaystore.store.lanes import Lanes

SYNC_SECONDS = 3.0
_BUDGET_CHECKS = 64  # frames are checked against max_bytes each time that they have taken this part of it
_every_appender: "weakref.WeakSet[Appender]" = weakref.WeakSet()


class Note(NamedTuple):
    episode: int
    status: int
    payload: bytes
    drops: int = 0
    info: int = 0

    @classmethod
    def bounds(cls, tail: int, capacity: int, max_bytes: int) -> "Note":
        return cls(-1, 0, np.array([tail, capacity, max_bytes], np.int64).tobytes(), info=at.BOUNDS)

    def encode(self) -> bytes:
        header = np.array([0, self.info, len(self.payload), 0, self.episode, self.status, self.drops], np.int64)
        return header.tobytes() + self.payload + bytes(-len(self.payload) % 8)


class Appender:
    """One for each process that writes through a Store. Its token marks the episodes that it has open."""

    def __init__(self, log: Log) -> None:
        commit.compile_kernels()
        self.log = log
        self._lock, self._live = log.commit_lock, log.live.array
        syncing.mark_in_use(log)
        with disk_errors(log.root), self._lock:
            self.token, self._alive = liveness.claim_token(log.control, log.pid)
        self._slots: dict[str, int] = {}
        self._unchecked_bytes = 0
        self._unmap()
        self._wake, self.stopped, self._joined = threading.Event(), False, False
        self._thread = threading.Thread(target=self._sync_periodically, name="replaystore-sync", daemon=True)
        self._thread.start()
        _every_appender.add(self)

    def counter_slot(self, name: str | None) -> int:
        if name is None:
            return 0
        if not isinstance(name, str) or name not in self._slots:
            with self._lock:
                self._slots[name] = counters.register(self.log.control, name)
        return self._slots[name]

    def commit_steps(self, lanes: "Lanes", steps: np.ndarray, status: int) -> None:
        """Returns once the steps are committed, with their ids in STEP_ROW."""
        lock, ends, planned = self._lock, lanes.ends, int(lanes.frames is not None)
        if lanes.frames:
            self._budget_frames(lanes.frames.encode(steps))
        while True:
            lock.acquire(wait_turn=len(steps) > 64)
            try:
                outcome = self._write_frames(lanes, steps) if planned else commit.DONE
                if outcome == commit.DONE:
                    outcome = commit.commit_steps(
                        self._live, self._table, lanes.lanes, steps, lanes.sources, self.token, lanes.counter, status,
                        planned, ends,
                    )  # fmt: skip
            finally:
                lock.release()
            if outcome == commit.DONE:
                if lanes.frames:
                    lanes.frames.committed(steps)
                return
            if outcome == commit.NOT_OWNER:
                raise StateError("this writer no longer has its episode; call reset() to start another")
            with self._settled() as state:
                wanted = state._replace(head=int(ends[0]), episode_head=int(ends[1]), note_head=int(ends[2]))
            if outcome == commit.NO_ROOM:
                self._make_room(state, wanted)

    def _write_frames(self, lanes: "Lanes", steps: np.ndarray) -> int:
        outcome = commit.plan_steps(self._live, self._table, lanes.lanes, steps, self.token, lanes.ends)
        if outcome == commit.DONE and lanes.frames:
            self._live[at.PENDING] = 1
            try:
                with disk_errors(self.log.root):
                    lanes.frames.write(self.log.root, steps)
            except DiskError:
                recovery.settle(self.log)  # gives back the space that the frames got
                self._wake.set()
                raise
        return outcome

    def commit_notes(self, compose: Callable[[View], Sequence[Note]]) -> None:
        """`compose` runs under the commit lock, so what it sees still holds when its notes are committed."""
        with self._settled() as state:
            notes = np.frombuffer(b"".join(note.encode() for note in compose(self.log.view())), np.int64).copy()
            if len(notes):
                self._map(state, state._replace(note_head=state.note_head + len(notes)))
                commit.commit_notes(self._live, self._table, notes)

    @contextlib.contextmanager
    def _settled(self) -> Iterator[State]:
        """The commit lock, with no commit left half done."""
        if self.stopped:
            raise StateError(f"the store {self.log.root} is closed; open it again")
        with disk_errors(self.log.root), self._lock:
            if self._live[at.PENDING]:
                recovery.settle(self.log)
            yield self.log.live.read()

    def _map(self, state: State, ends: State) -> None:
        """Allocate and map up to `ends`. The caller holds the commit lock."""
        log, ranges, new = self.log, recovery.writing_ranges(self.log, state, ends), []
        if self._chunks is not None and all(
            not needed or (needed.start >= known.start and needed.stop <= known.stop)
            for needed, known in zip(ranges, self._chunks.ranges, strict=True)
        ):
            return
        try:
            for array, chunks in zip(log.schema.arrays, ranges, strict=True):
                tail, head = array.span(state)
                for chunk in range(max(chunks.start, array.chunks(tail, head).stop), chunks.stop):
                    if not chunk_path(log.root, array, chunk).exists():
                        allocate(log.root, array, chunk)
                        new.append(chunk_path(log.root, array, chunk))
        except DiskError:
            for path in new:
                path.unlink()
            raise
        self._use(Chunks(log.root, log.schema.arrays, ranges, Access.WRITE, self._chunks))

    def _use(self, chunks: Chunks) -> None:
        self._table, self._chunks = chunks.table, chunks

    def _unmap(self) -> None:
        """A table without room, which sends the next commit through `_make_room`."""
        arrays = self.log.schema.arrays
        self._table = Chunks(self.log.root, arrays, [range(0)] * len(arrays), Access.WRITE).table
        self._chunks: Chunks | None = None

    def _make_room(self, state: State, ends: State, *, retry: bool = True) -> None:
        if state.max_bytes:
            self.fit(ends)
        try:
            with self._settled() as state:
                # Other writers may have gone past `ends`; the commit then asks again.
                self._map(state, State(*map(max, state._replace(head=state.head + 1), ends)))
        except DiskError as error:
            if not retry or error.errno not in FULL:
                raise
            with contextlib.suppress(DiskError):
                self.sync()  # evicted chunks may be waiting to be unlinked
            return self._make_room(state, ends, retry=False)
        if state.tail >> self.log.schema.least_shift:
            self._wake.set()

    def _budget_frames(self, coming: int) -> None:
        self._unchecked_bytes += coming
        max_bytes = self.log.view().state.max_bytes
        if max_bytes and self._unchecked_bytes > max_bytes // _BUDGET_CHECKS:
            self.fit(self.log.state(), coming)
            self._unchecked_bytes = 0

    def fit(self, ends: State, frame_bytes: int = 0) -> None:
        """Evict and unlink until the store, grown to `ends`, is within `max_bytes`."""
        synced = False
        while (state := self.log.state()).max_bytes:
            margin = state.max_bytes // _BUDGET_CHECKS if self.log.schema.compressed else 0
            with disk_errors(self.log.root):
                excess = budget.excess_bytes(self.log, state, ends, frame_bytes + margin)
            if excess <= 0:
                return
            if synced:
                self._evict_to(budget.tail_that_frees(self.log, state, excess), state.max_bytes)
            self.sync()
            synced = True

    def _evict_to(self, tail: int | None, max_bytes: int) -> None:
        if tail is None:
            raise InvalidError(
                f"this write doesn't fit in max_bytes={max_bytes:,} beside the store's priority sets and newest "
                "chunks; raise it with resize()"
            )
        self.commit_notes(lambda view: [Note.bounds(tail, view.state.capacity, view.state.max_bytes)])

    def sync(self) -> None:
        with self.log.sync_lock:
            syncing.sync(self.log)
        self.release_evicted()

    def release_evicted(self) -> None:
        """An unlinked chunk takes space until it is unmapped."""
        self.log.view()
        with self._lock:
            if (chunks := self._chunks) is not None:
                state = self.log.live.read()
                ranges = [
                    range(min(max(known.start, array.span(state)[0] >> array.shift), known.stop), known.stop)
                    for array, known in zip(chunks.arrays, chunks.ranges, strict=True)
                ]
                if ranges != chunks.ranges:
                    self._use(Chunks(chunks.root, chunks.arrays, ranges, Access.WRITE, chunks))

    def _sync_periodically(self) -> None:
        synced, complaint = -1, ""
        while True:
            self._wake.wait(SYNC_SECONDS)
            self._wake.clear()
            if self._joined:
                return
            last = self.stopped  # its store was dropped unclosed, so nobody else will sync
            if synced != (sequence := self.log.live.words[at.CURRENT]):
                try:
                    self.sync()
                    synced, complaint = sequence, ""
                except ReplayStoreError as error:
                    if str(error) != complaint and not self.stopped and self.log.root.exists():
                        logging.getLogger("replaystore").warning("the periodic sync failed: %s", error)
                    complaint = str(error)
            if last:
                return

    def stop(self, *, wait: bool) -> None:
        """From here on, this process's open episodes count as interrupted."""
        self._joined, self.stopped = wait, True
        self._wake.set()
        if wait:
            self._thread.join()
            with self._lock:
                self._unmap()
        self._alive.close()


def _stop_inherited_appenders() -> None:
    """A forked child has neither the parent's token nor its sync thread, so it gets an Appender of its own."""
    for appender in list(_every_appender):
        appender.stopped = True


os.register_at_fork(after_in_child=_stop_inherited_appenders)
