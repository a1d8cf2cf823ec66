"""Workers as Ray actors, on any node. Weights go to them through Ray's object store."""

import contextlib
import copy
import functools
import logging
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from replaystore.store.errors import InvalidError, ReplayStoreError, StateError
from replaystore.trainers.collection.processes import MOST_DEATHS_IN_A_ROW
from replaystore.trainers.collection.workers import Job, Task
from replaystore.trainers.distributed.cluster import SECONDS_BETWEEN_WARNINGS, import_ray
from replaystore.trainers.networks.devices import claim_gpu
from replaystore.trainers.networks.policies import Policy

log = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 3


def _packed(policy: Policy) -> np.ndarray:
    """One array of bytes, which Ray shares without a copy."""
    return torch.cat([tensor.cpu().reshape(-1).view(torch.uint8) for tensor in policy.state_dict().values()]).numpy()


def _unpack(weights: np.ndarray, policy: Policy) -> None:
    start = 0
    for tensor in (tensor for tensor in policy.state_dict().values() if tensor.nbytes):
        block = torch.from_numpy(weights[start : start + tensor.nbytes].copy())
        tensor.copy_(block.view(tensor.dtype).view(tensor.shape))
        start += tensor.nbytes


class WorkerActor:
    """It is made with nothing, so that Ray can always make it again, and sets itself up at its first order."""

    def __init__(self) -> None:
        self._task: Task | None = None

    def is_up(self) -> bool:
        return True

    def answer(self, setup: list[Any], weights: np.ndarray, order: Any) -> tuple[Any, Exception | str | None]:
        try:
            task = self._task or self._set_up(*import_ray().get(setup[0]))
            _unpack(weights, self._policy)
            return task(order), None
        except Exception as error:
            with contextlib.suppress(Exception):
                self.close()
            return None, error if isinstance(error, ReplayStoreError) else traceback.format_exc().rstrip()

    def _set_up(self, job: bytes, template: bytes, gpus: float) -> Task:
        torch.set_num_threads(1)
        torch.seed()  # for noisy networks: every runner must draw its own noise
        if gpus and not torch.cuda.is_available():
            log.warning("Ray gave this runner a share of a GPU, but torch finds none here. It acts on the CPU.")
        device = claim_gpu(torch.device("cuda"), gpus) if gpus and torch.cuda.is_available() else "cpu"
        self._policy = pickle.loads(template).to(device)
        self._task = task = pickle.loads(job)(self._policy, lambda: False)
        return task

    def close(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.close()


@functools.cache
def _actor_class() -> Any:
    return import_ray().remote(max_restarts=-1, scheduling_strategy="SPREAD")(WorkerActor)


class Actors:
    """Implements `Workers`. An order is never sent twice: its steps may be in the store, and the collector counts."""

    def __init__(
        self, jobs: Sequence[Job], policy: Policy, should_stop: Callable[[], bool], name: str, shares: dict[str, float]
    ) -> None:
        self._ray, self._policy, self.should_stop = import_ray(), policy, should_stop
        self._name, self._shares = name, shares
        try:
            template = cloudpickle.dumps(copy.deepcopy(policy).cpu().eval())
            setups = [(cloudpickle.dumps(job), template, shares["num_gpus"]) for job in jobs]
        except (pickle.PicklingError, TypeError) as error:
            raise InvalidError(f"The env or network cannot be sent to the {name} actors: {error}.") from error
        self._setups = [self._ray.put(setup) for setup in setups]
        self._actors: dict[int, Any] = {}
        self._tickets: dict[int, Any] = {}
        self._placed: set[int] = set()
        self._deaths = [0] * len(jobs)

    def start(self, orders: Sequence[Any]) -> None:
        weights = self._ray.put(_packed(self._policy))
        for index, order in enumerate(orders):
            if order is not None:
                if index not in self._actors:
                    self._actors[index] = _actor_class().options(**self._shares).remote()
                self._tickets[index] = self._actors[index].answer.remote([self._setups[index]], weights, order)

    def finish(self) -> list[Any]:
        answers: list[Any] = [None] * len(self._setups)
        for index in list(self._tickets):
            answers[index] = self._answer(index)
        return answers

    def _answer(self, index: int) -> Any:
        answer, failure = self._outcome(index)
        if isinstance(failure, ReplayStoreError):
            raise failure
        self._deaths[index] = 0 if failure is None else self._deaths[index] + 1
        if failure is not None and not self.should_stop():
            if self._deaths[index] >= MOST_DEATHS_IN_A_ROW:
                raise StateError(
                    f"The {self._name} {index} died {self._deaths[index]} times in a row, last with: {failure}"
                )
            log.warning(f"Restarting {self._name} {index}, which died with: {failure}")
            # Ray refuses a call that may not be retried for as long as the actor is away.
            self._tickets[index] = self._actors[index].is_up.options(max_task_retries=-1).remote()
            self._outcome(index)
        return answer

    def _outcome(self, index: int) -> Any:
        warn_at = time.monotonic() + SECONDS_BETWEEN_WARNINGS
        while not self.should_stop():
            try:
                outcome = self._ray.get(self._tickets[index], timeout=0.1)
                self._placed.add(index)
            except self._ray.exceptions.GetTimeoutError:
                if index not in self._placed and time.monotonic() > warn_at:
                    log.warning(f"{self._name} {index} has not answered yet. It needs a node with {self._shares} free.")
                    warn_at += SECONDS_BETWEEN_WARNINGS
                continue
            except self._ray.exceptions.RayError as error:
                outcome = None, str(error).strip().splitlines()[-1]
                self._placed.discard(index)
            del self._tickets[index]
            return outcome
        return None, None

    def close(self) -> None:
        actors, self._actors = self._actors, {}
        if idle := [actor.close.remote() for index, actor in actors.items() if index not in self._tickets]:
            self._ray.wait(idle, num_returns=len(idle), timeout=_SECONDS_TO_EXIT)
        for actor in actors.values():
            self._ray.kill(actor)
