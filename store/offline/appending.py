"""Commits many episodes at once. A call for each would cost more than a short episode's steps do."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaystore.store.episodes import EpisodeInfo, Summary
from replaystore.store.files import reserve
from replaystore.store.offline.limits import MiB
from replaystore.store.store import Store

_MAX_HEAP_BYTES = 16 * MiB
_PAGE_EPISODES = 10_000


@dataclass(slots=True)
class Arrays:
    """The leaves of episodes laid back to back."""

    observations: list[np.ndarray]
    """A row for each step, and a spare one. Appending overwrites them."""
    finals: list[np.ndarray]
    """A row for each episode: its final observation, or the stand-in."""
    actions: list[np.ndarray]
    rewards: np.ndarray
    extras: list[np.ndarray]


class Heading(NamedTuple):
    length: int
    ending: str
    has_final_observation: bool
    labels: bytes
    """From `encode_labels`."""


def append_episodes(
    store: Store, headings: Sequence[Heading], arrays: Arrays, scratch: Path, counter: str | None = None
) -> None:
    """All or nothing."""
    lengths, endings, has_final, labels = zip(*headings, strict=True)
    ends = np.cumsum(lengths)
    first = [leaf[np.append(0, ends[:-1])] for leaf in arrays.observations]
    for leaf, final in zip(arrays.observations, arrays.finals, strict=True):
        leaf[ends] = final  # a row of the store holds the observation that its step led to
    values = [*(leaf[1:] for leaf in arrays.observations), *arrays.actions, *arrays.extras]
    store._append_episodes(lengths, first, values, arrays.rewards, endings, has_final, labels, counter)


def allocate(shape: tuple[int, ...], dtype: np.dtype, scratch: Path) -> np.ndarray:
    """A file without boundaries is one episode of any size, so a long one is put together on disk."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _MAX_HEAP_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=scratch) as file:
        reserve(file.fileno(), size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def held_episodes(store: Store) -> Iterator[EpisodeInfo]:
    """What `store.episodes()` lists, without holding all of it."""
    state = store._log.state()
    for start in range(state.episode_tail, state.episode_head, _PAGE_EPISODES):
        ids = np.arange(start, start + _PAGE_EPISODES)
        yield from store._log.read(lambda view: Summary(view, ids).infos())  # noqa: B023
