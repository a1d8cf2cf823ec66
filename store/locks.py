"""Locks between processes. The kernel frees a `flock` when its holder dies, so a dead process blocks no one."""

import fcntl
import os
import threading
import time
import weakref
from pathlib import Path

from replaystore.store.errors import BusyError

_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
_every_lock: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
_opening = threading.RLock()


class FileLock:
    """A lock on a file that is never mapped, since a mapping would keep the lock alive.

    A forked child doesn't inherit it. It doesn't keep threads apart: `Mutex` does.
    """

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self._flags = os.O_RDONLY | (os.O_CREAT if create else 0)
        self._descriptor: int | None = None

    def try_acquire(self, *, shared: bool = False) -> bool:
        descriptor = self._descriptor
        if descriptor is None:
            with _opening:
                descriptor = self._descriptor = os.open(self.path, self._flags, 0o666)
                _every_lock.add(self)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if shared else _EXCLUSIVE)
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

    A waiter holds a gate, which `wait_turn` passes through. That stops a busy holder from starving the others.
    """

    GATE_SECONDS = 0.05

    def __init__(self, path: Path, timeout: float, holder: memoryview) -> None:
        """`holder` is one shared word, in which whoever takes the lock leaves its pid."""
        self._file = FileLock(path)
        self._gate = FileLock(path.with_suffix(".gate"))
        self._threads = threading.Lock()
        self.timeout = timeout
        self._holder = holder
        self._pid = os.getpid()

    def acquire(self, *, wait_turn: bool = False) -> None:
        if not self._threads.acquire(True, self.timeout):
            raise self._busy()
        try:
            if wait_turn or not self._file.try_acquire():
                self._queue()
            self._holder[0] = self._pid
        except BaseException:
            self.release()
            raise

    def _queue(self) -> None:
        try:
            self._gate.acquire(self.GATE_SECONDS)  # only for fairness, so a stopped waiter can't block anyone
            if not self._file.acquire(self.timeout):
                raise self._busy()
        finally:
            self._gate.release()

    def _busy(self) -> BusyError:
        return BusyError(
            f"process {self._holder[0]} has held {self._file.path} for {self.timeout:g} s; "
            "it may be stopped, so continue it or kill it"
        )

    def release(self) -> None:
        self._file.release()
        self._threads.release()

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()

    def close(self) -> None:
        with self._threads:
            self._file.close()
            self._gate.close()
