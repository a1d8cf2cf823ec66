"""Filters that split episodes at random. Each episode has a lot, a hash, and each part takes a range of lots."""

import hashlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from replaystore.store.episodes import EpisodeInfo, Where, check_fit
from replaystore.store.errors import InvalidError
from replaystore.store.values import real_number, whole_number

_LOTS = 1 << 64


def _lot(episode: EpisodeInfo, seed: int) -> int:
    """The agents of one game see the same things, so they share a lot."""
    name = (seed, episode.id) if episode.group is None else (seed, "group", episode.group)
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest())


@dataclass(frozen=True)
class SplitPart:
    uuid: str
    where: Where | None
    seed: int
    lots: range

    def __call__(self, episode: EpisodeInfo) -> bool:
        return _lot(episode, self.seed) in self.lots and (self.where is None or bool(self.where(episode)))


@check_fit.register
def _is_of_this_store(part: SplitPart, uuids: Collection[str], episodes: Iterable[EpisodeInfo]) -> None:
    if set(uuids) != {part.uuid}:
        raise InvalidError(
            "this where is a part of another store's split, and goes by that store's episode ids, so here it may "
            "pick unrelated episodes; call split_episodes on a sampler of this store"
        )
    check_fit(part.where, uuids, episodes)


def split_filters(
    uuid: str, episodes: Iterable[EpisodeInfo], where: Where | None, fractions: Iterable[float], seed: int
) -> list[SplitPart]:
    """The parts get their fractions of these episodes as nearly as whole numbers allow, and at least one each."""
    if not isinstance(fractions, Iterable) or isinstance(fractions, str | Mapping):
        raise InvalidError(f"fractions must be a list such as [0.9, 0.1], not {fractions!r:.80}")
    shares, seed = [real_number(share, "a fraction", 0, 1) for share in fractions], whole_number(seed, "seed", 0)
    if not math.isclose(sum(shares), 1, abs_tol=1e-6) or not all(shares):
        raise InvalidError(f"fractions must be above 0 and add up to 1, which {shares!r:.80} don't")
    # A part's own lots crowd into a narrow range, which must not decide how it is split again.
    seed += _LOTS * (where.seed // _LOTS + 1) if isinstance(where, SplitPart) else 0
    lots = sorted({_lot(episode, seed) for episode in episodes})
    if len(lots) < len(shares):
        raise InvalidError(f"{len(shares)} parts need an episode or a game each, and the sampler has {len(lots)}")
    counts = [max(math.floor(share * len(lots)), 1) for share in shares]
    while excess := sum(counts) - len(lots):
        candidates = [k for k, count in enumerate(counts) if excess < 0 or count > 1]
        counts[max(candidates, key=lambda k: (counts[k] - shares[k] * len(lots)) * excess)] -= 1 if excess > 0 else -1
    # Later episodes fall by the same cuts, so each is as near to its fraction as the counts allow.
    ends = zip(itertools.accumulate(counts[:-1]), itertools.accumulate(shares), strict=False)
    cuts = [0, *(min(max(int(share * _LOTS), lots[end - 1] + 1), lots[end]) for end, share in ends), _LOTS]
    return [SplitPart(uuid, where, seed, range(start, stop)) for start, stop in itertools.pairwise(cuts)]
