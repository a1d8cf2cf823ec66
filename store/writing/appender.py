"""Committing steps and notes, and making room for them within the store's bounds."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from replaystore.store.errors import DiskError, ReplayStoreError, StateError
from replaystore.store.format.layout import ARRAY, LIVE, State
from replaystore.store.format.metadata import arrays_beside
from replaystore.store.format.notes import Note
from replaystore.store.kernels import commit
from replaystore.store.kernels.requests import CONTEXT, REQUEST
from replaystore.store.log import budget, recovery
from replaystore.store.log.budget import Growth
from replaystore.store.log.handle import Log
from replaystore.store.reading.view import View
from replaystore.store.system.files import FULL, disk_errors
from replaystore.store.system.mapping import address_of
from replaystore.store.writing import byte_eviction, dead_space
from replaystore.store.writing.background_sync import BackgroundSync
from replaystore.store.writing.committer import Committer

_FEW_STEPS = 64  # a larger commit waits its turn, so that it can't starve other writers
_every_appender: "weakref.WeakSet[Appender]" = weakref.WeakSet()


class Request(Protocol):
    """What to commit, in the words that `commit_steps` reads."""

    words: np.ndarray
    address: int
    has_frames: bool

    def encode_frames(self) -> int:
        """Compress, before the lock is taken. Returns how many bytes the frames take."""

    def write_frames(self, root: Path) -> None:
        """Append the frames at their planned rows."""


class Appender(Committer):
    """One for each process that writes through a Store. All the store's writers commit through it."""

    def __init__(self, log: Log) -> None:
        self._kernel = commit.compile_commit()
        super().__init__(log)
        self._context_at = address_of(self._context)
        self._background = BackgroundSync(self)
        _every_appender.add(self)

    def commit(self, request: Request, num_steps: int) -> None:
        """Returns once the request is committed. If this raises a ReplayStoreError, none of it is."""
        frame_bytes = 0
        if request.has_frames:
            frame_bytes = request.encode_frames()
        elif num_steps <= _FEW_STEPS:
            with self._threads:
                if not self._kernel(self._context_at, request.address, commit.TAKE_LOCK):
                    return
        try:
            self._commit_in_turn(request, frame_bytes)
        except DiskError as error:
            if error.errno not in FULL:
                raise
            with contextlib.suppress(DiskError):
                self.sync()  # evicted chunks may be waiting to be unlinked
            self._commit_in_turn(request, frame_bytes)

    def _commit_in_turn(self, request: Request, frame_bytes: int) -> None:
        while outcome := self._locked(lambda: self._commit_locked(request, frame_bytes)):
            if outcome == commit.NOT_OWNER:
                raise StateError("this writer no longer has its episode; call reset() to start another")
            state = self.when_settled()
            if outcome == commit.NO_ROOM:
                ends = request.words[REQUEST.ROW_END : REQUEST.WORDS].tolist()
                heads = zip(ends, (state.head, state.episode_head, state.note_head), strict=True)
                rows, episodes, note_words = (max(end - head, 0) for end, head in heads)
                self._make_room(Growth(max(rows, 1), episodes, note_words, frame_bytes))

    def _commit_locked(self, request: Request, frame_bytes: int) -> int:
        if not request.has_frames:
            return self._kernel(self._context_at, request.address, commit.HAS_LOCK)
        if outcome := self._kernel(self._context_at, request.address, commit.PLAN_ONLY):
            return outcome
        words = self.log.live.words
        if words[LIVE.FRAME_BYTES] + frame_bytes > words[LIVE.FRAME_LIMIT] and self.log.state().max_bytes:
            return commit.NO_ROOM
        words[LIVE.FRAME_BYTES] += frame_bytes
        words[LIVE.PENDING] = 1
        with disk_errors(self.log.root):
            self.log.check_in_place()
            try:
                request.write_frames(self.log.root)
            except OSError:
                recovery.discard_leftovers(self.log, self.log.live.read())  # gives back the space that the frames got
                words[LIVE.PENDING] = 0
                raise
        return self._kernel(self._context_at, request.address, commit.HAS_PLAN)

    def commit_notes(self, compose: Callable[[View], Sequence[Note]]) -> None:
        """`write_notes`, and then keep the store within its bounds, since a note may have made others needless."""
        has_grown = self.write_notes(compose)
        try:
            byte_eviction.make_room(self) if has_grown else dead_space.tidy(self)
        except ReplayStoreError as error:  # the notes are committed, so the call has not failed
            logging.getLogger("replaystore").warning("%s could not be shrunk: %s", self.log.root, error)

    def _make_room(self, growth: Growth) -> None:
        log, words = self.log, self.log.live.words
        written = words[LIVE.FRAME_BYTES]
        allowed = growth.heads(byte_eviction.make_room(self, growth))

        def extend(now: State) -> None:
            arrays, ends = [*log.schema.arrays, *arrays_beside(log.root)], growth.heads(now)
            if now.max_bytes and budget.chunk_ends(arrays, ends) != budget.chunk_ends(arrays, allowed):
                return  # another writer has taken the room, so the commit will ask again
            budget.check_mappable(log.schema, arrays[len(log.schema.arrays) :], ends)
            self._mappings.extend(now, ends)
            limit = min(budget.chunk_ends([arrays[ARRAY.INDEX], *arrays[ARRAY.REWARDS :]], ends))
            words[LIVE.ROW_LIMIT] = max(words[LIVE.ROW_LIMIT], limit)
            words[LIVE.FRAME_LIMIT] = written + growth.size + now.max_bytes // budget.FRAME_CHECKS

        state = self.when_settled(extend)
        if state.tail >> log.schema.least_shift:
            self._background.hurry()

    def hurry_sync(self) -> None:
        self._background.hurry()

    def stop(self, *, dropped: bool = False) -> None:
        """From here on, this process's open episodes count as interrupted. If `dropped`, it takes no lock."""
        self.closing, self.stopped = not dropped, True
        self._background.end()
        if not dropped:
            with self._threads:
                self._context[CONTEXT.LOCK] = -1  # the descriptor's number will soon be another file's
                self._mappings.close()
        self._alive.close()


def _stop_inherited_appenders() -> None:
    """A forked child has neither the parent's token nor its sync thread, so it gets an Appender of its own."""
    for appender in list(_every_appender):
        appender.stopped = True


os.register_at_fork(after_in_child=_stop_inherited_appenders)
