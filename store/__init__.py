"""Every byte on disk: stores, writers and episodes."""

from replaystore.store.episodes import Episode, EpisodeInfo
from replaystore.store.errors import (
    BusyError,
    DamagedError,
    DiskError,
    EmptyError,
    InvalidError,
    MissingExtraError,
    NotFoundError,
    ReadOnlyError,
    ReplayStoreError,
    StateError,
    UnknownKeyError,
)
from replaystore.store.record import Record
from replaystore.store.store import Store

__all__ = [
    "BusyError",
    "DamagedError",
    "DiskError",
    "EmptyError",
    "Episode",
    "EpisodeInfo",
    "InvalidError",
    "MissingExtraError",
    "NotFoundError",
    "ReadOnlyError",
    "Record",
    "ReplayStoreError",
    "StateError",
    "Store",
    "UnknownKeyError",
]
