"""Finding the store behind what the user named: a store, a run folder or an offline file."""

import logging
from collections.abc import Iterable
from pathlib import Path

from replaystore.store import Store
from replaystore.store.errors import InvalidError, NotFoundError, UnknownKeyError
from replaystore.store.format.paths import is_backup, is_run, is_store, near_miss, restore_advice, store_of_run
from replaystore.store.hints import did_you_mean
from replaystore.tools.terminal.printing import progress


def open_for_reading(source: str, snapshot: str | None = None) -> Store:
    """Never writes to `source`. An offline file is converted into the cache, once."""
    if path := store_path(source):
        store = Store(path, readonly=True)
    elif is_run(Path(source).expanduser()):
        store = _first_input(Path(source).expanduser())
    else:
        from replaystore.store.offline import open_input

        with progress(f"Reading {source}") as update:
            store = open_input(source, progress=update)
    if snapshot is None:
        return store
    with store:
        return store.snapshot(known_name(snapshot, store.snapshots(), "snapshot"))


def open_for_editing(source: str) -> Store:
    return Store(editable_path(source))


def editable_path(source: str) -> Path:
    """Never an offline file's copy in the cache, which others read as the file itself."""
    if path := store_path(source):
        return path
    if is_run(Path(source).expanduser()):
        raise NotFoundError(f"The run in {source} learns from its input alone, and has no store of its own to change.")
    if not (path := Path(source).expanduser()).exists():
        raise NotFoundError(f"{source} does not exist. Give the path of a store or a run folder.{near_miss(path)}")
    raise NotFoundError(f"{source} is not a store or a run folder. To change an offline file's data, import it first.")


def store_path(source: str) -> Path | None:
    if not source.strip():  # as an unset shell variable gives; it would mean the working folder
        raise InvalidError("The path is empty. Give a store, a run folder or an offline file.")
    path = Path(source).expanduser()
    if is_run(path):
        return store_of_run(path)
    if found := next(filter(is_store, (path, path / "store")), None):
        return found
    if is_backup(path):
        raise InvalidError(restore_advice(path))
    # The offline reader would take a folder of stores for one data set, and copy them all into the cache.
    if inside := _stores_in(path, "*/") or _stores_in(path, "*/*/"):
        raise InvalidError(f"{source} is a folder of stores or runs. Name one of them: {_some(inside, 5)}.")
    return None


def _stores_in(path: Path, pattern: str) -> list[str]:
    return sorted(str(each) for each in path.glob(pattern) if is_run(each) or is_store(each)) if path.is_dir() else []


def _first_input(folder: Path) -> Store:
    """A run without a store stands for its first input."""
    from replaystore.trainers.run.feeds.offline_inputs import first_input

    name, store = first_input(folder)
    logging.getLogger("replaystore").info("The run in %s has no store of its own. This is its input %s.", folder, name)
    return store


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def known_name(name: str, names: Iterable[str], kind: str) -> str:
    """`name`, or a refusal that offers the nearest of `names`."""
    names = list(names)
    if name in names:
        return name
    choices = f"There are: {_some(names, 30)}." if names else "There are none."
    raise UnknownKeyError(f"There is no {kind} {name!r}.{did_you_mean(name, names)} {choices}")
