"""Locks between processes. The kernel frees a `flock` when its holder dies, so a dead process blocks no one."""

import ctypes
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from replaystore.store.errors import BusyError
from replaystore.store.files import disk_errors

Result = TypeVar("Result")
_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
_every_lock: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
_opening = threading.RLock()
# `fcntl.flock` first runs the audit hooks, such as filelock's, and a KeyboardInterrupt in one of them cancels the call.
_uninterruptible_flock = ctypes.CDLL(None).flock


class FileLock:
    """A lock on a file that is never mapped, since a mapping would keep the lock alive.

    A forked child doesn't inherit it. It doesn't keep threads apart: `Mutex` does.
    """

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._flags = os.O_RDONLY | (os.O_CREAT if create else 0)
        self._descriptor: int | None = None

    def fileno(self) -> int:
        if self._descriptor is None:
            with _opening:
                self._descriptor = os.open(self.path, self._flags, 0o666)
                _every_lock.add(self)
        return self._descriptor

    def try_acquire(self, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(self.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB if shared else _EXCLUSIVE)
        except BlockingIOError:
            return False
        return True

    def acquire(self, timeout: float, *, shared: bool = False) -> bool:
        """Wait for the lock by polling, as `flock` has no timeout. False if the time ran out."""
        deadline, pause = time.monotonic() + timeout, 1e-5
        while not self.try_acquire(shared=shared):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, 2e-3)
        return True

    def is_current(self) -> bool:
        """Whether the path still names the file that was locked."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        """Release the lock and its descriptor. It can be acquired again."""
        self.release()  # at once, even if a child between fork and exec still has the descriptor
        self._forget()

    def _forget(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


def _drop_inherited_locks() -> None:
    for lock in list(_every_lock):
        lock._forget()
    _opening.release()


os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_drop_inherited_locks)


def is_held(path: Path) -> bool:
    """Whether a live process holds this file's lock exclusively."""
    probe = FileLock(path, create=False)
    try:
        return not probe.try_acquire(shared=True)
    except FileNotFoundError:
        return False
    finally:
        probe.close()


class Mutex:
    """Keeps out other processes and other threads. It is never stolen: a wait that runs out names the holder.

    A waiter holds a gate, which every later taker passes through. That stops a busy holder from starving the others.
    Whoever holds `threads` may instead `flock` the descriptor itself, for a moment.
    """

    GATE_SECONDS = 0.05

    def __init__(self, path: Path, timeout: float, holder: memoryview) -> None:
        """`holder` is one shared word, in which whoever takes the lock leaves its pid."""
        self._file = FileLock(path)
        self._gate = FileLock(path.with_suffix(".gate"))
        self.threads = threading.RLock()  # re-entrant, so that a signal handler gets an error and not a deadlock
        self.timeout = timeout
        self._holder = holder
        self._pid = os.getpid()
        self._taken = self._opened = False

    def fileno(self) -> int:
        if not self._opened:
            with self.threads, disk_errors(self._file.path):
                self._gate.fileno()
                self._file.fileno()
                self._opened = True
        return self._file.fileno()

    def run(self, work: Callable[[], Result]) -> Result:
        """Like `with`, but a KeyboardInterrupt finds no instant at which it could leave the lock taken."""
        with self.threads:
            descriptor = self._descriptor_if_free()
            try:
                self._queue()
                return work()
            except BaseException:
                self._gate.release()
                raise
            finally:
                self._taken = False
                _uninterruptible_flock(descriptor, fcntl.LOCK_UN)

    def check_not_interrupted(self) -> None:
        """Refuse a signal handler that runs while its own thread holds the lock."""
        if self._taken and self.threads.acquire(blocking=False):
            taken = self._taken  # another thread may have let go since the first look
            self.threads.release()
            if taken:
                raise BusyError(
                    f"this thread was interrupted while it held {self._file.path}; let that call finish first"
                )

    def _descriptor_if_free(self) -> int:
        if self._taken:
            self.check_not_interrupted()
        return self.fileno()

    def _queue(self) -> None:
        self._taken = True
        try:
            self._gate.acquire(self.GATE_SECONDS)  # only for fairness, so a stopped waiter can't block anyone
            if not self._file.acquire(self.timeout):
                raise self._busy()
        finally:
            self._gate.release()
        self._holder[0] = self._pid

    def _busy(self) -> BusyError:
        return BusyError(
            f"process {self._holder[0]} has held {self._file.path} for {self.timeout:g} s; "
            "it may be stopped, so continue it or kill it"
        )

    def __enter__(self) -> None:
        if not self.threads.acquire(True, self.timeout):
            raise self._busy()
        try:
            self._descriptor_if_free()
        except BaseException:
            self.threads.release()
            raise
        try:
            self._queue()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._taken = False
            self._file.release()
        finally:
            self.threads.release()

    def close(self) -> None:
        with self.threads:
            self._opened = False
            self._file.close()
            self._gate.close()
