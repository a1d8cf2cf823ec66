"""The store as one commit left it."""

from collections.abc import Iterator

import numpy as np

from replaystore.store import layout as at
from replaystore.store.chunks import Chunks
from replaystore.store.control import SALVAGE
from replaystore.store.errors import DamagedError
from replaystore.store.layout import State
from replaystore.store.schema import Column


class View:
    """A state and the chunks that hold it. Later commits and evictions don't change what it shows."""

    __slots__ = ("chunks", "state", "words")

    def __init__(self, state: State, chunks: Chunks) -> None:
        self.state = state
        self.chunks = chunks
        self.words = np.array(state, np.int64)  # the state again, for kernels

    def damaged(self, what: str) -> DamagedError:
        return DamagedError(f"{self.chunks.root}: {what} is damaged; `replaystore verify` tells more, and {SALVAGE}")

    def values(self, column: Column, rows: np.ndarray) -> np.ndarray:
        fixed = self.chunks.take(column.slot, rows)
        if not column.compressed:
            return fixed
        from replaystore.store.frames import FrameReader

        return FrameReader(self.chunks, column).read(rows, fixed)

    def note(self, position: int) -> tuple[list[int], bytes]:
        """The header and payload of a note."""
        room = self.state.note_head - position - at.NOTE_WORDS
        if position >= self.state.note_tail and room >= 0:
            header = self.chunks.read(at.NOTES, position, position + at.NOTE_WORDS).tolist()
            if 0 <= (size := header[at.NOTE_SIZE]) <= 8 * room:
                start = position + at.NOTE_WORDS
                return header, self.chunks.read(at.NOTES, start, start + (size + 7) // 8).tobytes()[:size]
        raise self.damaged(f"the note at {position}")

    def notes(self, position: int) -> Iterator[tuple[int, list[int]]]:
        """The position and header of each note from this one on."""
        while position < self.state.note_head:
            header, payload = self.note(position)
            yield position, header
            position += at.NOTE_WORDS + (len(payload) + 7) // 8

    def find_rows(self, episodes: np.ndarray, *, last: bool) -> np.ndarray:
        """The first or last held row of each episode, or NO_ROW, by a scan from that end that stops once it has all."""
        found = np.full(len(episodes), at.NO_ROW)
        for start, block in self.chunks.blocks(at.INDEX, self.state.tail, self.state.head, backward=last):
            owners = block[::-1, at.EPISODE] if last else block[:, at.EPISODE]
            for begin in range(0, len(owners), 4096):
                if (found >= 0).all():
                    return found
                seen, places = np.unique(owners[begin : begin + 4096], return_index=True)
                where = np.minimum(np.searchsorted(seen, episodes), len(seen) - 1)
                new = (found < 0) & (seen[where] == episodes)
                distance = begin + places[where[new]]
                found[new] = start + (len(block) - 1 - distance if last else distance)
        return found

    def records(self, episodes: np.ndarray) -> np.ndarray:
        """Episode records as of this state. The table itself is updated in place, and may be ahead."""
        state, records = self.state, self.chunks.take(at.EPISODES, episodes)
        if (ahead := records[:, at.LAST_ROW] >= state.head).any():
            records[ahead, at.LAST_ROW] = np.maximum(self.find_rows(episodes[ahead], last=True), 0)
            records[ahead, at.ENDING] = 0
        records[records[:, at.ENDED_AT] >= state.note_head, at.ENDING : at.ENDED_AT + 1] = 0
        records[records[:, at.DELETED_AT] >= state.note_head, at.DELETED_AT] = 0
        if (ahead := records[:, at.LAST_NOTE] >= state.note_head).any():
            places = dict(zip(episodes[ahead].tolist(), np.flatnonzero(ahead).tolist(), strict=True))
            for position, header in self.notes(int(records[ahead, at.FIRST_NOTE].min())):
                if (place := places.get(header[at.NOTE_EPISODE])) is not None:
                    records[place, at.LAST_NOTE], records[place, at.WRITER] = position, max(header[at.NOTE_STATUS], 0)
        return records
