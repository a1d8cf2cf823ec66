"""Finds what a source holds. A format is told from the content, never from the name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from replaystore.store.errors import InvalidError, NotFoundError
from replaystore.store.format.paths import is_backup, near_miss, restore_advice, store_of
from replaystore.store.offline.decoding.archives import Unpacker
from replaystore.store.offline.decoding.json_files import natural
from replaystore.store.offline.decoding.litter import is_litter, visible_children
from replaystore.store.offline.discovery import foreign
from replaystore.store.offline.formats.definition import Candidate
from replaystore.store.offline.formats.demos import is_notes, notes_beside
from replaystore.store.offline.formats.minari import dataset_around, minari_folder
from replaystore.store.offline.formats.registry import FORMATS
from replaystore.store.offline.import_options import ImportOptions
from replaystore.store.offline.limits import MAX_ARCHIVE_DEPTH, MAX_DEPTH
from replaystore.store.offline.stream import Damage
from replaystore.store.store import Store


@dataclass(frozen=True)
class Input:
    kind: str
    """The name of its format."""
    path: Path
    """A file, or the folder of a dataset."""
    archive: "Input | None" = None
    """The archive of which this is all the content."""

    @property
    def name(self) -> str:
        return (self.archive if self.archive and self.kind == "arrays" else self).path.name

    @property
    def folder(self) -> Path:
        """Where the file belongs: compressing each of a folder's files doesn't part them."""
        return self.archive.folder if self.archive else self.path.parent

    def files(self) -> Iterator[Path]:
        yield from _files_under(self.path, 0) if self.path.is_dir() else [self.path]
        if self.kind == "hdf5" and (beside := notes_beside(self.path)):
            yield beside


class ImportSource:
    def __init__(self, source: str | os.PathLike[str], options: ImportOptions, exclude: Path | None = None) -> None:
        self.name = os.fspath(source)
        self.damage: list[Damage] = []
        self.passed_over: list[str] = []
        self.foreign: str | None = None
        """Why the first file in a format that we know and don't read was passed over."""
        self._options = options
        self._exclude = exclude
        self._unpacked: dict[str, str] = {}
        self._scratch: Path | None = None
        self.inputs = self._find(_locate(self.name))

    def unpack(self, scratch: Path) -> None:
        """Replace each archive among the inputs by what it holds."""
        self._scratch = scratch
        self.inputs = [inner for found in self.inputs for inner in self._opened(found, scratch, None, 1)]

    def shown(self, text: str) -> str:
        """With paths in the scratch folder spelled as members of their archive."""
        if self._scratch is None:
            return text
        return re.sub(re.escape(str(self._scratch)) + r"/\d+", lambda m: self._unpacked.get(m[0], m[0]), text)

    def _opened(self, found: Input, scratch: Path, unpacker: Unpacker | None, depth: int) -> Iterator[Input]:
        if FORMATS[found.kind].read is not None:
            yield found
            return
        if depth > MAX_ARCHIVE_DEPTH:
            raise InvalidError(f"{found.path}: archives lie inside each other more than {MAX_ARCHIVE_DEPTH} deep.")
        folder = scratch / str(len(self._unpacked))
        self._unpacked[str(folder)] = self.shown(str(found.path))
        unpacker = unpacker or Unpacker(found.path)
        unpacker.unpack(found.kind, found.path, folder)
        self.damage += unpacker.damage
        unpacker.damage = []
        members = visible_children(folder)
        is_one_file = len(members) == 1 and members[0].is_file() and members[0].suffix != ".npy"
        if found.kind == "zip" and members and (root := _root_of_arrays(folder)):
            yield Input("arrays", root, found if root == folder else None)
            return
        for inner in self._find(members if is_one_file and len(self.inputs) == 1 else [folder]):
            member = replace(inner, archive=found) if is_one_file else inner
            yield from self._opened(member, scratch, unpacker, depth + 1)

    def _find(self, paths: list[Path]) -> list[Input]:
        if len(paths) == 1 and paths[0].is_file() and not dataset_around(paths[0]):
            return [Input(self._kind(paths[0], alone=True) or "text", paths[0])]
        return list(dict.fromkeys(found for path in paths for found in self._walk(dataset_around(path) or path, 0)))

    def _walk(self, path: Path, depth: int) -> Iterator[Input]:
        if path == self._exclude or depth > MAX_DEPTH:
            return
        if not path.is_dir():
            if path.is_file() and (kind := self._kind(path, alone=False)):
                yield Input(kind, path)
            elif not is_notes(path):
                self.passed_over.append(path.name)
        elif dataset := _dataset(path):
            yield from [dataset] if dataset.path != self._exclude else []
        elif is_backup(path):
            self.passed_over.append(path.name)
            self.foreign = self.foreign or restore_advice(path)
        else:
            for child in visible_children(path):
                if not (child.is_symlink() and path.resolve().is_relative_to(child.resolve())):
                    yield from self._walk(child, depth + 1)

    def _kind(self, path: Path, alone: bool) -> str | None:
        """A file named alone is read as what it comes nearest to, so that the reader can say what is wrong."""
        with open(path, "rb") as opened:
            head = opened.read(1 << 16)
        if reason := foreign.refusal(path, head):
            if alone:
                raise InvalidError(reason)
            self.foreign = self.foreign or reason
            return None
        file = Candidate(path, head, alone, self._options)
        for format in FORMATS.values():
            if head.startswith(format.magic):
                return format.name if alone or format.has_steps(file) else None
        if not alone and foreign.is_log_or_description(path, head):
            return None
        for format in FORMATS.values():
            if format.recognises(file) or path.suffix.lower() in format.suffixes:
                return format.name
        is_utf_16 = head[:2] in (b"\xff\xfe", b"\xfe\xff") or not any(head[1:64:2]) or not any(head[:64:2])
        if alone and b"\0" in head[:256] and not is_utf_16 and path.suffix.lower() not in (".csv", ".tsv", ".json"):
            raise InvalidError(f"{path} is in no format that can be imported. Save its arrays with numpy.savez.")
        return None


def target_of(store: str | os.PathLike[str] | Store) -> Path:
    """Where an import or a merge writes, whether or not there is a store yet."""
    path = store.path if isinstance(store, Store) else Path(store).expanduser().resolve()
    return store_of(path) or path


def _locate(name: str) -> list[Path]:
    expanded = os.path.expanduser(name)
    if name and os.path.exists(expanded):
        return [Path(expanded).resolve()]
    given = os.path.dirname(re.split(r"[*?[]", expanded)[0]) or "."  # the folder before the first wildcard
    if matches := [m for m in glob.glob(expanded, recursive=True) if not is_litter(os.path.relpath(m, given))]:
        return [Path(match).resolve() for match in sorted(matches, key=natural)]
    if name and _dataset(minari_folder() / name):
        return [(minari_folder() / name).resolve()]
    raise NotFoundError(
        f"{name!r} is no file or folder, matches none as a pattern, and is no Minari id under {minari_folder()}."
        + near_miss(Path(expanded))
    )


def _dataset(folder: Path) -> Input | None:
    return next((Input(name, path) for name, format in FORMATS.items() if (path := format.dataset_in(folder))), None)


def _root_of_arrays(folder: Path) -> Path | None:
    """Of an unpacked npz, whose keys may be paths. None if the archive holds anything else."""
    if any(file.suffix != ".npy" for file in _files_under(folder, 0)):
        return None
    while len(children := visible_children(folder)) == 1 and children[0].is_dir():
        folder = children[0]
    return folder


def _files_under(folder: Path, depth: int) -> Iterable[Path]:
    for path in sorted(path for path in folder.iterdir() if not is_litter(path.name)):
        if path.is_file():
            yield path
        elif path.is_dir() and depth < MAX_DEPTH and not path.name.startswith("."):
            yield from _files_under(path, depth + 1)
