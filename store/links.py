"""Kernels that follow an episode from row to row. Each link is checked against the state before it is used."""

from replaystore.store import layout as at
from replaystore.store.memory import Words, episode_record, index_row, inner, kernel, small


@small
def previous_row(table: Words, state: Words, row: int) -> int:
    """The held row before this one in its episode, or NO_ROW."""
    previous = index_row(table, row)[at.PREV]
    return previous if state[at.TAIL] <= previous < row else at.NO_ROW


@small
def next_row(table: Words, state: Words, row: int) -> int:
    """The committed row after this one in its episode, or NO_ROW. A link counts only if that row links back."""
    following = index_row(table, row)[at.NEXT]
    if row < following < state[at.HEAD] and index_row(table, following)[at.PREV] == row:
        return following
    return at.NO_ROW


@small
def is_deleted(table: Words, state: Words, row: int) -> bool:
    if row >= state[at.DELETED_BELOW]:
        return False
    episode = index_row(table, row)[at.EPISODE]
    if not state[at.EPISODE_TAIL] <= episode < state[at.EPISODE_HEAD]:
        return True
    return 0 < episode_record(table, episode)[at.DELETED_AT] < state[at.NOTE_HEAD]


@small
def end_flags(table: Words, state: Words, row: int) -> int:
    """TERMINATED or TRUNCATED if the episode ends on this row, by the step's own flags or by hand."""
    fields = index_row(table, row)
    if fields[at.INFO] & at.ENDED or row < fields[at.NEXT] < state[at.HEAD]:
        return fields[at.INFO] & at.ENDED
    if state[at.EPISODE_TAIL] <= fields[at.EPISODE] < state[at.EPISODE_HEAD]:
        record = episode_record(table, fields[at.EPISODE])
        if 0 < record[at.ENDED_AT] < state[at.NOTE_HEAD]:
            return record[at.ENDING] & at.ENDED
    return 0


@small
def transition_id(table: Words, row: int) -> int:
    """The id of the transition that leads to this row."""
    fields = index_row(table, row)
    return fields[at.INFO] >> at.EPOCH_SHIFT << at.ROW_BITS | fields[at.PREV]


@inner
def first_row(table: Words, state: Words, episode: int) -> int:
    """The oldest held row of an episode, or NO_ROW."""
    if state[at.EPISODE_TAIL] <= episode < state[at.EPISODE_HEAD]:
        record = episode_record(table, episode)
        for row in range(max(record[at.FIRST_ROW], state[at.TAIL]), min(record[at.LAST_ROW] + 1, state[at.HEAD])):
            if index_row(table, row)[at.EPISODE] == episode:
                return row
    return at.NO_ROW


@kernel
def rows_before(table: Words, state: Words, row: int, rows: Words) -> int:
    """Fill `rows` from its end with `row` and those before it. Returns the first place that was filled."""
    place = len(rows)
    while place and row != at.NO_ROW:
        place -= 1
        rows[place], row = row, previous_row(table, state, row)
    return place
