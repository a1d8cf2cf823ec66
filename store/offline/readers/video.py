"""Frames of MP4 files by time, decoded with PyAV."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.store.errors import MissingExtraError, import_extra

_SECONDS_WORTH_A_SEEK = 2.0


class Video:
    """Keeps its place, so that frames asked for in order are decoded once."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._path: Path | None = None
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._time = np.inf

    def frame(self, path: Path, time: float, tolerance: float) -> np.ndarray:
        if path != self._path:
            self.close()
            try:
                av = import_extra("av", "video")
            except MissingExtraError as error:
                raise MissingExtraError(f"{error}. Or leave the video out, with --column obs=NAME.") from error
            # With the container's format fixed, a playlist under this name cannot send FFmpeg elsewhere.
            self._container = self._open.enter_context(av.open(self._open.enter_context(path.open("rb")), format="mp4"))
            self._path = path
        if not self._time < time - tolerance < self._time + _SECONDS_WORTH_A_SEEK:
            stream = self._container.streams.video[0]
            self._container.seek(int(max(time - tolerance, 0) / stream.time_base), stream=stream)
            self._frames = self._container.decode(stream)
        self._time = np.inf
        found = next((frame for frame in self._frames if frame.time >= time - tolerance), None)
        if found is None or found.time > time + tolerance:
            raise ValueError(f"{path} has no frame at {time:.3f} s")
        self._time = found.time
        return found.to_ndarray(format="rgb24")

    def close(self) -> None:
        self._frames, self._path, self._time = iter(()), None, np.inf
        self._open.close()
