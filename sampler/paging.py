"""Sampling from a store that doesn't fit in memory.

Readahead warms a store that fits faster than anything else does, but for one that doesn't it reads a hundred pages
for each that is wanted. Asking for a batch's pages beforehand avoids that, and lets the disk fetch them side by side.
On pages that are cached it costs twenty times the gather, so it is done only while batches do read from disk.
"""

import mmap
import os
import resource

import numpy as np

from replaystore.store.mapping import will_need
from replaystore.store.view import View

MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_WATCHED_ROWS = 1 << 18  # smaller stores aren't worth a system call a batch


class Pager:
    def __init__(self, row_bytes: int) -> None:
        self.is_cold = False
        self._row_bytes = row_bytes
        self._bytes_read = 0

    def before(self, view: View) -> int | None:
        watched = (view.state.head - view.state.tail) * self._row_bytes > _WATCHED_ROWS * 256
        return resource.getrusage(_THREAD).ru_inblock if watched else None

    def after(self, view: View, blocks: int) -> None:
        """A container may allow less than the machine has. Having read more than the whole store shows that too."""
        read = 512 * (resource.getrusage(_THREAD).ru_inblock - blocks)
        self._bytes_read += read
        size = (view.state.head - view.state.tail) * self._row_bytes
        self.is_cold = read > 0 and (size > MEMORY_BYTES // 2 or self._bytes_read > size)

    def hint(self, view: View, slot: int, rows: np.ndarray) -> None:
        """Start reading these rows, and the one after each."""
        array, rows = view.chunks.arrays[slot], np.unique(rows)
        rows, asked = rows[(rows >= view.state.tail) & (rows < view.state.head)], 0
        for chunk, offset in zip((rows >> array.shift).tolist(), (rows % array.chunk_rows).tolist(), strict=True):
            start = view.chunks.mapped(slot, chunk)[0].address + offset * array.width
            size = min(2, array.chunk_rows - offset) * array.width
            if (last_page := (start + size - 1) // mmap.PAGESIZE) != asked:
                will_need(start, size)
                asked = last_page
