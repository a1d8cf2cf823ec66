"""Episodes that are likely bad, each kind with the filter that names them.

An episode is held against the others of its store, so that what is usual there is no finding: a gripper that is always
at a limit, a goal picture that never changes within an episode.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from replaystore.store import EpisodeInfo
from replaystore.tools.analysis.episode_measures import NOWHERE, Measures
from replaystore.tools.analysis.selecting import filter_of_ids
from replaystore.tools.analysis.store_summary import finished

TITLES = {
    "not_finite": "NaN or infinity",
    "duplicate": "Duplicates",
    "frozen_camera": "Frozen camera",
    "no_motion": "No motion",
    "saturated": "Saturated actions",
    "too_short": "Very short",
    "too_long": "Very long",
    "time_limit": "Terminated at a time limit",
}
LEAST_STEPS = 5  # to judge motion, a camera or actions by
LEAST_UNLIKELY_REPEAT = 30  # steps of whole numbers; in a small world, shorter episodes repeat by chance
STILL = 0.03  # of a channel's usual range
SATURATED, HABITUAL = 0.8, 0.3  # shares of an episode's steps
LEAST_FREEZE, FREEZE_SHARE, FREEZE_RATIO = 8, 0.1, 4
LEAST_LENGTHS, LENGTH_RATIO, MOST_EXTREME_SHARE = 5, 3, 0.1
LEAST_AT_LIMIT, SHORTEST_LIMIT = 3, 10


class Finding(NamedTuple):
    kind: str
    ids: np.ndarray
    message: str
    columns: Sequence[str] = ()
    t: int | None = None  # where to look, in the first of `ids`
    where: str | None = None  # if there is a plainer filter than a list of the ids


def find(episodes: Sequence[EpisodeInfo], measures: Measures) -> list[Finding]:
    """Among `episodes`, by the records that `measures` has of them."""
    records = measures.records
    whole = records[records["first_step"] == 0]
    long_enough = whole[whole["length"] >= LEAST_STEPS]
    with np.errstate(all="ignore"):
        is_idle = _is_idle(long_enough)
        return [
            *_not_finite(records, measures),
            *_duplicates(whole, measures),
            *_frozen_cameras(long_enough[~is_idle], measures),
            *_no_motion(long_enough[is_idle]),
            *_saturated(long_enough, measures),
            *_extreme_lengths(episodes),
            *time_limit(episodes),
        ]


def report(findings: Sequence[Finding], within: str | None = None) -> dict[str, Any]:
    """As `stats --json` and the page give them. `within` is the filter that chose the episodes which were looked at."""
    entries = []
    for finding in findings:
        where = finding.where and (f"({within}) and {finding.where}" if within else finding.where)
        about = {"kind": finding.kind, "columns": list(finding.columns), "message": finding.message}
        entries.append(about | _filters(finding.ids, where) | {"episode_id": int(finding.ids[0]), "t": finding.t})
    return {"findings": entries, "suspects": _filters(suspects(findings))}


def ids_of(findings: Sequence[Finding], *kinds: str) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *(each.ids for each in findings if each.kind in kinds)]))


def suspects(findings: Sequence[Finding]) -> np.ndarray:
    """The episodes to leave out. Those at a time limit are often the best, and only their flag is wrong."""
    return ids_of(findings, *TITLES.keys() - {"time_limit"})


def _filters(ids: np.ndarray, where: str | None = None) -> dict[str, Any]:
    where = where or filter_of_ids(ids.tolist())
    return {"episodes": len(ids), "where": where, "keep": where and f"not ({where})"}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _not_finite(records: np.ndarray, measures: Measures) -> Iterator[Finding]:
    is_faulty = records["not_finite"] != NOWHERE
    for place, column in enumerate(measures.floats):
        if column.role in ("info", "extras") and 2 * is_faulty[:, place].sum() > len(records):
            is_faulty[:, place] = False  # there, NaN stands for a missing value
    if (found := is_faulty.any(1)).any():
        names = [column.name for column, faulty in zip(measures.floats, is_faulty.any(0), strict=True) if faulty]
        t = int(records["not_finite"][found][0][is_faulty[found][0]].min())
        yield Finding("not_finite", records["id"][found], f"Some values of {_some(names)} are not finite.", names, t)


def _duplicates(records: np.ndarray, measures: Measures) -> Iterator[Finding]:
    if not measures.cameras:
        records = records[records["fractional"] | (records["length"] >= LEAST_UNLIKELY_REPEAT)]
    _, firsts, kinds = np.unique(records["digest"], return_index=True, return_inverse=True)
    originals = records["id"][firsts[kinds]]
    if (is_copy := originals != records["id"]).any():
        ids = records["id"][is_copy]
        example = f"{ids[0]} repeats {originals[is_copy][0]}"
        message = f"The same observations and actions as an earlier episode, which is not counted: {example}."
        yield Finding("duplicate", ids, message)


def _frozen_cameras(records: np.ndarray, measures: Measures) -> Iterator[Finding]:
    for place, camera in enumerate(measures.cameras if len(records) else ()):
        is_still, steps = records["still"][:, place], records["frozen_for"][:, place]
        if is_still.all() and ("goal" in camera.name.lower() or np.ptp(records["first_frame"][:, place])):
            continue  # a goal or a map: one picture for each episode
        usual = 0 if is_still.all() else np.quantile(steps[~is_still], 0.5, method="lower")
        least = np.maximum(max(LEAST_FREEZE, FREEZE_RATIO * (usual + 1)), FREEZE_SHARE * records["length"])
        if (found := (is_still & (records["length"] > 2 * usual)) | (steps >= least)).any():
            t, message = int(records["frozen_from"][found, place][0]), f"{camera.name} shows one picture"
            message += " from start to end." if is_still[found].all() else f" for up to {steps[found].max():,} steps."
            yield Finding("frozen_camera", records["id"][found], message, [camera.name], t)


def _is_idle(records: np.ndarray) -> np.ndarray:
    if not len(records):
        return np.zeros(0, bool)
    ranges = np.nan_to_num(records["obs_high"] - records["obs_low"], nan=np.inf, neginf=np.inf)
    usual = np.quantile(ranges, 0.75, axis=0, method="higher")
    if not (moves := usual > 0).any():  # in most episodes nothing does
        return ~ranges.any(1) & ranges.any()
    channels, moving = moves.sum(), (ranges[:, moves] > STILL * usual[moves]).sum(1)
    is_idle = moving <= (channels >= 6)  # one of many may be a clock
    return is_idle & ~ranges[:, ~moves].any(1)


def _no_motion(records: np.ndarray) -> Iterator[Finding]:
    if len(records):
        message = f"The observation varies by under {STILL:.0%} of what it does in other episodes."
        yield Finding("no_motion", records["id"], message)


def _saturated(records: np.ndarray, measures: Measures) -> Iterator[Finding]:
    if not len(records) or not measures.controls:
        return
    lows, highs = records["action_low"], records["action_high"]
    # An imported space has no bounds, so there the furthest that any episode goes is taken for the limit.
    low, high = np.where(np.isfinite(measures.limits), measures.limits, [lows.min(0), highs.max(0)])
    steps = records["at_low"] * (lows == low) + records["at_high"] * (highs == high)
    shares = steps / records["length"][:, None]
    is_stuck = (shares >= SATURATED) & (np.quantile(shares, 0.5, axis=0, method="lower") < HABITUAL)
    if (found := is_stuck.any(1)).any():
        stuck = [control for control, stuck in zip(measures.controls, is_stuck.any(0), strict=True) if stuck]
        names = _some([column.name + column.subscript(dimension) for column, dimension in stuck])
        message = f"At a limit for {SATURATED:.0%} of the steps or more, unlike in other episodes: {names}."
        yield Finding("saturated", records["id"][found], message, list(dict.fromkeys(c.name for c, _ in stuck)))


def _extreme_lengths(episodes: Sequence[EpisodeInfo]) -> Iterator[Finding]:
    """Past Tukey's far fences on a log scale, and few: many short episodes are a stage of learning."""
    compared = finished([episode for episode in episodes if episode.ending != "open"])
    if len(compared) < LEAST_LENGTHS:
        return
    endings = " or ".join(f"ending == {ending}" for ending in sorted({episode.ending for episode in compared}))
    ids, lengths = np.array([(episode.id, episode.length) for episode in compared]).T
    low, median, high = np.quantile(lengths, [0.25, 0.5, 0.75], method="nearest")
    reach = (high / low) ** 3
    sides = {
        "too_short": (lengths <= min(low / reach, median / LENGTH_RATIO), "<=", np.max, "or fewer"),
        "too_long": (lengths >= max(high * reach, median * LENGTH_RATIO), ">=", np.min, "or more"),
    }
    for kind, (found, sign, mildest, beyond) in sides.items():
        if 0 < found.sum() <= max(3, MOST_EXTREME_SHARE * len(compared)) and median >= LEAST_STEPS:
            edge = int(mildest(lengths[found]))
            message = f"A length of {edge:,} {beyond}, where the median is {median:,}."
            where = f"length {sign} {edge} and " + (f"({endings})" if " or " in endings else endings)
            yield Finding(kind, np.sort(ids[found]), message, where=where)


def time_limit(episodes: Sequence[EpisodeInfo]) -> Iterator[Finding]:
    """Terminations that pile up at a length which no episode passes."""
    terminated = [episode for episode in episodes if episode.ending == "terminated"]
    if len(terminated) < LEAST_AT_LIMIT:
        return
    ends = Counter(map(attrgetter("length"), terminated))
    others = [each for each in episodes if each.ending != "terminated"] if len(terminated) < len(episodes) else []
    limit = max([*ends, *map(attrgetter("length"), others)])
    truncations = sum(episode.length == limit and episode.ending == "truncated" for episode in others)
    chance = max((amount for length, amount in ends.items() if 0.8 * limit <= length < limit), default=0)
    if limit >= SHORTEST_LIMIT and ends[limit] >= max(LEAST_AT_LIMIT, 4 * chance + 1, truncations / 10):
        ids = np.sort([each.id for each in terminated if each.length == limit])
        share = "All" if ends[limit] == ends.total() else f"{ends[limit]:,} of"
        message = (
            f"{share} {ends.total():,} terminations fall at length {limit}, which no episode passes. If that is a "
            "time limit, they should be truncations, or a learner will not bootstrap there."
        )
        yield Finding("time_limit", ids, message, where=f"length == {limit} and ending == terminated")
