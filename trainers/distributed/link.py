"""Reaching a server, over whatever carries the messages."""

import contextlib
import secrets
from collections import deque
from typing import Any, Protocol

from replaystore.store.errors import ReplayStoreError, StateError


def new_key() -> int:
    """A client's name for something that the server holds for it. Never 0, which marks a free receipt."""
    return secrets.randbits(62) + 1


class Transport(Protocol):
    def send(self, message: tuple[Any, ...]) -> Any:
        """Returns a ticket at once. The server gets the message once or more, in the order of sending."""

    def receive(self, ticket: Any) -> Any: ...

    def pulse(self) -> Any:
        """What the server can ask to learn whether this process still lives."""

    def end(self) -> None: ...


class Link:
    """One process's way to one server."""

    def __init__(self, transport: Transport, label: str) -> None:
        self.transport, self.label = transport, label
        self.dropped: deque[int] = deque()
        """Keys for the server to release. They go with the next request, as a finalizer may not call Ray."""
        self.is_closed = False

    def send(self, method: str, *arguments: Any) -> Any:
        if self.is_closed:
            raise StateError(f"the served store {self.label} is closed; serve it again")
        dropped = []
        with contextlib.suppress(IndexError):  # another thread took the last one
            while self.dropped:
                dropped.append(self.dropped.popleft())
        return self.transport.send((method, arguments, dropped))

    def receive(self, ticket: Any) -> Any:
        if isinstance(answer := self.transport.receive(ticket), ReplayStoreError):
            raise answer
        return answer

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.receive(self.send(method, *arguments))

    def release(self, key: int, *, wait: bool = True) -> None:
        with contextlib.suppress(StateError):  # a server that is gone holds nothing
            ticket = self.send("release", key)
            if wait:
                self.receive(ticket)

    def end(self) -> None:
        try:
            with contextlib.suppress(StateError):
                self.ask("close")
        finally:
            self.transport.end()

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.transport, self.label)
