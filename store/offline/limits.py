"""How large and how deep an offline file may be. docs/offline.md states the same figures."""

from replaystore.store.errors import InvalidError

MiB = 1 << 20
GiB = 1 << 30

MAX_VALUE_BYTES = 256 * MiB
"""What has to be held whole: a line of text, a packed column, one step, a compressed chunk, a metadata file."""

MAX_DEPTH = 32
"""Levels of nesting in a value, a space or a tree of groups."""

MAX_COLUMNS = 100_000
MAX_ARCHIVE_DEPTH = 3
MAX_ARCHIVE_MEMBERS = 1_000_000

BLOCK_BYTES = 8 * MiB
"""Not a limit: about how much is decoded at a time."""


def max_unpacked_bytes(archive_bytes: int) -> int:
    return max(GiB, 500 * archive_bytes)


def check_value_size(size: int, what: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise InvalidError(f"{what} is over the limit of {MAX_VALUE_BYTES // MiB} MiB")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def check_declared_size(declared: int, on_disk: int) -> None:
    """HDF5, Parquet and Zarr can declare terabytes of fill values in a few bytes."""
    if declared > max(4 * GiB, 2000 * on_disk):
        raise InvalidError(
            f"it declares {declared:,} bytes of data in {on_disk:,}, "
            "over the limit of 4 GiB or 2,000 times its own size"
        )
