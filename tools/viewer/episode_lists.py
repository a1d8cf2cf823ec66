"""A store's episodes, filtered and sorted as an address asks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from replaystore.store import EpisodeInfo, Store
from replaystore.store.reading.listing import Listing
from replaystore.store.store import reader_of
from replaystore.tools.analysis.filter_language import Filter, parse_field, unseen_tags
from replaystore.tools.analysis.selecting import sort_episodes
from replaystore.tools.viewer.labels import written
from replaystore.tools.viewer.memo import Memo


class EpisodeOrder(NamedTuple):
    where: str | None
    sort: str
    descending: bool


@dataclass
class Listed:
    """The episodes that match, in order, and how many there are in all."""

    episodes: list[EpisodeInfo]
    total: int
    warnings: list[str]

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array([episode.id for episode in self.episodes], np.int64)

    def place_of(self, id: int) -> int | None:
        return next(iter(np.flatnonzero(self.ids == id).tolist()), None)


def matching(episodes: list[EpisodeInfo], where: str | None) -> tuple[list[EpisodeInfo], list[str]]:
    """Those that match, and warnings about the filter."""
    if where is None:
        return episodes, []
    accepts = Filter(where)
    warnings = [f"No episode has the tag {written(name)}." for name in unseen_tags(accepts, episodes)]
    return list(filter(accepts, episodes)), warnings


class EpisodeLists:
    """`memo` holds all that is worked out from the episodes, so that an edit can clear it."""

    def __init__(self, store: Store) -> None:
        self._listing, self.memo = Listing(reader_of(store), store.live_writers), Memo()

    def all(self) -> list[EpisodeInfo]:
        return self._listing.episodes()

    def listed(self, order: EpisodeOrder) -> Listed:
        def compute() -> Listed:
            episodes = self.all()
            matched, warnings = matching(episodes, order.where)
            if order.sort == "id":
                matched = matched[::-1] if order.descending else matched
            else:
                matched = sort_episodes(matched, order.sort, order.descending)
                if matched and parse_field(order.sort)(matched[0]) is None:
                    warnings.append(f"None of these episodes has {written(order.sort)}, so they are in order of id.")
            return Listed(matched, len(episodes), warnings)

        return self.memo.get(order, compute)

    def neighbours(self, id: int, order: EpisodeOrder) -> dict[str, int | None]:
        """An episode that has left the list, as by getting a tag, has the neighbours that it would have there."""
        listed = self.listed(order)
        ids, place = listed.ids, listed.place_of(id)
        if place is None:
            everything = self.listed(order._replace(where=None))
            ids = everything.ids[np.isin(everything.ids, ids) | (everything.ids == id)]
        at = np.flatnonzero(ids == id).tolist()
        return {
            "previous": int(ids[at[0] - 1]) if at and at[0] > 0 else None,
            "next": int(ids[at[0] + 1]) if at and at[0] + 1 < len(ids) else None,
            "place": None if place is None else place + 1,
            "matched": len(listed.ids),
        }
