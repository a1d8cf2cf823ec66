"""Copies chosen episodes from several stores into one."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import Space

from replaystore.store.creation import is_vacant
from replaystore.store.episodes import EpisodeInfo
from replaystore.store.errors import InvalidError
from replaystore.store.files import disk_errors
from replaystore.store.offline.appending import Arrays, Heading, append_episodes
from replaystore.store.offline.assembly import Spaces, filler
from replaystore.store.offline.cache import reading
from replaystore.store.offline.casting import fits
from replaystore.store.offline.exporting import Where
from replaystore.store.offline.inference import extra_column
from replaystore.store.offline.limits import BLOCK_BYTES
from replaystore.store.offline.progress import Progress, counting, silent
from replaystore.store.offline.protocol import REWARD, Columns
from replaystore.store.offline.readers.store import columns_of, facts_of, step_bytes
from replaystore.store.offline.scratch import scratch_folder
from replaystore.store.offline.sources import target_of
from replaystore.store.offline.space_json import space_leaves
from replaystore.store.store import Store
from replaystore.store.values import encode_labels

_FROM = "merged_from"
"""The tag that names an episode's source: the store's UUID, the episode's id, and the steps that were copied."""


@dataclass(kw_only=True)
class MergeSummary:
    episodes: int
    """The episodes that were chosen, whether this call added them or an earlier one."""
    transitions: int
    added: int
    """Transitions that this call wrote."""
    dropped_extras: list[str]
    """Extras that a source has and the target cannot take."""


def merge(
    sources: Iterable[str | os.PathLike[str] | Store],
    store: str | os.PathLike[str] | Store,
    *,
    where: Where | None = None,
    capacity: int | None = None,
    progress: Progress | None = None,
) -> MergeSummary:
    """Copy the episodes that `where` accepts into `store`, creating it if need be, each episode's rows together.

    Tags, seeds and groups are kept. Steps that the store holds from an earlier merge are not copied again, so a
    merge can be repeated after a kill, with a wider filter, or when the sources have grown.
    """
    if isinstance(sources, str | os.PathLike | Store):
        raise InvalidError("sources must be a list of stores or paths.")
    path, progress = target_of(store), progress or silent
    with contextlib.ExitStack() as stack, disk_errors(path):
        opened = list({s.path: s for s in (stack.enter_context(reading(each, progress)) for each in sources)}.values())
        if any(source.path == path for source in opened):
            raise InvalidError(f"{path} is both a source and the target. Merge into another store.")
        chosen = [(source, info) for source in opened for info in source.episodes() if where is None or where(info)]
        if not chosen:
            raise InvalidError("No episode matches the filter." if any(map(len, opened)) else "There are no episodes.")
        total = sum(info.length - info.first_step for _, info in chosen)
        scratch = stack.enter_context(scratch_folder(path, lambda: progress(0, total, "waiting for another import")))
        copier = _Copier(stack.enter_context(_open_target(path, opened, capacity)), scratch)
        advance = counting(progress, total, "steps")
        for source, info in chosen:
            copier.copy(source, info)
            advance(info.length - info.first_step)
        extras = (extra for source in opened for extra in source.extra_spaces.items())
        dropped = list(dict.fromkeys(name for name, space in extras if not copier.takes(name, space)))
    return MergeSummary(episodes=len(chosen), transitions=total, added=copier.added, dropped_extras=dropped)


def _open_target(path: Path, sources: Sequence[Store], capacity: int | None) -> Store:
    with contextlib.ExitStack() as stack:
        model = sources[0] if is_vacant(path) else stack.enter_context(Store(path, readonly=True))
        observation, action = model.observation_space, model.action_space
        if model is sources[0]:  # where the spaces were inferred, one source may have seen more actions than another
            observation = _widest([source.observation_space for source in sources])
            action = _widest([source.action_space for source in sources])
        for source in sources:
            if not (fits(source.observation_space, observation) and fits(source.action_space, action)):
                raise InvalidError(
                    f"{source.path} has the spaces {source.observation_space} and {source.action_space}, but the merge "
                    f"has {observation} and {action}. `replaystore import` casts a store to other spaces."
                )
    if not is_vacant(path):
        return Store(path, capacity=capacity)
    extras: dict[str, Space] = {}
    for source in sources:
        extras |= {name: space for name, space in source.extra_spaces.items() if name not in extras}
    return Store(path, observation, action, capacity=capacity, extras=extras)


def _widest(spaces: Sequence[Space]) -> Space:
    return next((space for space in spaces if all(fits(other, space) for other in spaces)), spaces[0])


class _Copier:
    def __init__(self, target: Store, scratch: Path) -> None:
        self.added = 0
        self._target, self._scratch = target, scratch
        self._spaces = Spaces(target.observation_space, target.action_space, target.extra_spaces)
        self._copied: dict[str, int] = {}  # the step up to which each source episode is held
        self._owners: dict[str | int, str] = {}  # the source whose game each group is
        for info in target._iter_episodes():
            episode, _, stop = str(info.tags.get(_FROM, "")).rpartition(":")
            if stop.isdigit():
                self._copied[episode] = max(self._copied.get(episode, 0), int(stop))
            if info.group is not None:
                self._owners.setdefault(info.group, episode.partition(":")[0])

    def takes(self, name: str, space: Space) -> bool:
        return name in self._spaces.extras and fits(space, self._spaces.extras[name])

    def copy(self, store: Store, info: EpisodeInfo) -> None:
        source = store.uuid.replace("-", "")[:16]
        start = max(self._copied.get(f"{source}:{info.id}", 0), info.first_step)
        if start >= info.length:
            return
        facts, group = facts_of(info), info.group
        if group is not None and self._owners.setdefault(group, source) != source:
            group = f"{source}-{group}"
        tags = {**info.tags, _FROM: f"{source}:{info.id}:{info.length}"}
        labels = encode_labels(tags, None if start else info.seed, group)
        heading = Heading(info.length - start, facts["ending"], info.has_final_observation, labels)
        append_episodes(self._target, [heading], self._arrays(store, info, start - info.first_step))
        self._copied[f"{source}:{info.id}"] = info.length
        self.added += info.length - start

    def _arrays(self, store: Store, info: EpisodeInfo, first: int) -> Arrays:
        columns = self._columns(store, info, first)
        length = len(columns[REWARD])

        def leaves(role: str, space: Space) -> list[np.ndarray]:
            return [columns[role, *path] for path, _ in space_leaves(space)]

        extras: list[np.ndarray] = []
        for name, space in self._spaces.extras.items():
            has = name in store.extra_spaces and self.takes(name, store.extra_spaces[name])
            for path, leaf in space_leaves(space):
                missing = np.broadcast_to(filler(np.dtype(leaf.dtype)), (length, *(leaf.shape or ())))
                extras.append(columns[extra_column(name, path)] if has else missing)
        observations, actions = leaves("obs", self._spaces.observation), leaves("action", self._spaces.action)
        return Arrays(observations, [leaf[-1:] for leaf in observations], actions, columns[REWARD], extras)

    def _columns(self, store: Store, info: EpisodeInfo, first: int) -> Columns:
        from replaystore.store.whole_episodes import scratch_array  # Numba, which a converted input does without

        last, rows = info.length - info.first_step, max(BLOCK_BYTES // step_bytes(store), 1)
        if last - first <= rows:
            return columns_of(store, info, first, last)
        whole: Columns = {}
        for start in range(first, last, rows):
            for key, column in columns_of(store, info, start, min(start + rows, last)).items():
                if key not in whole:
                    shape = (last - first + (key[0] == "obs"), *column.shape[1:])
                    whole[key] = scratch_array(self._scratch, shape, column.dtype)
                whole[key][start - first : start - first + len(column)] = column
        return whole
