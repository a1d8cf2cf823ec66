"""A server in a Ray actor. Ray carries the requests, restarts it when it dies, and sends again what it left open."""

import contextlib
import functools
import logging
import os
from typing import Any

from replaystore.store.errors import StateError
from replaystore.trainers.distributed import cluster
from replaystore.trainers.distributed.server import Server

log = logging.getLogger(__name__)

_RETRIES = 20  # a request that kills its server every time must fail in the end


def _has_stopped(pulse: Any) -> bool:
    """An object in Ray's store dies with the process that put it there."""
    ray = cluster.import_ray()
    try:
        ray.get(pulse, timeout=0.05)
    except ray.exceptions.OwnerDiedError:
        return True
    except ray.exceptions.RayError:
        pass
    return False


class StoreActor:
    def __init__(self, path: str, name: str) -> None:
        self._server = Server(path, name, _has_stopped)

    def handle(self, message: tuple[Any, ...]) -> Any:
        return self._server.handle(*message)


@functools.cache
def _actor_class() -> Any:
    return cluster.import_ray().remote(num_cpus=0, max_restarts=-1, max_task_retries=_RETRIES)(StoreActor)


class RayTransport:
    def __init__(self, path: str, name: str, node: str | None) -> None:
        cluster.connect()
        resources = cluster.pin_to(node)
        self._label = f"{path} ({next(iter(resources))})"
        self._actor = _actor_class().options(resources=resources).remote(path, name)
        self._pulse: Any = None
        self._pid = os.getpid()

    def _gone(self, cause: str) -> StateError:
        return StateError(f"the server of {self._label} is gone ({cause}); serve the store again")

    def _check_connected(self) -> None:
        """Otherwise Ray would hang in a forked child, and start itself anew after a shutdown."""
        if self._pid != os.getpid():
            raise StateError("a forked process can't use Ray; hand the served store to a Ray task or actor instead")
        if not cluster.import_ray().is_initialized():
            raise self._gone("Ray has been shut down")

    def send(self, message: tuple[Any, ...]) -> Any:
        self._check_connected()
        return self._actor.handle.remote(message)

    def receive(self, ticket: Any) -> Any:
        ray = cluster.import_ray()
        while True:
            try:
                return ray.get(ticket, timeout=cluster.SECONDS_BETWEEN_WARNINGS)
            except ray.exceptions.GetTimeoutError:
                log.warning(f"Still waiting for the server of {self._label}. It is busy, or its node is away.")
            except (ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError) as error:
                raise self._gone(str(error).strip().splitlines()[-1]) from None

    def pulse(self) -> Any:
        self._check_connected()
        if self._pulse is None:
            self._pulse = cluster.import_ray().put(None)
        return self._pulse

    def end(self) -> None:
        with contextlib.suppress(StateError):
            self._check_connected()
            cluster.import_ray().kill(self._actor)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pulse": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pid=os.getpid())
