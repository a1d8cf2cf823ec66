"""Answers kept for a moment, so that pages which poll take little from the run that they watch."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

MOST_ANSWERS = 16
REST_PER_WORK = 10
LONGEST_REST_SECONDS = 20.0


class _Kept(NamedTuple):
    until: float
    answer: Any


class Memo:
    """Keeps each answer for ten times the processor time that it took."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, _Kept] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            kept = self._answers.pop(key, None)
            if kept is None or kept.until <= time.monotonic():
                began = time.thread_time()
                answer = compute()
                rest = min(REST_PER_WORK * (time.thread_time() - began), LONGEST_REST_SECONDS)
                kept = _Kept(time.monotonic() + rest, answer)
            self._answers[key] = kept
            if len(self._answers) > MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]
            return kept.answer
