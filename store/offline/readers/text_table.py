"""CSV and its kin, one step a row."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from replaystore.store.errors import InvalidError
from replaystore.store.offline.checking import make_steps
from replaystore.store.offline.limits import MAX_VALUE_BYTES, MiB
from replaystore.store.offline.naming import Naming, find_naming, text_of
from replaystore.store.offline.options import ImportOptions
from replaystore.store.offline.parts import guarded, salvaging, span
from replaystore.store.offline.protocol import LOST, Columns, Key, Part, Record, Steps, Stream
from replaystore.store.offline.readers.lines import blocks, check_is_text, open_text
from replaystore.store.offline.values import irregular

_SEPARATORS = ",;\t| "
_MAX_TITLE_LINES = 50
_MAX_LINES_IN_A_CELL = 1000
_LABELS = ("episode", "agent", "policy")
_NUMBER = re.compile(r" *[-+]?[\d.]+([eE][-+]?\d+)? *")
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "t": "1", "f": "0", "y": "1", "n": "0"}
_WORDS |= dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), "nan")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    cells: list[str]
    naming: Naming


def read(paths: Mapping[Path, Path], options: ImportOptions) -> Iterator[Stream]:
    together: dict[Path, list[Path]] = {}
    for path, folder in paths.items():
        together.setdefault(folder, []).append(path)
    for files in together.values():
        yield Stream("csv", files[0], partial(_parts, files, options), separate_files=True, untyped=True)


def has_header(path: Path, options: ImportOptions) -> bool:
    try:
        with open_text(path) as file:
            header = _find_header(file, options)
    except InvalidError:
        return False
    return header.separator != " "  # prose that mentions an observation and an action is no table


def _find_header(file: TextIO, options: ImportOptions) -> _Header:
    """The first line that names an observation and an action, under the separator that finds the most roles."""
    widest, problem = 0, "it is empty"
    for number in range(1, _MAX_TITLE_LINES + 1):
        line = file.readline(4 * MiB)
        check_is_text(line)
        found = []
        for separator in _SEPARATORS if line.strip() else "":
            cells = _split(line, separator)
            try:
                found.append(_Header(number, separator, cells, find_naming(map(_key, cells), options.mapping)))
            except InvalidError as error:
                if len(cells) > widest and (separator != " " or not widest):
                    widest, problem = len(cells), str(error)
        if not found:
            continue
        best = max(found, key=lambda header: sum(key[0] != "extra" for key in header.naming.sources))
        if _is_over_data(file, best):
            _check_unique(best)
            return best
        if len(best.cells) > widest:
            widest = len(best.cells)
            problem = f"the row under the header on line {number} has no numbers. If it holds units, delete it"
    raise InvalidError(problem)


def _is_over_data(file: TextIO, header: _Header) -> bool:
    """A title such as "Observations, actions and rewards" reads like a header, but no numbers follow it."""
    position = file.tell()
    following = next((line for line in iter(lambda: file.readline(4 * MiB), "") if line.strip(_SEPARATORS + "\n")), "0")
    file.seek(position)
    return any(re.fullmatch(r"[\[( ]*[-+]?[.,]?\d.*", cell) for cell in _split(following, header.separator))


def _check_unique(header: _Header) -> None:
    used = [name for names in header.naming.sources.values() for name in names]
    names = [_key(cell) for cell in header.cells]
    if len(set(names)) < len(names):
        for name in (name for name in used if names.count(name) > 1):
            raise InvalidError(f"line {header.line} has two columns named {text_of(name)!r}")


def _split(line: str, separator: str) -> list[str]:
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line.strip("\n ")], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:
        return []


def _key(cell: str) -> Key:
    return tuple(cell.split("/"))


def _parts(files: Sequence[Path], options: ImportOptions) -> Iterator[Part]:
    for path in files:
        yield from guarded(path, partial(_file_parts, path, options))


def _file_parts(path: Path, options: ImportOptions) -> Iterator[Part]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_VALUE_BYTES))
    with open_text(path) as file:
        header = _find_header(file, options)
        extra_lines = 0
        for number, text in blocks(file, header.line + 1):
            first = number + extra_lines
            quotes = text.count('"')
            for _ in range(_MAX_LINES_IN_A_CELL):  # the block must not end inside a quoted cell
                if quotes % 2 == 0 or not (line := file.readline(MiB)):
                    break
                text, quotes, extra_lines = text + line, quotes + line.count('"'), extra_lines + line.count("\n")
            yield Part(partial(_load, path, header, first, text), len(text))


def _load(path: Path, header: _Header, first_number: int, text: str) -> Iterable[Record]:
    try:
        steps = _steps(path, header, _regular_columns(header, text))
    except ValueError:
        return _row_by_row(path, header, first_number, text)
    steps.place = f"{path}, {span('line', first_number, first_number + text.count(chr(10), 0, -1))}"
    return [steps]


def _regular_columns(header: _Header, text: str) -> list[np.ndarray]:
    """Parses numbers in C, several times faster. Raises ValueError unless all lines are unquoted and like the first."""
    lines = text.strip("\n").split("\n")
    first = dict(zip(map(_key, header.cells), lines[0].split(header.separator), strict=True))
    labels = header.naming.of(*_LABELS)
    kinds = [
        float if name not in labels and _NUMBER.fullmatch(first[name]) else object for name in map(_key, header.cells)
    ]
    if float not in kinds or header.separator == " " or '"' in text:
        raise ValueError("only the csv module reads these lines")
    table = np.loadtxt(lines, [("", kind) for kind in kinds], comments=None, delimiter=header.separator, ndmin=1)
    return [table[name] for name in table.dtype.names or ()]


def _row_by_row(path: Path, header: _Header, first_number: int, text: str) -> Iterator[Record]:
    lines = text.split("\n") if '"' not in text else [line + "\n" for line in text.split("\n")]
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    rows, numbers, heading = [], [], header.cells[0]
    for row in reader:
        first = row[0].strip("\ufeff ") if row else ""
        if not first and not "".join(row).strip():
            continue
        if first.startswith("#") and len(row) < len(header.cells):
            continue
        if first == heading and [cell.strip("\ufeff ") for cell in row] == header.cells:  # files joined with `cat`
            continue
        rows.append(row)
        numbers.append(first_number + reader.line_num - 1)
    if rows:
        yield from salvaging(
            lambda start, stop: [_steps(path, header, _columns(header, rows[start:stop]))],
            0,
            len(rows),
            lambda start, stop: f"{path}, {span('line', numbers[start], numbers[stop - 1])}",
        )


def _columns(header: _Header, rows: Sequence[list[str]]) -> list[tuple[str, ...]]:
    width = max(index for index, cell in enumerate(header.cells) if cell) + 1
    for row in rows:
        if len(row) != width and (len(row) < width or "".join(row[len(header.cells) :]).strip()):
            raise InvalidError(f"the row has {len(row)} cells, but the header on line {header.line} has {width}")
    return list(zip(*rows, strict=False))


def _steps(path: Path, header: _Header, table: Sequence[Any]) -> Steps:
    """Each column of `table` holds its cells as text, or as numbers already."""
    cells, length = dict(zip(map(_key, header.cells), table, strict=False)), len(table[0])
    roles = {name: key[0] for key, names in header.naming.sources.items() for name in names}
    blank = np.ones(length, bool)  # in every column of next_obs

    def column(name: Key) -> np.ndarray:
        if roles[name] in _LABELS:
            return _labels(cells[name], text_of(name) if roles[name] == "episode" else None)
        try:
            numbers, missing = _numbers(cells[name], header.separator)
        except InvalidError as error:
            if roles[name] in ("extra", "t"):
                return irregular(length)
            raise InvalidError(f"{text_of(name)} {error}") from None
        if roles[name] == "next_obs":
            blank[~missing] = False
        elif roles[name] != "extra" and missing.any():
            raise InvalidError(f"{text_of(name)} has no value")
        return numbers

    named = header.naming.apply(column)
    columns: Columns = named
    if blank.all():
        columns = {key: values for key, values in columns.items() if key[0] != "next_obs"}
    elif blank.any():
        columns[LOST] = blank
        for values in (values for key, values in columns.items() if key[0] == "next_obs"):
            values[blank] = values[~blank][0]
    return make_steps(path, columns, components=named.components)


def _labels(cells: Sequence[str], required: str | None) -> np.ndarray:
    """3 and 3.0 are one label. Long ids never pass through a float."""
    texts = {cell: re.sub(r"^(-?\d+)[.,]0*$", r"\1", cell.strip()) for cell in set(cells)}
    if required and "" in texts.values():
        raise InvalidError(f"{required} has no value")
    if max(map(len, texts)) > 256:
        raise InvalidError("an episode, agent or policy has a name of over 256 characters")
    return np.array([texts[cell] for cell in cells])


def _numbers(cells: Sequence[str], separator: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which cells have none."""
    try:
        return np.array(cells, np.float64), np.zeros(len(cells), bool)
    except ValueError:
        values = {cell: _value(cell, separator) for cell in set(cells)}
    commas = [cell for cell, value in values.items() if "," in cell and isinstance(value, float)]
    if commas and any("." in cell for cell in values) and len(cells) > 1:
        raise InvalidError(f"has both decimal points and commas, as in {commas[0]!r}")
    shapes = {np.shape(value) for value in values.values() if value is not None} or {()}
    if len(shapes) > 1:
        raise InvalidError("has lists of different lengths")
    filler = np.full(shapes.pop(), np.nan)
    numbers = np.array([filler if values[cell] is None else values[cell] for cell in cells], np.float64)
    return numbers, np.array([values[cell] is None for cell in cells])


def _value(cell: str, separator: str) -> float | np.ndarray | None:
    text = cell.strip().replace("\u2212", "-")
    word = _WORDS.get(text.casefold())
    if word is not None:
        return None if word == "nan" else float(word)
    try:
        if re.fullmatch(r"\([\d.,]*\d\)", text) and text.count(",") + text.count(".") < 2:
            raise InvalidError(f"is {text[:40]!r}, which may be a negative number or a list. Write a minus, or [ ]")
        if text[0] in "[(":
            return _list(text)
        if separator == "," and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            raise InvalidError(f"is {text!r}, where the comma may mark decimals or thousands. Write it with a point")
        return float(text.replace(",", "."))
    except InvalidError:
        raise
    except ValueError:
        raise InvalidError(f"is {text[:40]!r}, which is not a plain number") from None


def _list(text: str) -> np.ndarray:
    """A vector in one cell, as Python or NumPy prints it: [1.0, 2.5] or [1.  2.5]."""
    if "..." in text:
        raise InvalidError("is an array that NumPy shortened with '...' when it was printed, so values are lost")
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text).replace("(", "[").replace(")", "]")
    words = re.findall(r"[^\s,\[\]]+", text)
    numbers = np.array([_WORDS.get(word.casefold(), word) for word in words], np.float64)
    outline = re.sub(r"(?<=[0\]])\s*(?=[0\[])", ",", re.sub(r"[^\s\[\]]+", "0", text.replace(",", " ")))
    return numbers.reshape(np.shape(json.loads(outline)))
