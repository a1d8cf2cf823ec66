"""File operations that are whole or absent after a kill or a power cut."""

import contextlib
import errno
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from replaystore.store.errors import DiskError, ReadOnlyError, ReplayStoreError

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def disk_errors(path: Path | str) -> Iterator[None]:
    """Turn the operating system's refusals into the library's."""
    try:
        yield
    except ReplayStoreError:
        raise
    except OSError as error:
        where = error.filename or path
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            advice = "change its permissions, or open the store with readonly=True"
            raise ReadOnlyError(error.errno, f"{where}: {error.strerror}; {advice}") from error
        advice = "; nothing committed is lost, so free some space and try again" if error.errno in FULL else ""
        raise DiskError(error.errno, f"{where}: {error.strerror}{advice}") from error


@contextlib.contextmanager
def opened(path: Path | str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    remaining = memoryview(data)
    while remaining:  # pwrite may write short
        written = os.pwrite(descriptor, remaining, offset)
        remaining, offset = remaining[written:], offset + written


def flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync stops at the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def sync_file(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        flush(descriptor)


sync_folder = sync_file


@contextlib.contextmanager
def replacing(path: Path, temporary: Path | None = None) -> Iterator[int]:
    """Fill a new file under another name, then give it this one. The caller keeps other writers of `path` out."""
    temporary = temporary or path.with_name(f".{path.name}.new")
    try:
        with opened(temporary, os.O_RDWR | os.O_CREAT | os.O_TRUNC) as descriptor:
            yield descriptor
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()  # a failed fallocate keeps the space that it got
        raise


def write_atomically(path: Path, data: bytes, temporary: Path | None = None) -> None:
    """Replace a file's content, durably."""
    with disk_errors(path):
        with replacing(path, temporary) as descriptor:
            write_at(descriptor, data, 0)
            flush(descriptor)
        sync_folder(path.parent)


def reserve(descriptor: int, size: int) -> None:
    """Give an empty file real blocks of zeros. Writing a hole through a mapping is a SIGBUS when the disk is full."""
    if sys.platform == "darwin":
        for offset in range(0, size, 1 << 20):
            write_at(descriptor, bytes(min(1 << 20, size - offset)), offset)
    else:
        os.posix_fallocate(descriptor, 0, size)


def fill_holes(path: Path) -> None:
    """Copying tools turn runs of zeros into holes. macOS's file system copies on write, so nothing would help there."""
    if sys.platform != "darwin":
        with opened(path, os.O_RDWR) as descriptor:
            os.posix_fallocate(descriptor, 0, os.fstat(descriptor).st_size)


def folder_bytes(folder: Path) -> int:
    """The space that the files below a folder take. They may come and go meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += whole_blocks(os.stat(os.path.join(parent, name)).st_size)
    return total


def whole_blocks(size: int) -> int:
    return -(-size // 4096) * 4096
