"""What a reader hands to the shared layer.

    source -> Stream -> Part -> Steps | Damage | Repeats

A stream is a run of steps inside which episodes may interleave and continue; none crosses from one stream to the
next. A part is a few megabytes of a stream, decoded only when it is loaded, so that a resumed import can pass over it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np
from gymnasium import Space

from replaystore.store.errors import DamagedError, InvalidError, MissingExtraError
from replaystore.store.offline.limits import BLOCK_BYTES, check_value_size
from replaystore.store.offline.options import ImportOptions

Key = tuple[str | int, ...]
"""A column's role, then the path to its leaf: ("obs", "camera"), ("extra", "action_logp"). An int indexes a Tuple."""

Columns = dict[Key, np.ndarray]

REWARD: Key = ("reward",)
EPISODE: Key = ("episode",)
AGENT: Key = ("agent",)
POLICY: Key = ("policy",)
T: Key = ("t",)
FIRST: Key = ("first",)
END: Key = ("end",)
"""All the end flags in one column, of the values below."""
LOST: Key = ("lost",)
"""True where a row's next_obs is only filler."""

GOES_ON, TERMINATED, TRUNCATED, DONE = range(4)
"""DONE is an end that the file does not tell from a time limit."""


class Facts(TypedDict, total=False):
    """What a file says about a whole episode."""

    length: int
    tags: dict[str, Any]
    seed: int | None
    group: str | int | None
    ending: str
    has_final_observation: bool


@dataclass(slots=True)
class Steps:
    """Rows in the file's order, checked and made by `make_steps`."""

    file: str
    columns: Columns
    flags: list[str]
    """Which of "terminated", "truncated" and "done" the file has."""
    facts: dict[str, Facts]
    """By the text of the `episode` column."""
    left_out: list[str]
    place: str = ""
    dense: bool = False
    """Whether a line or row of the file holds many steps, so that losing one may cost no other episode a step."""

    def __len__(self) -> int:
        return len(self.columns[END])

    def take(self, rows: slice | np.ndarray) -> "Steps":
        columns = {key: column[rows] for key, column in self.columns.items()}
        return Steps(self.file, columns, self.flags, self.facts, self.left_out, self.place, self.dense)


@dataclass(slots=True)
class Damage:
    """Something could not be read here. The message names the file and the line or row."""

    message: str

    def check(self, options: ImportOptions) -> None:
        if not options.skip_damaged:
            raise DamagedError(f"{self.message}. If only a part is damaged, --skip-damaged imports the sound episodes.")


@dataclass(slots=True)
class Repeats:
    """The reader passed over this many steps, which it knows to be copies of earlier ones."""

    count: int


Record = Steps | Damage | Repeats


@dataclass(slots=True)
class Part:
    load: Callable[[], Iterable[Record]]
    """Called at most once, before the next part is asked for."""
    size: float = 0
    """Its share of the source's bytes, for progress."""


@dataclass
class Stream:
    format: str
    path: Path
    parts: Callable[[], Iterable[Part]]
    """Gives the same parts on every call."""
    observation_space: Space | None = None
    action_space: Space | None = None
    extra_spaces: dict[str, Space] = field(default_factory=dict)
    extra_names: dict[str, str] = field(default_factory=dict)
    """For a column that an export had to rename, the name of its extra."""
    actions_normalized: bool = False
    """The writing tool's default."""
    bounded: bool = False
    """The `episode` column alone separates episodes: only the last row's end flag counts."""
    separate_files: bool = False
    """An episode goes on in another file only where the step index or the next observation shows it."""
    untyped: bool = False
    """The number types mean nothing, so a single column of whole numbers is Discrete."""
    assumed: list[str] = field(default_factory=list)


class Reader(Protocol):
    def __call__(self, paths: Mapping[Path, Path], options: ImportOptions, /) -> Iterable[Stream]:
        """`paths` has the files or datasets in order, each with the folder that it belongs to."""


def make_steps(
    file: Path, columns: Columns, facts: dict[str, Facts] | None = None, left_out: Sequence[str] = ()
) -> Steps:
    """Check a reader's columns and bring them to one form. Raises InvalidError, which does not name the place."""
    left_out = list(left_out)
    for key, column in list(columns.items()):
        is_label = key in (EPISODE, AGENT, POLICY)
        if column.dtype.kind in ("biufU" if is_label else "biuf") and column.ndim and 0 not in column.shape[1:]:
            continue
        if key[0] not in ("extra", "t") and not (len(key) > 1 and column.dtype.kind in "US"):
            raise InvalidError(f"{name_of(key)} must be numbers of one shape, but holds text, null or uneven lists")
        del columns[key]
        if key[0] != "next_obs":
            left_out.append(name_of(key))
    length = _common_length(columns)
    for key in [key for key, column in columns.items() if len(column) != length]:  # such as RLlib's seq_lens
        del columns[key]
        left_out.append(name_of(key))
    flags = {role: _flag(role, columns.pop((role,))) for role in _FLAGS if (role,) in columns}
    columns[END] = _ends(length, **flags)
    if FIRST in columns:
        columns[FIRST] = _flag("first", columns[FIRST])
    for key in columns.keys() & {REWARD, EPISODE, AGENT, POLICY, T}:
        columns[key] = _scalars(name_of(key), columns[key])
    if REWARD in columns and not np.isfinite(columns[REWARD]).all():
        raise InvalidError("a reward is missing, NaN or infinite")
    _make_whole(columns)
    return Steps(str(file), columns, list(flags), facts or {}, left_out)


def name_of(key: Key) -> str:
    return "/".join(map(str, key[1:] if key[0] == "extra" else key))


_FLAGS = ("terminated", "truncated", "done")


def _common_length(columns: Columns) -> int:
    lengths = {key[0]: len(column) for key, column in columns.items()}
    for role in ("obs", "action"):
        if role not in lengths:
            raise InvalidError(f"no {role} column holds numbers; name one with --column {role}=NAME")
    for key, column in columns.items():
        if len(column) != lengths["action"] and key[0] != "extra":
            raise InvalidError(f"{name_of(key)} has {len(column):,} rows, but there are {lengths['action']:,} actions")
    return lengths["action"]


def _scalars(name: str, column: np.ndarray) -> np.ndarray:
    if column.size != len(column):
        raise InvalidError(f"{name} must be one value a step, but has the shape {column.shape[1:]}")
    return column.reshape(-1)


def _flag(name: str, column: np.ndarray) -> np.ndarray:
    column = _scalars(name, column)
    flag = column.astype(bool, copy=False)
    if flag is not column and (flag != column).any():
        raise InvalidError(f"{name} must be true, false, 1 or 0, not {column[flag != column][0]}")
    return flag


def _ends(
    length: int,
    terminated: np.ndarray | None = None,
    truncated: np.ndarray | None = None,
    done: np.ndarray | None = None,
) -> np.ndarray:
    ends = np.zeros(length, np.int8)
    if done is not None:  # beside one of the other flags, it stands for the missing one
        ends[done] = TRUNCATED if terminated is not None else TERMINATED if truncated is not None else DONE
    if truncated is not None:
        ends[truncated] = TRUNCATED
    if terminated is not None:
        ends[terminated] = TERMINATED
    return ends


def _make_whole(columns: Columns) -> None:
    """Labels and step indexes that were stored as floats become integers. A `t` in seconds is only an extra."""
    for key in columns.keys() & {EPISODE, AGENT, POLICY, T}:
        column = columns[key]
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise InvalidError(f"a value of {name_of(key)} is missing or NaN")
        if column.dtype.kind != "f" or (np.abs(column) < 2**53).all():
            if column.dtype.kind == "f" and (column != np.rint(column)).any():
                if key == T:
                    columns["extra", "t"] = columns.pop(T)
            elif key == T or column.dtype.kind == "f":
                columns[key] = column.astype(np.int64, copy=False)


def damage(place: str, error: BaseException) -> Damage:
    """Parsers raise all kinds of errors on bad bytes, so every kind counts as damage, but for a missing extra."""
    if isinstance(error, MissingExtraError):
        raise error
    if isinstance(error, RecursionError):
        reason = "it is nested deeper than the limit"
    elif isinstance(error, KeyError):
        reason = f"{error} is missing"
    else:
        reason = " ".join(str(error).split())[:600].rstrip(".") or type(error).__name__
    return Damage(f"{place}: {reason}")


def guarded(place: object, parts: Callable[[], Iterable[Part]]) -> Iterator[Part]:
    """The parts of one file or episode. If opening it fails, one damaged part stands for the rest of it."""
    try:
        yield from parts()
    except Exception as error:
        found = [damage(str(place), error)]
        yield Part(found.copy)


def salvaging(
    read: Callable[[int, int], Sequence[Record]], start: int, stop: int, place: Callable[[int, int], str]
) -> Iterator[Record]:
    """Read items [start, stop) at once. If that fails, halve the range until the bad items are cornered."""
    ranges, failures, after_damage = [(start, stop)], 0, False
    while ranges:
        first, last = ranges.pop()
        try:
            records = read(first, last)
        except Exception as error:
            found = damage(place(first, last), error)
            failures += 1
            # One bad compressed chunk fails thousands of rows, each slowly.
            if last - first > (1 if failures < 200 else max(1, (stop - start) // 64)):
                middle = (first + last) // 2
                ranges += [(middle, last), (first, middle)]
            elif not after_damage:
                after_damage = True
                yield found
            continue
        for record in records:
            after_damage = False
            if isinstance(record, Steps):
                record.place = place(first, last)
            yield record


def span(unit: str, first: int, last: int) -> str:
    return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"


def sliced(
    place: object, length: int, row_bytes: int, size: float, read: Callable[[int, int], Steps]
) -> Iterator[Part]:
    """The parts of anything whose rows [start, stop) can be read directly. Rows count from 0."""
    check_value_size(row_bytes, "one step")
    rows = max(1, min(BLOCK_BYTES // max(row_bytes, 1), 65_536))

    def part(start: int, stop: int) -> Part:
        return Part(
            lambda: salvaging(lambda a, b: [read(a, b)], start, stop, lambda a, b: f"{place}, {span('row', a, b - 1)}"),
            size * (stop - start) / length,
        )

    return (part(start, min(start + rows, length)) for start in range(0, length, rows))
