"""Answers kept for a moment, so that pages which poll take little from the run that they watch."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

SHORTEST_SECONDS, LONGEST_SECONDS = 0.5, 20.0
REST_PER_WORK = 10


class Memo:
    """Keeps each answer ten times as long as it took to work out."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[float, Any]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            start = time.monotonic()
            self._answers = {key: kept for key, kept in self._answers.items() if kept[0] > start}
            if key not in self._answers:
                answer = compute()
                end = time.monotonic()
                rest = min(max(REST_PER_WORK * (end - start), SHORTEST_SECONDS), LONGEST_SECONDS)
                self._answers[key] = (end + rest, answer)
            return self._answers[key][1]
