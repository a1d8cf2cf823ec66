"""Making commits safe against power loss, and freeing what eviction has passed."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaystore.store import layout as at
from replaystore.store import liveness, metadata, snapshots
from replaystore.store.chunks import chunk_path, existing_chunks
from replaystore.store.control import SALVAGE, read_durable, write_durable
from replaystore.store.errors import DamagedError, DiskError
from replaystore.store.files import disk_errors, sync_file, sync_folder
from replaystore.store.layout import State
from replaystore.store.mapping import Access, Mapping
from replaystore.store.schema import Array
from replaystore.store.view import View

if TYPE_CHECKING:
    from replaystore.store.log import Log


def sync(log: "Log", *, last: bool = False) -> State:
    """Flush data, then folders, then the durable record; only then unlink. The caller holds the sync lock.

    `last` says that no other writable opener is left, so the next one has nothing to recover.
    """
    with disk_errors(log.root):
        log.check_in_place()
        words = log.live.words
        with log.commit_lock:
            state, settled = log.live.read(), not words[at.PENDING]
            episode_tail, note_tail = _needed_from(log, log.view())
            if settled and episode_tail > state.episode_tail:
                state = log.live.publish(state._replace(episode_tail=episode_tail, note_tail=note_tail))
            counters = log.live.counters.copy()
            for low, flushing in ((at.LOW_ROW, at.FLUSHING_ROW), (at.LOW_EPISODE, at.FLUSHING_EPISODE)):
                words[flushing] = min(words[flushing], words[low])
                words[low] = at.NOTHING_LOW
            liveness.forget_dead(log.control)

        durable = read_durable(log.control / "durable")
        in_use = durable.in_use and not (last and settled)
        if state[at.EPOCH :] != durable.state[at.EPOCH :] or in_use != durable.in_use:
            flush_changes(log, durable.state, state, words[at.FLUSHING_ROW], words[at.FLUSHING_EPISODE])
            write_durable(log.control / "durable", state, counters, in_use=in_use)
        words[at.FLUSHING_ROW] = words[at.FLUSHING_EPISODE] = at.NOTHING_LOW
        describe_and_reclaim(log, state)
        return state


def sync_and_leave(log: "Log") -> None:
    """The long part of the flush comes first, so that it keeps no opener waiting."""
    with log.sync_lock, contextlib.suppress(DiskError):  # the second pass meets the same error
        sync(log)
    with disk_errors(log.root), log.opening() as alone, log.sync_lock:
        sync(log, last=alone)


def mark_in_use(log: "Log") -> None:
    """Before the first commit, tell whoever opens after a power cut to look past the durable record."""
    with disk_errors(log.root):
        if not read_durable(log.control / "durable").in_use:
            with log.sync_lock:
                durable = read_durable(log.control / "durable")
                write_durable(log.control / "durable", durable.state, durable.counters, in_use=True)


def _needed_from(log: "Log", view: View) -> tuple[int, int]:
    """The first episode that has a held row or may get another, and its first note."""
    state = view.state
    for first, block in view.chunks.blocks(at.EPISODES, state.episode_tail, state.episode_head):
        needed = block[:, at.LAST_ROW] >= state.tail
        unfinished = (block[:, at.ENDING] == 0) & ~needed
        for token in np.unique(block[unfinished, at.WRITER]).tolist():
            if liveness.is_alive(log.control, token):
                needed |= unfinished & (block[:, at.WRITER] == token)
        if needed.any():
            place = int(needed.argmax())
            if not state.note_tail <= block[place, at.FIRST_NOTE] < state.note_head:
                raise view.damaged(f"the record of episode {first + place}")
            return first + place, int(block[place, at.FIRST_NOTE])
    return state.episode_head, state.note_head


def flush_chunk(path: Path) -> None:
    try:
        if sys.platform == "darwin":  # there, fsync isn't promised to cover writes through a mapping
            Mapping(path, path.stat().st_size, Access.WRITE).flush()
        sync_file(path)
    except FileNotFoundError:
        raise DamagedError(f"{path} is missing; {SALVAGE}") from None


def flush_changes(log: "Log", old: State, new: State, low_row: int, low_episode: int) -> None:
    """Flush what was appended between two states, and the older index rows and episode records that changed."""
    for slot, array in enumerate(log.schema.arrays):
        (tail, head), synced = array.span(new), array.span(old)[1]
        changed = min(synced, {at.INDEX: low_row, at.EPISODES: low_episode}.get(slot, synced))
        # The chunk that the next row goes into is flushed even if all its rows are evicted: it must exist, whole.
        last = array.chunks(head - 1, head) if head % array.chunk_rows else ()
        if array.has_chunks(new):
            for chunk in {*array.chunks(max(changed, tail), head), *last}:
                flush_chunk(chunk_path(log.root, array, chunk))
            if array.chunks(0, head) != array.chunks(0, synced) or not array.has_chunks(old):
                sync_folder(log.root / array.name)


def unneeded_chunks(root: Path, array: Array, state: State, kept: list[State]) -> list[int]:
    """The chunks that lie wholly below the tail of `state`, and outside every state in `kept`."""
    pinned = [array.chunks(*array.span(other)) for other in kept]
    below = array.span(state)[0] >> array.shift
    return [c for c in existing_chunks(root, array) if c < below and not any(c in chunks for chunks in pinned)]


def describe_and_reclaim(log: "Log", state: State) -> None:
    """`state` must be durable. Unlinking goes ahead when describing fails, since it is what empties a full disk."""
    with disk_errors(log.root):
        arrays = log.schema.arrays + metadata.derived_arrays(log.root)
        try:
            metadata.describe_state(log.root, log.schema, arrays, state)
        finally:
            kept = snapshots.states(log.control)
            for array in arrays:
                for chunk in unneeded_chunks(log.root, array, state, kept):
                    chunk_path(log.root, array, chunk).unlink(missing_ok=True)
