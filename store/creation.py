"""Creating a store: it is built under another name and renamed, so it is whole or absent."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from replaystore.store.control import create_records
from replaystore.store.errors import BusyError, InvalidError
from replaystore.store.files import disk_errors, sync_folder
from replaystore.store.layout import State
from replaystore.store.locks import FileLock
from replaystore.store.metadata import CONTROL, create_group
from replaystore.store.schema import Schema

TIMEOUT = 60.0


def is_vacant(root: Path) -> bool:
    return not root.exists() or (root.is_dir() and not any(root.iterdir()))


def create(root: Path, schema: Schema, state: State) -> None:
    """Returns once something is at `root`, whoever put it there. Racing creators queue on the unfinished folder."""
    draft = root.with_name(f".{root.name}.new")
    with disk_errors(root):
        while is_vacant(root):
            root.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):  # `exist_ok` would look again, and it may be renamed by then
                draft.mkdir()
            lock = FileLock(draft, create=False)
            try:
                if not lock.acquire(TIMEOUT):
                    raise BusyError(f"another process has been creating {root} for {TIMEOUT:g} s; it may be stopped")
                if lock.is_current() and is_vacant(root):
                    _build(draft, root, schema, state)
            except FileNotFoundError:
                if not root.parent.is_dir():
                    raise
            finally:
                lock.close()
        with contextlib.suppress(OSError):
            draft.rmdir()


def _build(draft: Path, root: Path, schema: Schema, state: State) -> None:
    try:
        for leftover in draft.iterdir():  # of a creator that was killed
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        create_group(draft, schema, state)
        for name in ("open.lock", "presence.lock", "commit.lock", "commit.gate", "sync.lock", "sync.gate"):
            (draft / CONTROL / name).touch()
        create_records(draft / CONTROL, state)
        sync_folder(draft / CONTROL)
        if root.exists():  # an empty folder, which may have been made private or shared on purpose
            shutil.copymode(root, draft)
        os.rename(draft, root)
    except BaseException as error:
        shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EXDEV):
            raise InvalidError(f"{root} is a mount point; put the store in a folder inside it") from None
        raise
    sync_folder(root.parent)
