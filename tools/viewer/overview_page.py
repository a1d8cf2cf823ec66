"""What the overview draws. Each count comes with the filter that finds just those episodes."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from replaystore.store import EpisodeInfo, Store
from replaystore.tools.analysis.filter_language import ENDINGS
from replaystore.tools.analysis.selecting import filter_of_ids
from replaystore.tools.analysis.series import default_window, histogram, running_mean, thin
from replaystore.tools.analysis.store_summary import describe_store, finished
from replaystore.tools.viewer.episode_lists import matching
from replaystore.tools.viewer.labels import LONGEST_SPELLED_VALUE, has_tag, tag_field, tag_filter, value_label, written

MOST_POINTS = 2000
TAGS_A_PAGE = 40
MOST_TAG_VALUES = 60


class Zoom(NamedTuple):
    """Bounds on episodes' ids and on their returns."""

    first: float = -math.inf
    last: float = math.inf
    low: float = -math.inf
    high: float = math.inf


class Overview:
    """The costly part is done once, so that a zoom or another page of tags is quick."""

    def __init__(self, store: Store, episodes: list[EpisodeInfo], where: str | None) -> None:
        matched, warnings = matching(episodes, where)
        compared = finished(matched)
        self._matched, self._tags = matched, _tag_holders(matched)
        self._ids, self._returns = _ids_and_returns(matched)
        self._compared_ids, returns = _ids_and_returns(compared)
        self._window = default_window(len(returns))
        self._mean = running_mean(returns, self._window)
        self._tag_pages: dict[int, list[dict[str, Any]]] = {}
        lengths = np.array([episode.length for episode in compared], np.float64)
        endings: Counter[str] = Counter(episode.ending for episode in matched)
        self._summary = {
            "store": _store_facts(store) | {"episodes": len(episodes)},
            "warnings": warnings,
            "episodes": len(matched),
            "transitions": sum(episode.length - episode.first_step for episode in matched),
            "endings": {ending: endings[ending] for ending in ENDINGS if endings[ending]},
            "not_finite": int((~np.isfinite(self._returns)).sum()),
            "compared": {
                "episodes": len(compared),
                "where": None if len(compared) == len(matched) else "ending in [terminated, truncated]",
            },
            "returns": _spread(returns) | histogram(returns),
            "lengths": _spread(lengths) | histogram(lengths),
            "extremes": _extremes(matched, compared, returns, lengths),
        }

    def answer(self, zoom: Zoom, tag_page: int) -> dict[str, Any]:
        pages = max(1, math.ceil(len(self._tags) / TAGS_A_PAGE))
        page = min(max(tag_page, 1), pages)
        if page not in self._tag_pages:
            shown = self._tags[(page - 1) * TAGS_A_PAGE : page * TAGS_A_PAGE]
            self._tag_pages[page] = [_tag_row(name, holders) for name, holders in shown]
        tags = {"rows": self._tag_pages[page], "page": page, "pages": pages}
        return self._summary | {"timeline": self._timeline(zoom), "tags": tags}

    def _timeline(self, zoom: Zoom) -> dict[str, Any]:
        ids, returns = self._ids, self._returns
        is_inside = (zoom.first <= ids) & (ids <= zoom.last) & (zoom.low <= returns) & (returns <= zoom.high)
        inside = np.flatnonzero(is_inside & np.isfinite(returns))
        # Extremes alone would draw two bands with nothing between, so an even sample goes with them.
        even = inside[:: max(1, math.ceil(len(inside) / MOST_POINTS))]
        kept = np.union1d(inside[thin(returns[inside], MOST_POINTS // 4)], even)
        along = np.flatnonzero((zoom.first <= self._compared_ids) & (self._compared_ids <= zoom.last))
        on_line = along[thin(self._mean[along], MOST_POINTS // 2)]
        return {
            "inside": len(inside),
            "points": [_point(self._matched[index]) for index in kept],
            "mean": {"id": self._compared_ids[on_line], "value": self._mean[on_line], "window": self._window},
        }


def _ids_and_returns(episodes: Sequence[EpisodeInfo]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.array([episode.id for episode in episodes], np.int64)
    return ids, np.array([episode.total_reward for episode in episodes], np.float64)


def _store_facts(store: Store) -> dict[str, Any]:
    facts = describe_store(store, [])
    kept = ("transitions", "num_added", "capacity", "max_bytes", "bytes_on_disk", "raw_bytes", "live_writers")
    return {key: facts[key] for key in (*kept, "priority_sets", "snapshots")} | {
        "path": written(facts["path"]),
        "spaces": [[written(name), column["space"]] for name, column in facts["columns"].items()],
    }


def _spread(values: np.ndarray) -> dict[str, float | None]:
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore", invalid="ignore"):
        return {name: getattr(finite, name)() if len(finite) else None for name in ("min", "mean", "max")}


def _tag_holders(episodes: Sequence[EpisodeInfo]) -> list[tuple[str, list[EpisodeInfo]]]:
    """Each tag's name with the episodes that have it, the commonest first."""
    holders = defaultdict(list)
    for episode in episodes:
        for name in episode.tags:
            holders[name].append(episode)
    return sorted(holders.items(), key=lambda item: -len(item[1]))


def _tag_row(name: str, holders: list[EpisodeInfo]) -> dict[str, Any]:
    """Values are one if a filter finds them equal, as true and 1 are."""
    values = [episode.tags[name] for episode in holders]
    try:
        keys, counts = values, Counter(values)
    except TypeError:
        keys = [(json.dumps(value),) if isinstance(value, list | dict) else value for value in values]
        counts = Counter(keys)
    has_flags = bool in set(map(type, values))

    def chip(key: Any, amount: int) -> dict[str, Any]:
        value = json.loads(key[0]) if isinstance(key, tuple) else key
        label = value_label(value, LONGEST_SPELLED_VALUE)
        if has_flags and key in (0, 1):
            kinds = {type(each) is bool for each in keys if each == key}
            label = " or ".join(value_label(bool(key) if flag else int(key)) for flag in sorted(kinds, reverse=True))
        where = tag_filter(name, value) or filter_of_ids(ids_with()[key])
        return {"label": label, "where": where, "episodes": amount}

    @cache
    def ids_with() -> dict[Any, list[int]]:
        ids = defaultdict(list)
        for episode, key in zip(holders, keys, strict=True):
            ids[key].append(episode.id)
        return ids

    return {
        "name": written(name),
        "values": [chip(key, amount) for key, amount in counts.most_common(MOST_TAG_VALUES)],
        "distinct": len(counts),
        "where": has_tag(name),
        "field": tag_field(name),
    }


def _point(episode: EpisodeInfo) -> dict[str, Any]:
    return {"id": episode.id, "total_reward": episode.total_reward, "length": episode.length, "ending": episode.ending}


def _extremes(
    matched: Sequence[EpisodeInfo], compared: Sequence[EpisodeInfo], returns: np.ndarray, lengths: np.ndarray
) -> list[dict[str, Any]]:
    """Each with the order that it leads, so that Next goes on to the next most extreme."""
    if not matched:
        return []
    found = []
    if not np.isnan(returns).all():
        found.append(("lowest return", compared[int(np.nanargmin(returns))], "return", "ascending"))
        found.append(("highest return", compared[int(np.nanargmax(returns))], "return", "descending"))
    found.append(("shortest", compared[int(lengths.argmin())], "length", "ascending"))
    found.append(("longest", compared[int(lengths.argmax())], "length", "descending"))
    found.append(("newest", matched[-1], "id", "descending"))
    return [{"why": why, "sort": sort, "order": order, **_point(episode)} for why, episode, sort, order in found]
