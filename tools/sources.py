"""Finding the store behind what the user named: a store, a run folder or an offline file."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from replaystore.store import Store
from replaystore.store.errors import DamagedError, NotFoundError, UnknownError
from replaystore.store.metadata import CONTROL
from replaystore.tools.terminal import progress


def is_run(source: str) -> bool:
    return (Path(source).expanduser() / "run.json").is_file()


def open_for_reading(source: str, snapshot: str | None = None) -> Store:
    """Never writes to `source`. An offline file is converted into the cache, once."""
    if path := _store_path(source):
        store = Store(path, readonly=True)
    else:
        from replaystore.store.offline import open_input

        with progress(f"Reading {source}") as update:
            store = open_input(source, progress=update)
    if snapshot is None:
        return store
    with store:
        return store.snapshot(known_name(snapshot, store.snapshots(), "snapshot"))


def open_for_editing(source: str) -> Store:
    if path := _store_path(source):
        return Store(path)
    if not Path(source).expanduser().exists():
        raise NotFoundError(f"{source} does not exist. Give the path of a store or a run folder.")
    raise NotFoundError(f"{source} is not a store or a run folder. To change an offline file's data, import it first.")


def _store_path(source: str) -> Path | None:
    path = Path(source).expanduser()
    if is_run(source):
        try:
            place = json.loads((path / "run.json").read_bytes())["store"]
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{path / 'run.json'} is damaged ({error}). Give the store's own path.") from error
        if place is None:
            raise NotFoundError(f"The run in {source} learns from files alone and has no store. Name its input.")
        return path / place
    return next((folder for folder in (path, path / "store") if (folder / CONTROL / "durable").is_file()), None)


def known_name(name: str, names: Iterable[str], kind: str) -> str:
    """`name`, or a refusal that offers the nearest of `names`."""
    names = list(names)
    if name in names:
        return name
    close = get_close_matches(name, names, n=1)
    advice = f" Did you mean {close[0]!r}?" if close else ""
    choices = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    raise UnknownError(
        f"There is no {kind} {name!r}.{advice} " + (f"There are: {choices}." if names else "There are none.")
    )
