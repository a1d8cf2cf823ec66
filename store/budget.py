"""How far the tail must move to keep a store under `max_bytes`."""

import contextlib
from pathlib import Path

from replaystore.store import snapshots
from replaystore.store.chunks import chunk_path
from replaystore.store.errors import InvalidError
from replaystore.store.files import folder_bytes, whole_blocks
from replaystore.store.layout import State
from replaystore.store.log import Log
from replaystore.store.metadata import derived_arrays
from replaystore.store.schema import Array, Schema
from replaystore.store.syncing import unneeded_chunks

FRAME_CHECKS = 64  # frames are checked against max_bytes each time that they have taken this part of it
_RECORD_BYTES = 1 << 19  # the commit records and the Zarr metadata


def check_max_bytes(schema: Schema, max_bytes: int) -> None:
    """Space is freed a chunk at a time, so the cap must leave room for a few chunks of every array."""
    least = _RECORD_BYTES + 3 * sum(whole_blocks(array.chunk_bytes) + 4096 for array in schema.arrays)
    if max_bytes < least:
        raise InvalidError(f"max_bytes must be at least {least:,} for this store's chunks, not {max_bytes:,}")


def _size(root: Path, array: Array, chunk: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        return whole_blocks(chunk_path(root, array, chunk).stat().st_size)
    return 0


def excess_bytes(log: Log, state: State, ends: State, frame_bytes: int) -> int:
    """By how much the store would pass its cap once it reaches `ends`. What only snapshots hold doesn't count."""
    margin = state.max_bytes // FRAME_CHECKS if log.schema.compressed else 0
    total, kept = folder_bytes(log.root) + frame_bytes + margin, snapshots.states(log.control)
    for array in log.schema.arrays + derived_arrays(log.root):
        coming = array.chunks(array.span(state)[1], array.span(ends)[1])
        total += sum(whole_blocks(array.chunk_bytes) for chunk in coming if not _size(log.root, array, chunk))
        if kept:
            pinned = set(unneeded_chunks(log.root, array, state, [])) - set(
                unneeded_chunks(log.root, array, state, kept)
            )
            total -= sum(_size(log.root, array, chunk) for chunk in pinned)
    return total - state.max_bytes


def tail_that_frees(log: Log, state: State, wanted: int) -> int:
    """The lowest tail at which chunks of `wanted` bytes are unlinked. For episodes and notes it is an estimate."""
    ends = []
    for array in log.schema.arrays + derived_arrays(log.root):
        tail, head = array.span(state)
        for chunk in range(tail >> array.shift, head >> array.shift):
            rows = -((tail - (chunk + 1 << array.shift)) * (state.head - state.tail) // (head - tail))
            ends.append((state.tail + rows, _size(log.root, array, chunk)))
    for tail, size in sorted(ends):
        wanted -= size
        if wanted <= 0 and tail > state.tail:
            return tail
    raise InvalidError(
        f"that doesn't fit in max_bytes={state.max_bytes:,} beside the store's priority sets and newest chunks; "
        "give it a larger max_bytes with resize()"
    )
