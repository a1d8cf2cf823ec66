"""The client's side of writing: writers whose calls are run by a server."""

import pickle
import secrets
import time
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from replaystore.store.errors import InvalidError, ReplayStoreError, StateError
from replaystore.store.writer import Tags
from replaystore.trainers.distributed.inbox import Place, Reply
from replaystore.trainers.distributed.link import Link
from replaystore.trainers.distributed.server import Forgotten

MOST_BUFFERED_BYTES = 1 << 22
MOST_BUFFERED_SECONDS = 1.0


def new_key() -> int:
    return secrets.randbits(62) + 1


class Outbox:
    """Calls on their way to one server, from one writer or several, in order. Not for two threads at once."""

    def __init__(self, link: Link, counter: str | None, buffer: int) -> None:
        self._link, self._counter, self._buffer = link, counter, buffer
        self._key, self._sequence = new_key(), 0
        self._calls: list[bytes] = []
        self._steps = self._bytes = 0
        self._due = 0.0
        self._obstacle: str | None = None
        self.places: dict[int, Place] = {}
        self._drop = weakref.finalize(self, link.dropped.append, self._key)

    def post(self, writer: int, method: str, *arguments: Any, **named: Any) -> Any:
        """With a buffer, the calls of an environment's loop wait for company, and have no result."""
        if self._obstacle:
            raise StateError(f"this writer {self._obstacle}; get a new one from the served store")
        try:
            content = pickle.dumps((writer, method, arguments, named))  # now, as environments reuse their arrays
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidError(f"the arguments of {method}() can't be sent to {self._link.label}: {error}") from None
        if not self._calls:
            self._due = time.monotonic() + MOST_BUFFERED_SECONDS
        self._calls.append(content)
        self._steps, self._bytes = self._steps + (method == "step"), self._bytes + len(content)
        if self._buffer == 1 or method not in ("step", "reset", "end"):
            return self.flush()
        if self._steps >= self._buffer or self._bytes >= MOST_BUFFERED_BYTES or time.monotonic() > self._due:
            self.flush()
        return None

    def flush(self) -> Any:
        """The result of the last call."""
        calls, result, held_back = self._calls, None, len(self._calls) > 1 or self._buffer > 1
        self._calls, self._steps, self._bytes = [], 0, 0
        while calls:
            # Ctrl-C may come while the request is out. To call again would then risk a step stored twice.
            self._obstacle = "got no answer to a request, so its last steps may or may not be stored"
            reply = self._exchange(calls)
            self._obstacle, self._sequence = None, self._sequence + 1
            self.places.update(reply.places)
            calls, result = calls[reply.done :], reply.result
            if reply.error:
                if held_back:  # the environment has moved on, so a later step would join the wrong observations
                    self._obstacle = f"lost {len(calls):,} buffered calls to an error ({reply.error})"
                    self.close()
                raise reply.error
        return result

    def _exchange(self, calls: list[bytes]) -> Reply:
        reply = self._link.ask("write", self._key, self._sequence, calls, None) if self._sequence else Forgotten()
        if isinstance(reply, Forgotten):
            joining = (self._link.transport.pulse(), self._counter, self.places)
            reply = self._link.ask("write", self._key, self._sequence, calls, joining)
        return reply

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._obstacle = self._obstacle or "is closed"
            if self._drop.detach():
                self._link.release(self._key, wait=bool(self.places))  # for its episodes to show as interrupted


class _Served:
    def __init__(self, outbox: Outbox, tags: Tags, num_envs: int | None) -> None:
        self._outbox, self._number = outbox, len(outbox.places)
        outbox.post(self._number, "open", tags, num_envs)

    def _episodes(self) -> list[int]:
        self.flush()
        return [max(episode, -1) for episode, _ in self._outbox.places[self._number].lanes]

    def flush(self) -> None:
        """Commit what is buffered."""
        self._outbox.flush()

    def _abandon(self) -> None:
        try:
            self._outbox.post(self._number, "_abandon")
        except ReplayStoreError:
            self.close()

    def close(self) -> None:
        """Commit what is buffered, and leave open episodes interrupted."""
        self._outbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidError("a writer can't be pickled; hand the store to the other process and call writer() there")


class ServedWriter(_Served):
    """As `Writer`."""

    @property
    def episode_id(self) -> int | None:
        (episode,) = self._episodes()
        return episode if episode >= 0 else None

    def reset(self, obs: Any, seed: int | None = None, *, tags: Tags = None, group: str | int | None = None) -> None:
        self._outbox.post(self._number, "reset", obs, seed, tags=tags, group=group)

    def step(
        self, action: Any, next_obs: Any, reward: Any, terminated: Any, truncated: Any, extras: Tags = None
    ) -> int | None:
        return self._outbox.post(self._number, "step", action, next_obs, reward, terminated, truncated, extras)

    def end(self, ending: str = "truncated", tags: Tags = None) -> None:
        self._outbox.post(self._number, "end", ending, tags)

    def resume(self, episode_id: int) -> None:
        self._outbox.post(self._number, "resume", episode_id)


class ServedVectorWriter(_Served):
    """As `VectorWriter`."""

    @property
    def episode_ids(self) -> np.ndarray:
        return np.array(self._episodes())

    def reset(self, obs: Any, seeds: Sequence[int | None] | None = None, *, mask: Any = None) -> None:
        self._outbox.post(self._number, "reset", obs, seeds, mask=mask)

    def step(
        self,
        actions: Any,
        next_obs: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        extras: Tags = None,
        *,
        mask: Any = None,
    ) -> np.ndarray | None:
        return self._outbox.post(
            self._number, "step", actions, next_obs, rewards, terminated, truncated, extras, mask=mask
        )

    def end(self, env: int, ending: str = "truncated", tags: Tags = None) -> None:
        self._outbox.post(self._number, "end", env, ending, tags)

    def resume(self, env: int, episode_id: int) -> None:
        self._outbox.post(self._number, "resume", env, episode_id)
