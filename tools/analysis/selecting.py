"""Choosing and ordering episodes with the filter language, and writing a filter for episodes already chosen."""

import base64
import json
import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, pairwise

from replaystore.store.episodes import EpisodeInfo
from replaystore.tools.analysis.filter_language import MAX_LISTED, Filter, parse_field, warn_of_unseen_tags

LONGEST_PLAIN_LIST, LONGEST_WRITTEN = 4000, 100_000  # characters; Linux takes 128 KiB in one argument


def select_episodes(text: str | None) -> Callable[[list[EpisodeInfo]], list[EpisodeInfo]]:
    """What an optional --where does to a list. Parsing comes first, so a mistake is refused before any work."""
    if text is None:
        return lambda episodes: episodes
    accepts = Filter(text)

    def select(episodes: list[EpisodeInfo]) -> list[EpisodeInfo]:
        warn_of_unseen_tags(accepts, episodes)
        return list(filter(accepts, episodes))

    return select


def sort_episodes(episodes: Iterable[EpisodeInfo], field: str, descending: bool = False) -> list[EpisodeInfo]:
    """Numbers, then text. Episodes without a value, or with NaN, come last in either direction."""
    read = parse_field(field)
    numbers, words, rest = [], [], []
    for episode in episodes:
        value = read(episode)
        if value is None or value != value:
            rest.append(episode)
        elif isinstance(value, int | float):
            numbers.append((value, episode))
        else:
            words.append((value if isinstance(value, str) else json.dumps(value), episode))
    first = operator.itemgetter(0)
    ordered = sorted(numbers, key=first, reverse=descending) + sorted(words, key=first, reverse=descending)
    return [episode for _, episode in ordered] + rest


def filter_of_ids(ids: Sequence[int]) -> str | None:
    """A filter for just these rising ids that fits in an address and on a command line, or None if none does."""
    if len(ids) > 2 and ids[-1] - ids[0] + 1 == len(ids) <= MAX_LISTED:
        return f"id in [{ids[0]}..{ids[-1]}]"
    items: list[str] = []
    for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
        adjacent = [id for _, id in run]
        items += [f"{adjacent[0]}..{adjacent[-1]}"] if len(adjacent) > 2 else map(str, adjacent)
    text = f"id in [{', '.join(items)}]"
    if len(text) > LONGEST_PLAIN_LIST:
        gaps = " ".join(str(after - before) for before, after in pairwise([0, *ids]))
        text = f'id in packed("{base64.urlsafe_b64encode(zlib.compress(gaps.encode())).decode()}")'
    return text if len(text) <= LONGEST_WRITTEN and len(ids) <= MAX_LISTED else None
