"""SIGTERM and Ctrl-C, put off until the run has written a checkpoint."""

import signal
import threading
from typing import Any, Self


class Stopped(Exception):
    """Leaves work that will be done again after a resume."""


class StopSignals:
    """Notes the first signal, and delivers it to the handler that was there before on the way out.

    So the caller sees what it would have seen anyway, KeyboardInterrupt or the end of the process, only later.
    A second Ctrl-C is delivered at once.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def received(self) -> bool:
        return self._received is not None

    def check(self) -> None:
        if self._received is not None:
            raise Stopped

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def _note(self, number: int, _frame: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._received is not None and kind is None:
            signal.raise_signal(self._received)
