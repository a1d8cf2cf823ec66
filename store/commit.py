"""Where a step is committed. Every kernel here runs under the commit lock.

A commit has three parts:

1. Append notes and rows past the heads, the last of them marked ENDS_COMMIT. Nothing older is touched, so a kill
   here leaves no trace that counts.
2. `_apply` them: link the rows, update the episode records, count and evict. It can be repeated safely, and recovery
   runs the same code over every whole commit that it finds.
3. `_publish` the new state. Its last write is the commit point for readers.
"""

from replaystore.store import layout as at
from replaystore.store.checksums import LOW, note_check, note_length, row_check, state_check
from replaystore.store.links import is_deleted
from replaystore.store.memory import (
    Words,
    address,
    copy,
    episode_record,
    fence,
    header,
    index_row,
    inner,
    is_mapped,
    kernel,
    note_word,
    reals,
    small,
    start_of,
    view,
    words,
)

# A lane is one stream of a writer. LABELS is the address of its next episode's payload, padded to whole words.
LANE_EPISODE, LANE_ROW, LANE_STEP, LANE_LABELS, LANE_LABEL_BYTES = range(5)
LANE_WORDS = 5
NOT_RESET, NOT_STARTED = -2, -1  # in LANE_EPISODE

# A step to commit. `plan_steps` fills in the last two, and `commit_steps` turns STEP_ROW into the transition's id.
STEP_LANE, STEP_VALUE, STEP_FLAGS, STEP_RESTARTS, STEP_ROW = range(5)
STEP_WORDS = 5

# For each array that a row's checksum covers: the address of the steps' values, and of each lane's latest row.
VALUES, LATEST = range(2)

DONE, UNSETTLED, NO_ROOM, NOT_OWNER, DAMAGED = range(5)


@view
def _slot(live: Words, sequence: int) -> Words:
    return words(start_of(live) + 8 * (at.SLOTS + (sequence & 1) * at.SLOT_WORDS), at.STATE_WORDS + 1)


@view
def _draft(live: Words) -> Words:
    """The spare slot, filled with the published state."""
    draft = _slot(live, live[at.CURRENT] + 1)
    copy(start_of(draft), start_of(_slot(live, live[at.CURRENT])), 8 * at.STATE_WORDS)
    return draft


@small
def _publish(live: Words, draft: Words) -> None:
    draft[at.SEQUENCE] = live[at.CURRENT] + 1
    draft[at.STATE_WORDS] = state_check(draft)
    fence()
    live[at.CURRENT] = draft[at.SEQUENCE]
    fence()
    live[at.PENDING] = 0


@inner
def _evicted(table: Words, state: Words, excess: int, least_tail: int) -> tuple[int, int]:
    """The tail once `excess` transitions are gone and `least_tail` is reached, and how many that drops."""
    tail, dropped = state[at.TAIL], 0
    while tail < state[at.HEAD] and (dropped < excess or tail < least_tail):
        if tail < index_row(table, tail)[at.NEXT] < state[at.HEAD] and not is_deleted(table, state, tail):
            dropped += 1
        tail += 1
    return tail, dropped


@small
def _excess(state: Words, arriving: int) -> int:
    return state[at.HELD] + arriving - state[at.CAPACITY] if state[at.CAPACITY] else 0


@small
def _evict(table: Words, state: Words, least_tail: int) -> None:
    state[at.TAIL], dropped = _evicted(table, state, _excess(state, 0), least_tail)
    state[at.HELD] -= dropped


@inner
def _apply_note(live: Words, table: Words, state: Words) -> int:
    position = state[at.NOTE_HEAD]
    info = note_word(table, position + at.NOTE_INFO)[0]
    episode, status = note_word(table, position + at.NOTE_EPISODE)[0], note_word(table, position + at.NOTE_STATUS)[0]
    state[at.NOTE_HEAD] += note_length(table, position)
    state[at.CHAIN] = note_word(table, position + at.NOTE_CHECK)[0] & LOW
    if info & at.BOUNDS:
        state[at.CAPACITY] = note_word(table, position + at.NOTE_WORDS + 1)[0]
        state[at.MAX_BYTES] = note_word(table, position + at.NOTE_WORDS + 2)[0]
        _evict(table, state, note_word(table, position + at.NOTE_WORDS)[0])
    elif is_mapped(table, at.EPISODES, episode):
        live[at.LOW_EPISODE] = min(live[at.LOW_EPISODE], episode)
        record = episode_record(table, episode)
        if episode == state[at.EPISODE_HEAD]:
            record[at.FIRST_ROW], record[at.FIRST_NOTE] = state[at.HEAD], position
            state[at.EPISODE_HEAD] += 1
        if position >= record[at.LAST_NOTE]:
            record[at.WRITER], record[at.LAST_NOTE] = max(status, 0), position
        if status == at.DELETED:
            record[at.DELETED_AT] = position
            state[at.HELD] -= note_word(table, position + at.NOTE_DROPS)[0]
            state[at.DELETED_BELOW] = state[at.HEAD]
        elif status < 0 and not record[at.ENDED_AT]:
            record[at.ENDING] = -status
            fence()
            record[at.ENDED_AT] = position
    return info


@small
def _count(live: Words, state: Words, counter: int) -> None:
    """The newest count lives in the state, which makes it part of the commit; the table holds the others."""
    if counter != state[at.COUNTER]:
        live[at.COUNTER_TABLE + (state[at.COUNTER] & (at.COUNTERS - 1))] = state[at.COUNTED]
        state[at.COUNTER], state[at.COUNTED] = counter, live[at.COUNTER_TABLE + counter]
    state[at.COUNTED] += 1


@small
def _apply_row(live: Words, table: Words, state: Words) -> int:
    row = state[at.HEAD]
    fields = index_row(table, row)
    state[at.HEAD] += 1
    state[at.CHAIN] = fields[at.CHECK] & LOW
    if state[at.TAIL] <= fields[at.PREV] < row:
        live[at.LOW_ROW] = min(live[at.LOW_ROW], fields[at.PREV])
        index_row(table, fields[at.PREV])[at.NEXT] = row
        state[at.HELD] += 1
        state[at.ADDED] += 1
        _count(live, state, (fields[at.INFO] >> at.COUNTER_SHIFT) & (at.COUNTERS - 1))
    if is_mapped(table, at.EPISODES, fields[at.EPISODE]):
        live[at.LOW_EPISODE] = min(live[at.LOW_EPISODE], fields[at.EPISODE])
        record = episode_record(table, fields[at.EPISODE])
        record[at.LAST_ROW] = max(record[at.LAST_ROW], row)
        if fields[at.INFO] & at.ENDED:
            record[at.ENDING] = fields[at.INFO] & at.ENDED
    return fields[at.INFO]


@inner
def _apply(live: Words, table: Words, state: Words, head: int, note_head: int) -> None:
    """Bring `state` up to these heads. A note comes before the row that it names in NOTE_ROW."""
    fence()
    while state[at.HEAD] < head or state[at.NOTE_HEAD] < note_head:
        noted = state[at.NOTE_HEAD] < note_head
        if noted and note_word(table, state[at.NOTE_HEAD] + at.NOTE_ROW)[0] <= state[at.HEAD]:
            info = _apply_note(live, table, state)
        else:
            info = _apply_row(live, table, state)
        if info & at.ENDS_COMMIT:
            _evict(table, state, 0)


@inner
def _append_note(table: Words, position: int, fields: tuple[int, ...], payload: int, chain: int) -> int:
    """`fields` is the header after NOTE_CHECK. Returns the new chain."""
    for k in range(at.NOTE_WORDS - 1):
        note_word(table, position + 1 + k)[0] = fields[k]
    for k in range(note_length(table, position) - at.NOTE_WORDS):
        note_word(table, position + at.NOTE_WORDS + k)[0] = words(payload + 8 * k, 1)[0]
    check = note_check(table, position, chain)
    note_word(table, position + at.NOTE_CHECK)[0] = check
    return check & LOW


@inner
def _append_row(
    table: Words, row: int, fields: tuple[int, ...], sources: Words, which: int, value: int, chain: int
) -> int:
    """`fields` is the index row before CHECK. Returns the new chain."""
    for array in range(at.REWARDS, table[0]):
        width = header(table, array)[at.WIDTH]
        copy(address(table, array, row), sources[array, which] + value * width, width)
    target = index_row(table, row)
    for k in range(at.CHECK):
        target[k] = fields[k]
    target[at.CHECK] = row_check(table, row, chain)
    return target[at.CHECK] & LOW


@small
def _has_room(table: Words, head: int, episode_head: int, note_head: int) -> bool:
    for array in range(table[0]):
        end = episode_head if array == at.EPISODES else note_head if array == at.NOTES else head
        if end > header(table, array)[at.STOP]:
            return False
    return True


@inner
def _plan(live: Words, table: Words, lanes: Words, steps: Words, token: int, ends: Words) -> int:
    state = _slot(live, live[at.CURRENT])
    if live[at.PENDING]:
        return UNSETTLED
    if state[at.SEQUENCE] != live[at.CURRENT] or state[at.STATE_WORDS] != state_check(state):
        return DAMAGED
    ends[0], ends[1], ends[2] = state[at.HEAD], state[at.EPISODE_HEAD], state[at.NOTE_HEAD]
    mapped = _has_room(table, ends[0], ends[1], ends[2])
    tail = _evicted(table, state, _excess(state, len(steps)), 0)[0] if mapped else state[at.TAIL]
    for k in range(len(steps)):
        lane, restarts = lanes[steps[k, STEP_LANE]], False
        if k == 0 or steps[k, STEP_LANE] != steps[k - 1, STEP_LANE]:
            episode = lane[LANE_EPISODE]
            if episode == NOT_STARTED:
                ends[1] += 1
                ends[2] += at.NOTE_WORDS + ((lane[LANE_LABEL_BYTES] + 7) >> 3)
            elif not state[at.EPISODE_TAIL] <= episode < state[at.EPISODE_HEAD] or (mapped and episode_record(table, episode)[at.WRITER] != token):
                return NOT_OWNER
            # A slow writer's last observation is written again if it is evicted by now, or by this very commit.
            restarts = episode == NOT_STARTED or lane[LANE_ROW] < tail
        steps[k, STEP_RESTARTS], steps[k, STEP_ROW] = restarts, ends[0] + restarts
        ends[0] += 1 + restarts
    return DONE if _has_room(table, ends[0], ends[1], ends[2]) else NO_ROOM


@kernel
def plan_steps(live: Words, table: Words, lanes: Words, steps: Words, token: int, ends: Words) -> int:
    """Give each step its row, and put the heads of rows, episodes and notes that would result in `ends`."""
    return _plan(live, table, lanes, steps, token, ends)


@kernel
def commit_steps(
    live: Words, table: Words, lanes: Words, steps: Words, sources: Words, token: int, counter: int, status: int,
    planned: int, ends: Words,
) -> int:  # fmt: skip
    """Commit all the steps or none. One lane's steps must be adjacent. `status` goes in new episodes' notes.

    `planned` says that the caller has run `plan_steps` under this same hold of the lock.
    """
    outcome = DONE if planned else _plan(live, table, lanes, steps, token, ends)
    if outcome != DONE:
        return outcome
    live[at.PENDING] = 1
    fence()
    state = _draft(live)
    chain, episode_head, note_head = state[at.CHAIN], state[at.EPISODE_HEAD], state[at.NOTE_HEAD]
    stamp = state[at.EPOCH] << at.EPOCH_SHIFT
    for k in range(len(steps)):
        step = steps[k]
        number, value, row = step[STEP_LANE], step[STEP_VALUE], step[STEP_ROW]
        lane = lanes[number]
        if lane[LANE_EPISODE] == NOT_STARTED:
            fields = (stamp, lane[LANE_LABEL_BYTES], row - 1, episode_head, status, 0)
            chain = _append_note(table, note_head, fields, lane[LANE_LABELS], chain)
            lane[LANE_EPISODE], lane[LANE_STEP] = episode_head, 0
            episode_head, note_head = episode_head + 1, note_head + note_length(table, note_head)
        if step[STEP_RESTARTS]:
            lane[LANE_ROW] = row - 1
            first = (lane[LANE_EPISODE], lane[LANE_STEP], at.NO_ROW, 0, stamp)
            chain = _append_row(table, row - 1, first, sources, LATEST, number, chain)

        total = reals(sources[at.RETURNS, LATEST] + 8 * number, 1)
        total[0] += reals(sources[at.REWARDS, VALUES] + 8 * value, 1)[0]
        reals(sources[at.RETURNS, VALUES] + 8 * value, 1)[0] = total[0]
        info = stamp | counter << at.COUNTER_SHIFT | step[STEP_FLAGS] | (at.ENDS_COMMIT if k == len(steps) - 1 else 0)
        reached = (lane[LANE_EPISODE], lane[LANE_STEP] + 1, lane[LANE_ROW], 0, info)
        chain = _append_row(table, row, reached, sources, VALUES, value, chain)

        step[STEP_ROW] = state[at.EPOCH] << at.ROW_BITS | lane[LANE_ROW]
        lane[LANE_ROW], lane[LANE_STEP] = row, lane[LANE_STEP] + 1
        if step[STEP_FLAGS] & at.ENDED:
            lane[LANE_EPISODE] = NOT_RESET
        elif k == len(steps) - 1 or steps[k + 1, STEP_LANE] != number:
            for array in range(at.REWARDS, table[0]):
                width = header(table, array)[at.WIDTH]
                copy(sources[array, LATEST] + number * width, sources[array, VALUES] + value * width, width)
    _apply(live, table, state, ends[0], note_head)
    _publish(live, state)
    return DONE


@kernel
def commit_notes(live: Words, table: Words, notes: Words) -> None:
    """Commit notes without rows. They lie back to back in `notes`, and the caller has made room for them."""
    live[at.PENDING] = 1
    fence()
    state = _draft(live)
    chain, k = state[at.CHAIN], 0
    while k < len(notes):
        size = notes[k + at.NOTE_SIZE]
        following = k + at.NOTE_WORDS + ((size + 7) >> 3)
        info = notes[k + at.NOTE_INFO] | state[at.EPOCH] << at.EPOCH_SHIFT
        info |= at.ENDS_COMMIT if following == len(notes) else 0
        episode, status, drops = notes[k + at.NOTE_EPISODE], notes[k + at.NOTE_STATUS], notes[k + at.NOTE_DROPS]
        fields = (info, size, state[at.HEAD], episode, status, drops)
        chain = _append_note(table, state[at.NOTE_HEAD] + k, fields, start_of(notes) + 8 * (k + at.NOTE_WORDS), chain)
        k = following
    _apply(live, table, state, state[at.HEAD], state[at.NOTE_HEAD] + len(notes))
    _publish(live, state)


@kernel
def replay(live: Words, table: Words, head: int, note_head: int) -> None:
    """Apply and publish whole commits that were appended up to these heads, but not published."""
    state = _draft(live)
    _apply(live, table, state, head, note_head)
    _publish(live, state)


@small
def _note_follows(table: Words, position: int, row: int, chain: int, epoch: int) -> bool:
    room = header(table, at.NOTES)[at.STOP] - position - at.NOTE_WORDS
    return (
        room >= 0
        and 0 <= note_word(table, position + at.NOTE_SIZE)[0] <= 8 * room
        and note_word(table, position + at.NOTE_ROW)[0] == row
        and note_word(table, position + at.NOTE_INFO)[0] >> at.EPOCH_SHIFT == epoch
        and note_word(table, position + at.NOTE_CHECK)[0] == note_check(table, position, chain)
    )


@kernel
def find_commits(table: Words, state: Words, row_limit: int, ends: Words) -> None:
    """Put in `ends` the heads after the last whole commit that follows on from `state`, below `row_limit`."""
    row, episode, position, chain = state[at.HEAD], state[at.EPISODE_HEAD], state[at.NOTE_HEAD], state[at.CHAIN]
    ends[0], ends[1], ends[2] = row, episode, position
    while True:
        if _note_follows(table, position, row, chain, state[at.EPOCH]):
            info, check = note_word(table, position + at.NOTE_INFO)[0], note_word(table, position + at.NOTE_CHECK)[0]
            episode += not info & at.BOUNDS and note_word(table, position + at.NOTE_EPISODE)[0] == episode
            position += note_length(table, position)
        elif row < row_limit:
            info, check = index_row(table, row)[at.INFO], index_row(table, row)[at.CHECK]
            if info >> at.EPOCH_SHIFT != state[at.EPOCH] or check != row_check(table, row, chain):
                return
            row += 1
        else:
            return
        if episode > header(table, at.EPISODES)[at.STOP]:
            return
        chain = check & LOW
        if info & at.ENDS_COMMIT:
            ends[0], ends[1], ends[2] = row, episode, position


def compile_kernels() -> None:
    """Compile, or load from the cache, so that it never happens under a lock."""
    from numba import int64

    flat, grid = int64[::1], int64[:, ::1]
    plan_steps.compile((flat, flat, grid, grid, int64, flat))
    commit_steps.compile((flat, flat, grid, grid, grid, int64, int64, int64, int64, flat))
    commit_notes.compile((flat, flat, flat))
    replay.compile((flat, flat, int64, int64))
    find_commits.compile((flat, flat, int64, flat))
