"""Arrays of N rows with the episodes back to back: D4RL's HDF5, d3rlpy 1, and npz."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.store.errors import InvalidError
from replaystore.store.offline.checking import make_steps
from replaystore.store.offline.limits import check_depth
from replaystore.store.offline.metadata import natural
from replaystore.store.offline.naming import find_naming, text_of
from replaystore.store.offline.notes import OURS, read_facts, read_spaces
from replaystore.store.offline.options import ImportOptions
from replaystore.store.offline.parts import sliced
from replaystore.store.offline.protocol import EPISODE, LOST, Columns, Facts, Key, Part, Steps, Stream, T
from replaystore.store.offline.readers import hdf5
from replaystore.store.offline.readers.inflating import inflating

_NOT_PER_STEP = ("metadata", "virtual")
_NOTES = ("spaces", "episode_ends", "episodes", "episode_offsets")

More = Callable[[Columns, int, int], dict[str, Facts]]
"""Adds what a format knows besides to the columns of rows [start, stop), and gives the facts of their episodes."""


def read_hdf5(paths: Mapping[Path, Path], options: ImportOptions) -> Iterator[Stream]:
    (path,) = paths

    def contents(file: Any) -> tuple[dict[Key, Any], dict[str, Any]]:
        notes = hdf5.arrays(hdf5.child(hdf5.child(file, "metadata"), OURS)) if f"metadata/{OURS}" in file else {}
        return hdf5.arrays(file, _NOT_PER_STEP), {str(name[0]): array for name, array in notes.items()}

    def parts() -> Iterator[Part]:
        with hdf5.open_file(path) as file:
            arrays, notes = contents(file)
            arrays = {name: inflating(array) for name, array in arrays.items()}
            yield from _parts(path, arrays, notes, path.stat().st_size, options)

    with hdf5.open_file(path) as file:
        arrays, notes = contents(file)
        details = _details(arrays, notes, options)
    is_d3rlpy = ("episode_terminals",) in arrays
    yield Stream("d3rlpy" if is_d3rlpy else "d4rl", path, parts, untyped=is_d3rlpy, **details)


def read_arrays(paths: Mapping[Path, Path], options: ImportOptions) -> Iterator[Stream]:
    """A folder of .npy files, which is what an npz unpacks to."""
    (folder,) = paths
    files = sorted(folder.rglob("*.npy"), key=natural)

    def contents() -> tuple[dict[Key, Any], dict[str, Any], list[str]]:
        arrays, notes, refused = {}, {}, []
        for file in files:
            name = file.relative_to(folder).with_suffix("").parts
            check_depth(len(name))
            if _holds_objects(file):
                refused.append(text_of(name))
            elif name[:2] == ("metadata", OURS):
                notes[name[-1]] = _map(file)
            elif name[0] not in _NOT_PER_STEP:
                arrays[tuple(int(p[7:]) if p[:7] == "_index_" and p[7:].isdigit() else p for p in name)] = _map(file)
        return arrays, notes, refused

    def parts() -> Iterator[Part]:
        arrays, notes, refused = contents()
        return _parts(folder, arrays, notes, sum(file.stat().st_size for file in files), options, refused)

    arrays, notes, refused = contents()
    try:
        details = _details(arrays, notes, options)
    except InvalidError as error:
        if not refused:
            raise
        raise InvalidError(
            f"these are object arrays, whose pickles are refused: {', '.join(refused)}. Save arrays of numbers, one "
            f"for each key of a dict, as in obs/position. Without them, {error}"
        ) from None
    yield Stream("npz", folder, parts, **details)


def _holds_objects(file: Path) -> bool:
    with open(file, "rb") as opened:
        return b"|O'" in opened.read(4096).partition(b"\n")[0]


def _map(file: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(file, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file.name} is cut off or corrupt ({error})") from error


def _details(arrays: Mapping[Key, Any], notes: Mapping[str, Any], options: ImportOptions) -> dict[str, Any]:
    return {**read_spaces(notes["spaces"][:].tobytes()), "bounded": True} if _are_ours(arrays, notes, options) else {}


def _are_ours(arrays: Mapping[Key, Any], notes: Mapping[str, Any], options: ImportOptions) -> bool:
    """Whether we exported this file, and its rows are still those that our notes describe."""
    length = _length(arrays, options)
    return not options.columns and all(name in notes for name in _NOTES) and notes["episode_ends"][-1] == length


def _length(arrays: Mapping[Key, Any], options: ImportOptions) -> int:
    return arrays[find_naming(_with_rows(arrays), options.mapping).of("action")[0]].shape[0]


def _with_rows(arrays: Mapping[Key, Any]) -> list[Key]:
    return [name for name, array in arrays.items() if array.shape]


def _parts(
    path: Path,
    arrays: Mapping[Key, Any],
    notes: Mapping[str, Any],
    size: int,
    options: ImportOptions,
    left_out: Sequence[str] = (),
) -> Iterator[Part]:
    if not _are_ours(arrays, notes, options):
        return array_parts(path, path, arrays, size, options.mapping, left_out=left_out)
    ends = notes["episode_ends"][:]
    offsets = np.append(0, notes["episode_offsets"][:])

    def more(columns: Columns, start: int, stop: int) -> dict[str, Facts]:
        columns[EPISODE], columns[T], facts = episodes_of_rows(ends, start, stop)
        first, last = columns[EPISODE][[0, -1]]
        lines = notes["episodes"][offsets[first] : offsets[last + 1]].tobytes().splitlines()
        return {name: known | read_facts(line) for (name, known), line in zip(facts.items(), lines, strict=True)}

    return array_parts(path, path, arrays, size, {}, more)


def array_parts(
    path: Path,
    place: object,
    arrays: Mapping[Key, Any],
    size: float,
    mapping: Mapping[str, tuple[str, ...]],
    more: More | None = None,
    left_out: Sequence[str] = (),
) -> Iterator[Part]:
    """The parts of named arrays that can be sliced by row. Observations may have one row more, for the final one."""
    naming = find_naming(_with_rows(arrays), mapping)
    length = arrays[naming.of("action")[0]].shape[0]
    has_final = not naming.of("next_obs") and all(arrays[name].shape[0] == length + 1 for name in naming.of("obs"))
    unusable = []
    for key, names in naming.sources.items():
        for name, rows in ((name, arrays[name].shape[0]) for name in names):
            if key[0] == "extra":
                unusable += (
                    [name] if rows not in (length, length + has_final) or arrays[name].dtype.kind not in "biuf" else []
                )
            elif rows != length + (has_final and key[0] == "obs"):
                raise InvalidError(f"{text_of(name)} has {rows:,} rows, but there are {length:,} actions")
    naming = naming.without(unusable)
    left_out = [*left_out, *map(text_of, unusable)]

    def read(start: int, stop: int) -> Steps:
        columns = naming.apply(lambda name: _rows(arrays[name], start, stop))
        if has_final and stop == length:
            for key, final in naming.apply(lambda name: _rows(arrays[name], start + 1, stop + 1)).items():
                if key[0] == "obs":
                    columns["next_obs", *key[1:]] = final
            columns[LOST] = np.arange(start, stop) < length - 1  # a row after an end begins another episode
        return make_steps(path, columns, more(columns, start, stop) if more else None, left_out, columns.components)

    used = [arrays[name] for names in naming.sources.values() for name in names]
    return sliced(place, length, hdf5.row_bytes(used), size, read)


def episodes_of_rows(ends: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, dict[str, Facts]]:
    """For rows of episodes laid back to back with these exclusive ends: episode numbers, step indexes and lengths."""
    rows = np.arange(start, stop)
    numbers = np.searchsorted(ends, rows, side="right")
    starts = np.where(numbers > 0, ends[numbers - 1], 0)
    lengths = ends[numbers] - starts
    _, first = np.unique(numbers, return_index=True)
    return numbers, rows - starts, {str(numbers[row]): Facts(length=int(lengths[row])) for row in first}


def _rows(array: Any, start: int, stop: int) -> np.ndarray:
    rows = np.asarray(array[start:stop])
    is_text = rows.dtype.kind == "S" or (rows.dtype.kind == "O" and len(rows) and isinstance(rows.flat[0], bytes))
    return np.array([hdf5.text(value)[:256] for value in rows.flat]).reshape(rows.shape) if is_text else rows
