"""Waiting on other processes. They share nothing but files, so it is done by polling."""

import math
import time
from collections.abc import Callable

from replaystore.store.values import real_number


def wait_until(condition: Callable[[], bool], timeout: float | None) -> bool:
    """False if the time ran out."""
    deadline = math.inf if timeout is None else time.monotonic() + real_number(timeout, "timeout", 0)
    pause = 5e-5
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return True
