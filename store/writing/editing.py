"""Commits that change what is stored already: tagging, deleting and evicting."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from replaystore.store.errors import DiskError, InvalidError, StateError
from replaystore.store.format.layout import DELETED, EPISODE, LIVE, ROW
from replaystore.store.format.metadata import arrays_beside
from replaystore.store.format.notes import Note
from replaystore.store.format.schema import MAX_CHUNK_ROWS, Array
from replaystore.store.log import budget, opening, waste
from replaystore.store.log.budget import Growth
from replaystore.store.log.handle import Log
from replaystore.store.reading.held_episodes import named_episodes
from replaystore.store.reading.view import View
from replaystore.store.system.files import disk_errors
from replaystore.store.values import encode_labels, plain_tags
from replaystore.store.writing import byte_eviction
from replaystore.store.writing.appender import Appender


def tag(appender: Appender, ids: list[int], tags: Mapping[str, Any] | None, remove: Iterable[str]) -> None:
    added, removed = plain_tags(tags), {remove} if isinstance(remove, str) else set(remove)

    def compose(view: View) -> list[Note]:
        found, notes, growth = named_episodes(view, ids), [], 0
        for info, record, old in zip(found.infos(), found.records.tolist(), found.payloads(), strict=True):
            kept = {name: value for name, value in info.tags.items() if name not in removed}
            status = -record[EPISODE.ENDING] if record[EPISODE.ENDED_AT] else record[EPISODE.WRITER]
            if (new := encode_labels({**kept, **added}, info.seed, info.group)) != old:
                notes.append(Note(info.id, status, new))
                growth += len(new) - len(old)
        _check_tags_fit(appender.log, view, growth)
        return notes

    appender.commit_notes(compose)


def _check_tags_fit(log: Log, view: View, growth: int) -> None:
    """Tags may push a chunk out of a full store, as steps do, but no more."""
    state = view.state
    if state.max_bytes and growth > state.max_bytes // 16:
        used, dead = budget.measure(log.root, log.schema, state).counted, waste.measure(view)
        live = used * dead.live_rows // (state.head - state.tail) - dead.dead_bytes
        if live + growth > state.max_bytes + state.max_bytes // 16:
            raise InvalidError(
                f"these tags take {growth:,} more bytes, which max_bytes={state.max_bytes:,} has no room for without "
                "evicting steps; give it a larger max_bytes with resize()"
            )


def delete(appender: Appender, ids: list[int]) -> None:
    def compose(view: View) -> list[Note]:
        found = named_episodes(view, ids)
        for id, ending in zip(found.ids.tolist(), found.endings(), strict=True):
            if ending == "open":
                raise StateError(f"episode {id} is still being written; delete it once it has ended")
        held = (found.last[:, ROW.STEP] - found.first_steps).tolist()
        return [Note(id, DELETED, b"", drops) for id, drops in zip(found.ids.tolist(), held, strict=True)]

    appender.commit_notes(compose)


def resize(appender: Appender, wanted: Mapping[str, int]) -> None:
    log = appender.log
    arrays = [*log.schema.arrays, *arrays_beside(log.root)]
    if wanted.get("max_bytes"):
        budget.check_max_bytes(arrays, wanted["max_bytes"])
        with contextlib.suppress(DiskError):  # a full disk must not keep a store from shrinking
            appender.sync()
        state = log.state()._replace(**wanted)
        usage = budget.measure(log.root, log.schema, state)
        if usage.counted > state.max_bytes:
            budget.tail_that_frees(usage, state, usage.counted - state.max_bytes)  # refuses before anything is changed
    most = int(budget.most_mappings() / sum(1 / array.chunk_rows for array in arrays))
    if log.schema.chunk_rows < MAX_CHUNK_ROWS and wanted.get("capacity", 0) > max(most, log.state().capacity):
        raise InvalidError(
            f"this store's chunks were sized for a smaller capacity, and a process can map {most:,} of its rows; "
            "`replaystore merge` it into a new store with the capacity that you want"
        )

    def compose(view: View) -> list[Note]:
        state = view.state._replace(**wanted)
        log.live.words[LIVE.FRAME_LIMIT] = log.live.words[LIVE.ROW_LIMIT] = 0
        return [Note.bounds(state.tail, state.capacity, state.max_bytes)]

    appender.write_notes(compose)
    byte_eviction.make_room(appender)
    appender.sync()


@contextlib.contextmanager
def room_for(log: Log, *, arrays: Sequence[Array] = (), size: int = 0) -> Iterator[None]:
    """Keep `max_bytes` while the caller, who holds no lock, creates these arrays or a file of this size.

    What would cost more than half of the store's steps is refused, with nothing changed.
    """
    if log.readonly or not (max_bytes := log.state().max_bytes):
        yield
        return
    if arrays:
        budget.check_max_bytes([*log.schema.arrays, *arrays_beside(log.root), *arrays], max_bytes)
    _fit_without_a_writer(log, Growth(size=size, arrays=arrays))
    yield
    log.live.words[LIVE.ROW_LIMIT] = 0
    _fit_without_a_writer(log, Growth())  # a writer may have taken the room meanwhile


def _fit_without_a_writer(log: Log, growth: Growth) -> None:
    state = log.state()
    with disk_errors(log.root):
        usage = budget.measure(log.root, log.schema, state, growth)
    if usage.counted + usage.stale > state.max_bytes:
        if not log.attached:  # a forked child
            opening.attach(log)
        appender = Appender(log)
        try:
            byte_eviction.make_room(appender, growth, most_evicted=0.5)
        finally:
            appender.stop()
