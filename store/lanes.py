"""The staging memory of a writer. A lane is one stream of episodes: a vector writer has one for each environment."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.store import commit, frames
from replaystore.store import layout as at
from replaystore.store.errors import InvalidError
from replaystore.store.mapping import address_of
from replaystore.store.schema import Column, Schema
from replaystore.store.spaces import flatten


def step_parts(schema: Schema, obs: Any, action: Any, extras: Mapping[str, Any] | None) -> list[Any]:
    """A step's values in the order of the schema's columns."""
    parts = flatten(schema.observation_space, obs, "obs") + flatten(schema.action_space, action, "action")
    if extras or schema.extras:
        if not schema.extras:
            raise InvalidError(f"this store has no extras, but got {extras!r:.80}; declare them when you create it")
        parts += flatten(schema.extra_spaces, {} if extras is None else extras, "extras")
    return parts


class Lanes:
    """What `commit_steps` reads: the steps' values, and each lane's latest row, in case it has to be written again.

    `values` and `latest` are lists by column. `values` has a row for each step of the largest commit.
    """

    def __init__(self, schema: Schema, count: int, values: Sequence[np.ndarray], rewards: np.ndarray, counter: int):
        self.schema, self.values, self.rewards, self.counter = schema, values, rewards, counter
        self.lanes = np.zeros((count, commit.LANE_WORDS), np.int64)
        self.lanes[:, commit.LANE_EPISODE] = commit.NOT_RESET
        self.ends = np.zeros(3, np.int64)
        self.labels: list[np.ndarray | None] = [None] * count  # keeps alive what LANE_LABELS points to

        self._latest = [np.zeros((count, *array.shape), array.dtype) for array in schema.fixed[at.REWARDS :]]
        self._steps = [rewards, np.empty_like(rewards)] + [
            np.zeros(len(rewards), np.uint32) if column.compressed else array
            for column, array in zip(schema.columns, values, strict=True)
        ]
        self.sources = np.zeros((len(schema.fixed), 2), np.int64)
        self.sources[at.REWARDS :] = [
            (address_of(step), address_of(latest)) for step, latest in zip(self._steps, self._latest, strict=True)
        ]
        self.frames = Frames(self) if schema.compressed else None

    def fixed(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        return self._steps[column.slot - at.REWARDS], self._latest[column.slot - at.REWARDS]

    def set_labels(self, which: Sequence[int], payload: bytes) -> None:
        padded = np.frombuffer(payload + bytes(8 - len(payload) % 8), np.int64)
        self.lanes[which, commit.LANE_LABELS :] = address_of(padded), len(payload)
        for lane in which:
            self.labels[lane] = padded

    def begin(self, which: np.ndarray, obs: Sequence[np.ndarray]) -> None:
        """Stage the first observations of new episodes: one row of `obs` for each lane in `which`."""
        zeros = [np.zeros((1, *column.values.shape), column.values.dtype) for column in self.schema.columns[len(obs) :]]
        self.restore(which, [*obs, *zeros], 0.0, 0.0)
        self.lanes[which, commit.LANE_EPISODE] = commit.NOT_STARTED

    def restore(self, which: np.ndarray, row: Sequence[np.ndarray], reward: float, total: float) -> None:
        self._latest[0][which], self._latest[1][which] = reward, total
        for column, value in zip(self.schema.columns, row, strict=True):
            if self.frames and column.compressed:
                self.frames.restore(column, which, value)
            else:
                self.fixed(column)[1][which] = value


class Frames:
    """The compressed side of `Lanes`. Frames are encoded before the commit lock is taken."""

    def __init__(self, lanes: Lanes) -> None:
        self._columns = lanes.schema.compressed
        self._values = {column: lanes.values[column.slot - at.FIRST_LEAF] for column in self._columns}
        self._checksums = {column: lanes.fixed(column) for column in self._columns}
        self._latest = {column: [b""] * len(lanes.lanes) for column in self._columns}
        self._encoded: dict[Column, list[bytes]] = {}

    def restore(self, column: Column, which: np.ndarray, values: np.ndarray) -> None:
        encoded = [frames.encode(column.values, value) for value in values]
        for place, lane in enumerate(which.tolist()):
            self._latest[column][lane] = encoded[place % len(encoded)]

    def encode(self, steps: np.ndarray) -> int:
        """Compress the steps' frames, and return how many bytes they take."""
        places = steps[:, commit.STEP_VALUE].tolist()
        for column, values in self._values.items():
            encoded = self._encoded[column] = [frames.encode(column.values, values[place]) for place in places]
            self._checksums[column][0][places] = [zlib.crc32(frame) for frame in encoded]
        return sum(len(frame) for encoded in self._encoded.values() for frame in encoded)

    def write(self, root: Path, steps: np.ndarray) -> None:
        """Append the frames of planned steps."""
        for column, encoded in self._encoded.items():
            rows = []
            for step, frame in zip(steps.tolist(), encoded, strict=True):
                if step[commit.STEP_RESTARTS]:
                    latest = self._latest[column][step[commit.STEP_LANE]]
                    self._checksums[column][1][step[commit.STEP_LANE]] = zlib.crc32(latest)
                    rows.append((step[commit.STEP_ROW] - 1, latest))
                rows.append((step[commit.STEP_ROW], frame))
            frames.append(root, column.values, rows)

    def committed(self, steps: np.ndarray) -> None:
        for column, encoded in self._encoded.items():
            for lane, frame in zip(steps[:, commit.STEP_LANE].tolist(), encoded, strict=True):
                self._latest[column][lane] = frame
