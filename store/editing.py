"""Commits that are about whole episodes: appending, tagging, deleting and evicting them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaystore.store import budget, commit
from replaystore.store import layout as at
from replaystore.store.appender import Appender, Note
from replaystore.store.episodes import summarise
from replaystore.store.errors import InvalidError, StateError
from replaystore.store.lanes import Lanes, step_parts
from replaystore.store.values import cast, decode_labels, encode_labels, plain_tags
from replaystore.store.view import View
from replaystore.store.writer import ending_flags

MAX_MAPPINGS = 45_000  # of the 65,530 that Linux allows a process


def append_episode(
    appender: Appender,
    observations: Any,
    actions: Any,
    rewards: Any,
    extras: Mapping[str, Any] | None,
    ending: str,
    labels: bytes,
    final_observation: bool,
    counter: str | None,
) -> int:
    schema, flags = appender.log.schema, ending_flags(ending)
    if not hasattr(rewards, "__len__") or getattr(rewards, "shape", None) == () or not (length := len(rewards)):
        raise InvalidError("rewards must have one entry for each step, and an episode needs at least one step")
    values = []
    for part, column in zip(step_parts(schema, observations, actions, extras), schema.columns, strict=True):
        rows = length + (column in schema.obs and final_observation)
        label = f"{column.label} of an episode with {length} rewards"
        values.append(np.ascontiguousarray(cast(part, (rows, *column.values.shape), column.values.dtype, label)))
    first = [array[:1] for array in values[: len(schema.obs)]]
    for place, array in enumerate(values[: len(schema.obs)]):
        values[place] = array[1:] if final_observation else np.concatenate([array[1:], array[-1:]])
    rewards = np.ascontiguousarray(cast(rewards, (length,), np.dtype("float64"), "rewards"))

    lanes = Lanes(schema, 1, values, rewards, appender.counter_slot(counter))
    lanes.set_labels([0], labels)
    lanes.begin(np.zeros(1, np.int64), first)
    steps = np.zeros((length, commit.STEP_WORDS), np.int64)
    steps[:, commit.STEP_VALUE] = np.arange(length)
    steps[-1, commit.STEP_FLAGS] = flags | (0 if final_observation else at.NO_OBSERVATION)
    appender.commit_steps(lanes, steps, at.INTERRUPTED)
    return int(lanes.ends[1]) - 1


def tag(appender: Appender, ids: list[int], tags: Mapping[str, Any] | None, remove: Iterable[str]) -> None:
    added, removed = plain_tags(tags), {remove} if isinstance(remove, str) else set(remove)

    def compose(view: View) -> list[Note]:
        summary, notes = summarise(view, ids), []
        for id, position in zip(summary.ids.tolist(), summary.records[:, at.LAST_NOTE].tolist(), strict=True):
            header, payload = view.note(position)
            old = decode_labels(payload)
            kept = {name: value for name, value in old["tags"].items() if name not in removed}
            notes.append(Note(id, header[at.NOTE_STATUS], encode_labels({**kept, **added}, old["seed"], old["group"])))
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
