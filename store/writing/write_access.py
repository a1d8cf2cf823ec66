"""What an open store holds for writing: the right to write, and an Appender from the first write until it closes."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from replaystore.store.errors import DiskError, ReadOnlyError, ReplayStoreError, StateError
from replaystore.store.infos import InfoPicker
from replaystore.store.log import opening, syncing
from replaystore.store.log.handle import Log
from replaystore.store.sidecars import priority_sets
from replaystore.store.system.files import FULL

if TYPE_CHECKING:  # it imports Numba, which a reader may never need
    from replaystore.store.writing.appender import Appender

_every_access: "weakref.WeakSet[WriteAccess]" = weakref.WeakSet()


class WriteAccess:
    """Shared by a Store and its writers. Once all of them are dropped, their open episodes count as interrupted."""

    def __init__(self, log: Log, infos: InfoPicker) -> None:
        self.log, self.infos = log, infos
        self._appender: Appender | None = None
        self._joining = threading.Lock()
        _every_access.add(self)

    def _running(self) -> "Appender | None":
        return None if self._appender is None or self._appender.stopped else self._appender

    def writable(self) -> Log:
        """The log, once it is clear that this process may change the store's files."""
        log = self.log
        if log.closed:
            raise StateError(f"the store {log.root} is closed; open it again")
        if log.readonly:
            way = "a snapshot never changes, so use its store" if log.snapshot else "open it without readonly=True"
            raise ReadOnlyError(f"{log.root} is open read-only; {way}")
        if not log.attached:  # a forked child holds none of its parent's locks
            with self._joining:
                if not log.attached:
                    opening.attach(log)
        log.check_in_place()
        return log

    def appender(self) -> "Appender":
        if (appender := self._running()) is None:
            from replaystore.store.writing.appender import Appender

            log = self.writable()
            with self._joining:
                appender = self._appender = self._running() or Appender(log)
        return appender

    def without_writers(self, check: Callable[[], None], work: Callable[[], None]) -> None:
        """Unless `check` raises, interrupt this process's open episodes, and have its writers wait for `work`."""
        with self._joining:
            check()
            if appender := self._running():
                appender.stop()
            work()

    def sync(self) -> None:
        log = self.writable()
        priority_sets.sync_all(log.control)
        if appender := self._running():
            appender.sync()
        else:
            log.sync_lock.run(lambda: syncing.sync(log))
            log.view()  # unmaps what was unlinked
        log.times.renew(asked=True)

    def close(self) -> None:
        log = self.log
        log.commit_lock.check_not_interrupted()
        log.times.leave_to_closing()
        try:
            if appender := self._running():
                appender.stop()
            if log.attached and log.is_in_place():
                syncing.sync_and_leave(log)
            for dependent in list(log.dependents):
                dependent.close()
        except DiskError as error:
            if error.errno not in FULL:  # with no room for Zarr's metadata, the steps are safe all the same
                raise
        finally:
            log.close()

    def __del__(self) -> None:
        if appender := self._running():
            appender.stop(dropped=True)


@atexit.register
def _close_all() -> None:
    for access in list(_every_access):
        with contextlib.suppress(ReplayStoreError, OSError):
            access.close()
