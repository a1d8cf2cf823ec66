"""Finding the store behind what the user named: a store, a run folder or an offline file."""

import json
import logging
from collections.abc import Iterable
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path

from replaystore.store import Store
from replaystore.store.errors import DamagedError, InvalidError, NotFoundError, UnknownError
from replaystore.store.metadata import CONTROL
from replaystore.tools.terminal import progress

RUN_FILE = "run.json"


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file()


def _is_store(folder: Path) -> bool:
    return (folder / CONTROL / "durable").is_file() or (folder / CONTROL / "live").is_file()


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
    if path := store_path(source):
        return Store(path)
    if is_run(Path(source).expanduser()):
        raise NotFoundError(f"The run in {source} learns from its input alone, and has no store of its own to change.")
    if not Path(source).expanduser().exists():
        raise NotFoundError(f"{source} does not exist. Give the path of a store or a run folder.")
    raise NotFoundError(f"{source} is not a store or a run folder. To change an offline file's data, import it first.")


def store_path(source: str) -> Path | None:
    if not source.strip():  # as an unset shell variable gives; it would mean the working folder
        raise InvalidError("The path is empty. Give a store, a run folder or an offline file.")
    path = Path(source).expanduser()
    if is_run(path):
        try:
            place = json.loads((path / RUN_FILE).read_bytes())["store"]
            return None if place is None else path / place
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"{path / RUN_FILE} is damaged ({error!r}). Give the store's own path.") from error
    if found := next(filter(_is_store, (path, path / "store")), None):
        return found
    # The offline reader would take a folder of stores for one data set, and copy them all into the cache.
    if inside := _stores_in(path, "*/") or _stores_in(path, "*/*/"):
        raise InvalidError(f"{source} is a folder of stores or runs. Name one of them: {_some(inside, 5)}.")
    return None


def _stores_in(path: Path, pattern: str) -> list[str]:
    return sorted(str(each) for each in path.glob(pattern) if is_run(each) or _is_store(each)) if path.is_dir() else []


def _first_input(folder: Path) -> Store:
    """A run without a store stands for its first input, as the run itself reads it."""
    from replaystore.trainers.run.folder import Record
    from replaystore.trainers.run.sources import open_inputs

    record = Record.load(folder)
    name, share = next(iter(record.config.input.items()))
    logging.getLogger("replaystore").info("The run in %s has no store of its own. This is its input %s.", folder, name)
    others = record.config.input.keys() - {name}
    options = {key: value for key, value in record.config.input_config.items() if key not in others}
    config = record.config.model_copy(update={"input": {name: share}, "input_config": options})
    if not config.actions_in_input_normalized:  # the record lists every default, as if the user had typed it
        config.model_fields_set.discard("actions_in_input_normalized")
    return open_inputs(config, (record.observation_space, record.action_space), ExitStack())[name]


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def known_name(name: str, names: Iterable[str], kind: str) -> str:
    """`name`, or a refusal that offers the nearest of `names`."""
    names = list(names)
    if name in names:
        return name
    close = get_close_matches(name, names, n=1)
    advice = f" Did you mean {close[0]!r}?" if close else ""
    choices = f"There are: {_some(names, 30)}." if names else "There are none."
    raise UnknownError(f"There is no {kind} {name!r}.{advice} {choices}")
