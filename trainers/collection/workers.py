"""The boundary between the learner and whatever plays its policy.

A job is a picklable recipe for a task, and a task answers orders. Orders and answers are small and pickle; the steps
themselves go straight to the store. To run tasks somewhere new, implement `Workers`, as `distributed.actors` does.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from replaystore.trainers.networks.policies import Policy


class Task(Protocol):
    def __call__(self, order: Any) -> Any: ...

    def close(self) -> None: ...


Job = Callable[[Policy, Callable[[], bool]], Task]
"""Given the policy to play, and a function that says when to cut an order short."""


class Workers(Protocol):
    def start(self, orders: Sequence[Any]) -> None:
        """Give each worker the policy's present weights and its order, or nothing to do for None. Does not wait."""

    def finish(self) -> list[Any]:
        """Wait for each worker's answer, which is None if it had no order or died. A dead one is replaced.

        Returns early, with None for the answers still out, when the run must stop. Only `close` may follow then.
        """

    def close(self) -> None:
        """Once this returns, no task takes another step."""


class InProcess:
    """One task in the learner's process, playing the learner's own policy."""

    def __init__(self, job: Job, policy: Policy, should_stop: Callable[[], bool]) -> None:
        self.task = job(policy, should_stop)
        self._order = None

    def start(self, orders: Sequence[Any]) -> None:
        (self._order,) = orders

    def finish(self) -> list[Any]:
        return [None if self._order is None else self.task(self._order)]

    def close(self) -> None:
        self.task.close()


def start_workers(
    jobs: Sequence[Job], policy: Policy, should_stop: Callable[[], bool], *, name: str, apart: bool, gpus: float = 0
) -> Workers:
    """`apart` puts each job in a process of its own, with a share `gpus` of a GPU."""
    from replaystore.trainers.collection.processes import Processes

    if apart:
        return Processes(jobs, policy, should_stop, name, gpus)
    (job,) = jobs
    return InProcess(job, policy, should_stop)
