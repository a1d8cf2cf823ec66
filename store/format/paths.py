"""What a path that the user gave stands for: a local folder, a store, or a run that has one."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from replaystore.store.errors import DamagedError, InvalidError
from replaystore.store.format.metadata import CONTROL
from replaystore.store.format.vacancy import is_vacant
from replaystore.store.hints import nearest

RUN_FILE = "run.json"
OWN_STEPS = "sampler"  # in `input`, the one name that is not a path


def local_path(path: Any, label: str) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidError(f"{label} needs the path of a folder, such as 'replay.zarr', not {path!r:.80}")
    if "://" in str(path):  # Zarr's users may expect these to work
        raise InvalidError(f"{path} is a URL, and {label} must be on a local file system; give the path of a folder")
    return Path(path)


def is_store(folder: Path) -> bool:
    """Even a damaged one, which may lack either record."""
    return any((folder / CONTROL / name).is_file() for name in ("durable", "live")) and not is_vacant(folder)


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file()


def is_backup(folder: Path) -> bool:
    return any(folder.glob("manifests/*/manifest.jsonl")) and (folder / "objects").is_dir()


def restore_advice(backup: Path) -> str:
    return f"{backup} is a backup, so restore it first: replaystore restore {shlex.quote(str(backup))} STORE"


def store_of_run(folder: Path) -> Path | None:
    """None for a run that learns from its input alone."""
    try:
        place = json.loads((folder / RUN_FILE).read_bytes())["store"]
        return None if place is None else folder / place
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedError(f"{folder / RUN_FILE} is damaged ({error!r}). Give the store's own path.") from error


def store_of(path: Path) -> Path | None:
    """The store that a path is, or that a run folder writes to."""
    if is_run(path) and not is_store(path):
        try:
            path = (store_of_run(path) or path).resolve()
        except DamagedError:  # another program's run.json, in a folder of offline files
            return None
    return path if is_store(path) else None


def near_miss(path: Path) -> str:
    """A sentence that offers the neighbour which a missing path may be a typo for, or nothing."""
    try:
        close = nearest(path.name, os.listdir(path.parent), cutoff=0.75)
    except (OSError, ValueError):
        return ""
    return f" Did you mean {path.with_name(close)}?" if close else ""
