"""Copies chosen episodes from several stores into one."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaystore.store.episodes import EpisodeInfo, Where, check_fit, check_where
from replaystore.store.errors import InvalidError
from replaystore.store.format.creation import is_vacant
from replaystore.store.infos import InfoPicker
from replaystore.store.integrity.soundness import Span, check_listing, check_steps
from replaystore.store.offline.cache import reading
from replaystore.store.offline.columns.dimensions import TAG, Dimensions, Names, names_of_store
from replaystore.store.offline.columns.naming import text_of
from replaystore.store.offline.columns.renaming import Renaming, Shapes, advice_to_rename
from replaystore.store.offline.convert.added_copies import AddedCopier
from replaystore.store.offline.convert.appending import Arrays, Heading, append_episodes
from replaystore.store.offline.convert.casting import fits, widest
from replaystore.store.offline.convert.compression import codecs_for, codecs_of
from replaystore.store.offline.convert.episode_arrays import Spaces, filler
from replaystore.store.offline.convert.inference import extra_column
from replaystore.store.offline.convert.info_columns import required_default
from replaystore.store.offline.decoding.originals import keeping_originals
from replaystore.store.offline.discovery.import_source import target_of
from replaystore.store.offline.formats.other_store import (
    columns_of,
    extras_of,
    facts_of,
    step_bytes,
    tell_what_stays_behind,
)
from replaystore.store.offline.import_options import check_rename
from replaystore.store.offline.limits import BLOCK_BYTES
from replaystore.store.offline.resume.scratch import scratch_folder
from replaystore.store.offline.stream import REWARD, Columns, Key
from replaystore.store.progress import Progress, counting, silent
from replaystore.store.spaces import dtype_of, space_leaves
from replaystore.store.store import Store, reader_of
from replaystore.store.system.files import disk_errors
from replaystore.store.values import encode_labels

_FROM = "merged_from"
"""The tag that names an episode's source: the store's UUID, the episode's id, and the steps that were copied."""


@dataclass(kw_only=True)
class MergeSummary:
    """What `merge` chose and wrote."""

    episodes: int
    """The episodes that were chosen, whether this call added them or an earlier one."""
    transitions: int
    """The transitions of those episodes."""
    added: int
    """Transitions that this call wrote."""
    dropped_extras: list[str]
    """Extras and added columns that a source has and the target cannot take, and such infos as `info.NAME`."""


def merge(
    sources: Iterable[str | os.PathLike[str] | Store],
    store: str | os.PathLike[str] | Store,
    *,
    where: Where | None = None,
    capacity: int | None = None,
    rename: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> MergeSummary:
    """Copy the episodes that `where` accepts into `store`, creating it if need be, each episode's rows together.

    Tags, seeds, groups, codecs and added columns are kept. An extra and an added column of one name fill each other.
    `rename` gives the store's name for a source's key or dimension. The steps are checked against their checksums
    before any is written. Steps that the store holds from an earlier merge are not copied again, so a merge can be
    repeated after a kill, with a wider filter, or when the sources have grown.
    """
    if isinstance(sources, str | os.PathLike | Store):
        raise InvalidError("sources must be a list of stores or paths.")
    check_where(where)
    check_rename(rename)
    path, progress, renaming = target_of(store), progress or silent, Renaming(rename)
    with contextlib.ExitStack() as stack, disk_errors(path):
        stores = {s.path: s for s in (stack.enter_context(reading(each, progress)) for each in sources)}
        if path in stores:
            raise InvalidError(f"{path} is both a source and the target. Merge into another store.")
        opened = [_Origin(each, renaming) for each in stores.values()]
        renaming.check_used()
        check_fit(where, [s.store.uuid for s in opened], (info for s in opened for info in s.episodes))
        chosen = [(s, info) for s in opened for info in s.episodes if where is None or where(info)]
        if not chosen:
            has_steps = any(map(len, stores.values()))
            raise InvalidError("No episode matches the filter." if has_steps else "There are no episodes.")
        total = sum(info.length - info.first_step for _, info in chosen)
        scratch = stack.enter_context(scratch_folder(path, lambda: progress(0, total, "waiting for another import")))
        wanted, ledger = _plan(path, opened, store.info_defaults if isinstance(store, Store) else None)
        advance = counting(progress, total, "checking")
        for source in opened:
            spans = (Span(info, ledger.start(source, info), info.length) for own, info in chosen if own is source)
            check_steps(source.store, [span for span in spans if span.start < span.stop], advance)
        target = stack.enter_context(_open_target(path, wanted, opened, capacity))
        copier = _Copier(target, wanted.infos, ledger, scratch)
        added = AddedCopier(target, opened)
        advance = counting(progress, total, "steps")
        with keeping_originals(scratch) as originals:
            for source, info in chosen:
                copier.copy(source, info)
                originals.clear()
                advance(info.length - info.first_step)
        _copy_added(added, target, chosen, progress)
        extras = (extra for source in opened for extra in source.spaces.extras.items())
        dropped = list(dict.fromkeys(each[0] for each in extras if not (copier.takes(*each) or added.takes(*each))))
        infos = (name for source in opened for name in source.infos if not source.has_info(name, wanted.infos))
        dropped += [f"info.{name}" for name in dict.fromkeys(infos)]
        for source in opened:
            tell_what_stays_behind(source.store)
    return MergeSummary(episodes=len(chosen), transitions=total, added=copier.added, dropped_extras=dropped)


class _Origin:
    """A source, under the target's names and with its entries in the target's order."""

    def __init__(self, store: Store, renaming: Renaming) -> None:
        check_listing(store)
        self.store, self.name = store, store.uuid.replace("-", "")[:16]
        extras = renaming.space("extra", spaces.Dict(list(extras_of(store).items())))
        self.added: Mapping[str, str] = {str(renaming.key(("extra", own))[1]): own for own in store.added_spaces}
        observation, action = (
            renaming.space("obs", store.observation_space),
            renaming.space("action", store.action_space),
        )
        self.spaces = Spaces(observation, action, dict(extras.spaces))  # type: ignore[attr-defined]
        self.infos: dict[str, Space] = renaming.space("info", reader_of(store).schema.info_spaces).spaces  # type: ignore[attr-defined]
        self.codecs = renaming.keys(codecs_of(store))
        self.block_steps = max(BLOCK_BYTES // step_bytes(store), 1)
        self.tag: Names = {}
        self.episodes, self._branches = store.episodes(), reader_of(store).branches()
        self._renaming = renaming
        self._orders: dict[str, np.ndarray] = {}
        keys, tagged = {text_of(key): key for key in codecs_of(store)}, names_of_store(store)
        own = Dimensions(tagged)
        self._names = {
            renaming.key(key): [renaming.dimension(name) for name in tagged[column]]
            for text, key in keys.items()
            if (column := own.column(text, _is_alone(key, keys.values()))) in tagged
        }

    def name_of(self, info: EpisodeInfo) -> str:
        branch = f"@{self._branches[info.id]}" if info.id in self._branches else ""
        return f"{self.name}:{info.id}{branch}"

    def has_info(self, name: str, wanted: InfoPicker) -> bool:
        return name in self.infos and name in wanted.space.spaces and fits(self.infos[name], wanted.space[name])

    def match(self, dimensions: Dimensions) -> None:
        for key, names in self._names.items():
            column = dimensions.column(text_of(key), _is_alone(key, self.codecs))
            if (order := dimensions.order(column, names, str(self.store.path))) is not None:
                self._orders[text_of(key)] = order
            self.tag[column] = dimensions.known[column]

    def columns(self, info: EpisodeInfo, start: int, stop: int) -> Columns:
        columns = self._renaming.keys(columns_of(self.store, info, start, stop))
        orders = {key: order for key in columns if (order := self._orders.get(text_of(key))) is not None}
        return columns | {key: columns[key].take(order, axis=1) for key, order in orders.items()}


def _copy_added(
    added: AddedCopier, target: Store, chosen: Sequence[tuple[_Origin, EpisodeInfo]], progress: Progress
) -> None:
    """Also for what an earlier merge has copied, which may have been killed before it came to this."""
    givers = {source for source in {source for source, _ in chosen} if added.names_from(source)}
    origins = {source.name_of(info): (source, info) for source, info in chosen if source in givers}
    if not origins:
        return
    advance = counting(progress, len(target), "added columns")
    for info in target.episodes():
        episode, _, stop = str(info.tags.get(_FROM, "")).rpartition(":")
        if episode in origins and stop.isdigit():
            added.copy(*origins[episode], int(stop) - info.length, info)
        advance(info.length - info.first_step)


def _is_alone(key: Key, keys: Iterable[Key]) -> bool:
    return key[0] != "extra" and sum(other[0] == key[0] for other in keys) == 1


class _Ledger:
    """What the target has from earlier merges."""

    def __init__(self, episodes: Iterable[EpisodeInfo]) -> None:
        self._copied: dict[str, int] = {}  # the step up to which each source episode is held
        self._owners: dict[str | int, str] = {}  # the source whose game each group is
        for info in episodes:
            episode, _, stop = str(info.tags.get(_FROM, "")).rpartition(":")
            if stop.isdigit():
                self._copied[episode] = max(self._copied.get(episode, 0), int(stop))
            if info.group is not None:
                self._owners.setdefault(info.group, episode.partition(":")[0])

    def start(self, source: _Origin, info: EpisodeInfo) -> int:
        """The first step that is still to be copied."""
        return max(self._copied.get(source.name_of(info), 0), info.first_step)

    def add(self, source: _Origin, info: EpisodeInfo) -> None:
        self._copied[source.name_of(info)] = info.length

    def group(self, source: _Origin, group: str | int | None) -> str | int | None:
        is_taken = group is not None and self._owners.setdefault(group, source.name) != source.name
        return f"{source.name}-{group}" if is_taken else group


def _plan(path: Path, sources: Sequence[_Origin], info_defaults: Mapping[str, Any] | None) -> tuple[Spaces, _Ledger]:
    """The target's spaces and what it holds. Refuses sources that do not fit it, and writes nothing."""
    if is_vacant(path):  # where the spaces were inferred, one source may have seen more actions than another
        every = [source.spaces for source in sources]
        added = {name for source in sources for name in source.added}  # stay so, even if another source has an extra
        names = dict.fromkeys(name for own in every for name in own.extras if name not in added)
        extras = {name: widest([own.extras[name] for own in every if name in own.extras]) for name in names}
        wanted = Spaces(widest([own.observation for own in every]), widest([own.action for own in every]), extras)
        wanted = replace(wanted, infos=_common_infos(sources))
        ledger, dimensions = _Ledger(()), Dimensions({})
    else:
        with Store(path, readonly=True) as target:
            infos = InfoPicker(target.info_spaces, info_defaults)
            wanted = Spaces(target.observation_space, target.action_space, target.extra_spaces, infos)
            ledger, dimensions = _Ledger(reader_of(target).iter_episodes()), Dimensions(names_of_store(target))
    for source in sources:
        own = source.spaces
        if not (fits(own.observation, wanted.observation) and fits(own.action, wanted.action)):
            advice = "`replaystore import` casts a store to other spaces."
            if renaming := advice_to_rename(_shapes(own), _shapes(wanted)):
                advice = f"{renaming} If shapes or dtypes differ too, use `replaystore import`, which also casts."
            raise InvalidError(
                f"{source.store.path} has the spaces {own.observation} and {own.action}, but the merge has "
                f"{wanted.observation} and {wanted.action}. {advice}"
            )
        for keys, _ in space_leaves(wanted.infos.space):
            if not source.has_info(str(keys[0]), wanted.infos):
                required_default(wanted.infos, keys, source.store.path)
        source.match(dimensions)
    return wanted, ledger


def _common_infos(sources: Sequence[_Origin]) -> InfoPicker:
    """Those that every source has in one shape and type."""
    names = [name for name in sources[0].infos if all(name in source.infos for source in sources)]
    wanted = InfoPicker({name: widest([source.infos[name] for source in sources]) for name in names})
    return InfoPicker({name: wanted.space[name] for name in names if all(s.has_info(name, wanted) for s in sources)})


def _shapes(of: Spaces) -> Shapes:
    roles = {"obs": of.observation, "action": of.action}
    return {(role, *path): leaf.shape for role, space in roles.items() for path, leaf in space_leaves(space)}


def _open_target(path: Path, wanted: Spaces, sources: Sequence[_Origin], capacity: int | None) -> Store:
    if not is_vacant(path):
        return Store(path, capacity=capacity)
    infos = wanted.infos.space.spaces
    codecs = codecs_for((source.codecs for source in sources), wanted.observation, wanted.action, wanted.extras, infos)
    return Store(
        path, wanted.observation, wanted.action, capacity=capacity, extras=wanted.extras, infos=infos, codecs=codecs
    )


class _Copier:
    def __init__(self, target: Store, infos: InfoPicker, ledger: _Ledger, scratch: Path) -> None:
        self.added = 0
        self._target, self._ledger, self._scratch = target, ledger, scratch
        self._spaces = Spaces(target.observation_space, target.action_space, target.extra_spaces, infos)

    def takes(self, name: str, space: Space) -> bool:
        return name in self._spaces.extras and fits(space, self._spaces.extras[name])

    def copy(self, source: _Origin, info: EpisodeInfo) -> None:
        start = self._ledger.start(source, info)
        if start >= info.length:
            return
        tags = {**info.tags, _FROM: f"{source.name_of(info)}:{info.length}"}
        if TAG in tags and source.tag:
            tags[TAG] = source.tag
        labels = encode_labels(tags, None if start else info.seed, self._ledger.group(source, info.group))
        heading = Heading(info.length - start, facts_of(info)["ending"], info.has_final_observation, labels)
        append_episodes(self._target, [heading], self._arrays(source, info, start - info.first_step))
        self._ledger.add(source, info)
        self.added += info.length - start

    def _arrays(self, source: _Origin, info: EpisodeInfo, first: int) -> Arrays:
        columns = self._columns(source, info, first)
        length = len(columns[REWARD])

        def leaves(role: str, space: Space) -> list[np.ndarray]:
            return [columns[role, *path] for path, _ in space_leaves(space)]

        extras: list[np.ndarray] = []
        for name, space in self._spaces.extras.items():
            has = name in source.spaces.extras and self.takes(name, source.spaces.extras[name])
            for path, leaf in space_leaves(space):
                missing = np.broadcast_to(filler(dtype_of(leaf)), (length, *(leaf.shape or ())))
                extras.append(columns[extra_column(name, path)] if has else missing)
        observations, actions = leaves("obs", self._spaces.observation), leaves("action", self._spaces.action)
        picker = self._spaces.infos
        infos = [
            columns["info", *keys]
            if source.has_info(str(keys[0]), picker)
            else np.repeat(required_default(picker, keys, source.store.path)[None], length + 1, axis=0)
            for keys, _ in space_leaves(picker.space)
        ]
        finals, final_infos = ([leaf[-1:] for leaf in each] for each in (observations, infos))
        return Arrays(observations, finals, actions, columns[REWARD], extras, infos, final_infos)

    def _columns(self, source: _Origin, info: EpisodeInfo, first: int) -> Columns:
        from replaystore.store.writing.whole_episodes import (
            scratch_array,  # Numba, which a converted input does without
        )

        last, rows = info.length - info.first_step, source.block_steps
        if last - first <= rows:
            return source.columns(info, first, last)
        whole: Columns = {}
        for start in range(first, last, rows):
            for key, column in source.columns(info, start, min(start + rows, last)).items():
                if key not in whole:
                    shape = (last - first + (key[0] in ("obs", "info")), *column.shape[1:])
                    whole[key] = scratch_array(self._scratch, shape, column.dtype)
                whole[key][start - first : start - first + len(column)] = column
        return whole
