"""Commits that change what is stored already: tagging, deleting and evicting."""

from collections.abc import Iterable, Mapping
from typing import Any

from replaystore.store import budget
from replaystore.store import layout as at
from replaystore.store.appender import Appender
from replaystore.store.episodes import summarise
from replaystore.store.errors import InvalidError, StateError
from replaystore.store.notes import Note
from replaystore.store.values import encode_labels, plain_tags
from replaystore.store.view import View

MAX_MAPPINGS = 45_000  # of the 65,530 that Linux allows a process


def tag(appender: Appender, ids: list[int], tags: Mapping[str, Any] | None, remove: Iterable[str]) -> None:
    added, removed = plain_tags(tags), {remove} if isinstance(remove, str) else set(remove)

    def compose(view: View) -> list[Note]:
        summary, notes = summarise(view, ids), []
        for info, record in zip(summary.infos(), summary.records.tolist(), strict=True):
            kept = {name: value for name, value in info.tags.items() if name not in removed}
            status = -record[at.ENDING] if record[at.ENDED_AT] else record[at.WRITER]
            notes.append(Note(info.id, status, encode_labels({**kept, **added}, info.seed, info.group)))
        return notes

    appender.commit_notes(compose)


def delete(appender: Appender, ids: list[int]) -> None:
    def compose(view: View) -> list[Note]:
        summary = summarise(view, ids)
        for id, ending in zip(summary.ids.tolist(), summary.endings(), strict=True):
            if ending == "open":
                raise StateError(f"episode {id} is still being written; delete it once it has ended")
        held = (summary.last[:, at.STEP] - summary.first_steps).tolist()
        return [Note(id, at.DELETED, b"", drops) for id, drops in zip(summary.ids.tolist(), held, strict=True)]

    appender.commit_notes(compose)


def resize(appender: Appender, bounds: Mapping[str, int]) -> None:
    log = appender.log
    if bounds.get("max_bytes"):
        budget.check_max_bytes(log.schema, bounds["max_bytes"])
        appender.sync()
        state = log.state()._replace(**bounds)
        if (excess := budget.excess_bytes(log, state, state, 0)) > 0:
            budget.tail_that_frees(log, state, excess)  # refuses before anything is changed
    most = int(MAX_MAPPINGS / sum(1 / array.chunk_rows for array in log.schema.arrays))
    if bounds.get("capacity", 0) > max(most, log.state().capacity):
        raise InvalidError(
            f"this store's chunks were sized for a smaller capacity, and a process can map {most:,} of its rows; "
            "`replaystore merge` it into a new store with the capacity that you want"
        )

    def compose(view: View) -> list[Note]:
        state = view.state._replace(**bounds)
        return [Note.bounds(state.tail, state.capacity, state.max_bytes)]

    appender.commit_notes(compose)
    appender.fit(log.state())
    appender.sync()
