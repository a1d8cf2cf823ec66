"""The thread that makes a writer's commits safe against power loss every few seconds."""

import contextlib
import logging
import queue
import threading
import time

from replaystore.store.errors import ReplayStoreError
from replaystore.store.format.layout import LIVE
from replaystore.store.log import folding
from replaystore.store.writing.committer import Committer

SYNC_SECONDS = 3.0
_REST_SECONDS = 0.25  # between the early syncs that unlink evicted chunks; with none, a fast writer is a third slower


class BackgroundSync:
    def __init__(self, committer: Committer) -> None:
        self._committer, self._woken_at = committer, 0.0
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe to use from `__del__`
        self._thread = threading.Thread(target=self._sync_periodically, name="replaystore-sync", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        """Sync early, as evicted chunks are waiting to be unlinked, or a journal is filling."""
        if time.monotonic() > self._woken_at + _REST_SECONDS:
            self._woken_at = time.monotonic()
            self._wake.put(None)

    def end(self) -> None:
        """For when the committer has stopped. Unless it is closing, the thread makes the last sync.

        That is waited for, as the caller may go on to delete or copy the folder, or exit. The wait has a limit, since
        the collector may have dropped the store under a lock that the sync needs.
        """
        self._wake.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(None if self._committer.closing else SYNC_SECONDS)

    def _has_new_values(self) -> bool:
        try:
            return bool(folding.unfolded(self._committer.log))
        except (ReplayStoreError, OSError):
            return True  # so that the sync tells what is wrong

    def _sync_periodically(self) -> None:
        committer, log = self._committer, self._committer.log
        synced, complaint = -1, ""
        while True:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=SYNC_SECONDS)
            if committer.closing:
                return
            last = committer.stopped  # its store was dropped unclosed, so nobody else will sync
            if synced != (sequence := log.live.words[LIVE.CURRENT]) or self._has_new_values():
                try:
                    committer.sync()
                    synced, complaint = sequence, ""
                except ReplayStoreError as error:
                    if str(error) != complaint and not committer.stopped and log.is_in_place():
                        logging.getLogger("replaystore").warning("the periodic sync failed: %s", error)
                    complaint = str(error)
            if last:
                return
