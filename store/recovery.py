"""Getting from a trusted state to the last whole commit, after a killed writer, a power cut or a copy."""

import contextlib
import secrets
from typing import TYPE_CHECKING

import numpy as np

from replaystore.store import layout as at
from replaystore.store import syncing
from replaystore.store.chunks import Chunks, chunk_path, existing_chunks, is_whole
from replaystore.store.control import Durable, Live, write_durable
from replaystore.store.errors import DiskError, InvalidError
from replaystore.store.files import sync_folder
from replaystore.store.layout import State
from replaystore.store.mapping import Access
from replaystore.store.view import View

if TYPE_CHECKING:
    from replaystore.store.log import Log


def compile_kernels() -> None:
    from replaystore.store import commit

    commit.compile_kernels()


def writing_ranges(log: "Log", state: State, ends: State) -> list[range]:
    """The chunks that commits touch on the way from `state` to the heads of `ends`."""
    ranges = []
    for slot, array in enumerate(log.schema.arrays):
        tail, head = array.span(state)
        ranges.append(array.chunks(tail if slot <= at.NOTES else head, array.span(ends)[1]))
    return ranges


def _on_disk(log: "Log", state: State, access: Access) -> tuple[Chunks, int]:
    """The chunks that `state` needs and those that follow them, and the first row that some array has no chunk for."""
    ranges, row_limit = [], at.NOTHING_LOW
    for slot, array in enumerate(log.schema.arrays):
        tail, head = array.span(state)
        stop = -(-head >> array.shift) if tail < head else head >> array.shift
        while is_whole(log.root, array, stop):
            stop += 1
        ranges.append(range((tail if slot <= at.NOTES else head) >> array.shift, stop))
        if slot not in (at.EPISODES, at.NOTES):
            row_limit = min(row_limit, stop << array.shift)
    return Chunks(log.root, log.schema.arrays, ranges, access), row_limit


def _last_whole_commit(log: "Log", state: State, chunks: Chunks, row_limit: int) -> State:
    """`state` with the heads of the last whole commit that follows on from it."""
    from replaystore.store import commit
    from replaystore.store.frames import FrameReader

    ends = np.zeros(3, np.int64)
    commit.find_commits(chunks.table, np.array(state), row_limit, ends)
    readers = [FrameReader(chunks, column) for column in log.schema.compressed]
    sound = min((reader.first_unsound(state.head, int(ends[0])) for reader in readers), default=ends[0])
    if sound < ends[0]:
        commit.find_commits(chunks.table, np.array(state), int(sound), ends)
    return state._replace(head=int(ends[0]), episode_head=int(ends[1]), note_head=int(ends[2]))


def _discard_leftovers(log: "Log", chunks: Chunks, state: State) -> None:
    """Make sure that nothing past the heads is ever taken for part of a later commit."""
    from replaystore.store.frames import discard_from

    if state.note_head >> log.schema.arrays[at.NOTES].shift in chunks.ranges[at.NOTES]:
        chunks.row(at.NOTES, state.note_head)[0] = 0
    for array, present in zip(chunks.arrays, chunks.ranges, strict=True):
        if array.codec != "raw":
            for chunk in range(state.head >> array.shift, present.stop):
                discard_from(log.root, array, chunk, state.head)


def settle(log: "Log") -> None:
    """Finish or discard the commit of a writer that died while others lived. The caller holds the commit lock."""
    from replaystore.store import commit

    state = log.live.read()
    chunks, row_limit = _on_disk(log, state, Access.WRITE)
    ends = _last_whole_commit(log, state, chunks, row_limit)
    _discard_leftovers(log, chunks, ends)
    commit.replay(log.live.array, chunks.table, ends.head, ends.note_head)


def _rewind_records(view: View, live: Live) -> None:
    """Pages reach the disk in any order, so episode records may tell of rows and notes that were lost."""
    state = view.state
    for first, block in view.chunks.blocks(at.EPISODES, state.episode_tail, state.episode_head):
        ahead = np.flatnonzero((block[:, at.LAST_ROW] >= state.head) | (block[:, at.LAST_NOTE] >= state.note_head))
        if len(ahead):
            block[ahead] = view.records(first + ahead)
            live.words[at.LOW_EPISODE] = min(live.words[at.LOW_EPISODE], first + int(ahead[0]))
    stop = view.chunks.ranges[at.EPISODES].stop << view.chunks.arrays[at.EPISODES].shift
    for _, block in view.chunks.blocks(at.EPISODES, state.episode_head, stop):
        block[np.flatnonzero(block.any(axis=1))] = 0
    live.words[at.LOW_EPISODE] = min(live.words[at.LOW_EPISODE], state.episode_head)


def _clear_lost_links(view: View, live: Live) -> None:
    """Only the last row of an unfinished episode can link to a row that was lost."""
    state = view.state
    for _, block in view.chunks.blocks(at.EPISODES, state.episode_tail, state.episode_head):
        rows = block[(block[:, at.ENDING] == 0) | (block[:, at.ENDED_AT] != 0), at.LAST_ROW]
        rows = rows[(rows >= state.tail) & (rows < state.head)]
        for row in rows[view.chunks.take(at.INDEX, rows)[:, at.NEXT] != 0].tolist():
            view.chunks.row(at.INDEX, row)[0, at.NEXT] = 0
            live.words[at.LOW_ROW] = min(live.words[at.LOW_ROW], row)


def _recover(log: "Log", durable: Durable, access: Access) -> tuple[Live, Chunks]:
    """Replay in a private commit record, so that readers of the live one never see the store go back in time."""
    from replaystore.store import commit

    live = Live.private(durable.state, durable.counters)
    chunks, row_limit = _on_disk(log, durable.state, access)
    ends = _last_whole_commit(log, durable.state, chunks, row_limit)
    _rewind_records(View(ends, chunks), live)
    commit.replay(live.array, chunks.table, ends.head, ends.note_head)
    _clear_lost_links(View(live.read(), chunks), live)
    return live, chunks


def recover_privately(log: "Log", durable: Durable) -> tuple[Live, Chunks]:
    """Recover for a reader: what must be mended is mended in copy-on-write pages."""
    return _recover(log, durable, Access.PRIVATE)


def _remove_chunks_past(log: "Log", state: State) -> None:
    for array in log.schema.arrays:
        first_unused = -(-array.span(state)[1] >> array.shift)
        unused = [chunk for chunk in existing_chunks(log.root, array) if chunk >= first_unused]
        for chunk in unused:
            chunk_path(log.root, array, chunk).unlink()
        if unused:
            sync_folder(log.root / array.name)


def start_generation(log: "Log", durable: Durable, *, recover: bool) -> None:
    """Set up the live record. The caller is the only writable opener."""
    live = Live.private(durable.state, durable.counters)
    if recover:
        live, chunks = _recover(log, durable, Access.WRITE)
        _discard_leftovers(log, chunks, live.read())
        _remove_chunks_past(log, live.read())
    state, shared = live.read(), log.shared
    if recover:
        # Nobody can know whether commits were lost, so ids from here on differ from any that were ever handed out.
        if state.epoch == at.MAX_EPOCH:
            raise InvalidError(
                f"{log.root} has had {at.MAX_EPOCH:,} unclean stops; `replaystore merge` it into a new one"
            )
        state = state._replace(epoch=state.epoch + 1)
        syncing.flush_changes(log, durable.state, state, live.words[at.LOW_ROW], live.words[at.LOW_EPISODE])

    if not np.array_equal(shared.counters, live.counters):
        shared.counters[:] = live.counters
    shared.array[at.LOW_ROW : at.FLUSHING_EPISODE + 1] = at.NOTHING_LOW
    shared.words[at.PENDING] = 0
    # Readers notice change by the sequence number, so it must not repeat one that a killed writer published.
    current = shared.words[at.CURRENT]
    shared.words[at.CURRENT] = current if state.sequence <= current < 1 << 62 else state.sequence
    if recover:
        write_durable(
            log.control / "durable", state._replace(sequence=shared.words[at.CURRENT] + 1), live.counters, in_use=False
        )
    state = shared.publish(state)
    shared.words[at.GENERATION] = secrets.randbits(63)
    if recover:
        with contextlib.suppress(DiskError):  # a full disk must not keep a store from opening
            syncing.describe_and_reclaim(log, state)
