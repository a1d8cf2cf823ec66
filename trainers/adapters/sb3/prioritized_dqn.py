"""Stable-Baselines3's DQN with prioritized replay (Schaul et al., 2016)."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule

from replaystore.sampler import Prioritized
from replaystore.store import InvalidError
from replaystore.trainers.adapters.sb3.buffer import StoreReplayBuffer

_RISING = LinearSchedule(0.4, 1.0, end_fraction=1.0)
_OWN_OPTIONS = {"alpha", "beta", "eps", "priority_set"}


def _check_is_a_store(kind: type) -> None:
    if not issubclass(kind, StoreReplayBuffer):
        raise InvalidError(
            f"PrioritizedDQN keeps its priorities in a store, which a {kind.__name__} lacks; give it "
            "replay_buffer_class=StoreReplayBuffer and replay_buffer_kwargs={'path': ...}"
        )


class PrioritizedDQN(DQN):
    """Stable-Baselines3's DQN with prioritized replay from a store.

    It takes DQN's arguments, needs `replay_buffer_kwargs={"path": ...}`, and has these too:

    - `alpha`, `eps`: as for `Prioritized`.
    - `beta`: like a learning rate, a number or a function of the progress that remains. By default it rises from 0.4 to
      1.
    - `priority_set`: the name of the priorities in the store. Two models that learn at once need two names.

    These belong to the model and not to its buffer, so no algorithm that ignores weights ever gets a prioritized batch.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        alpha: float = 0.6,
        beta: float | Schedule = _RISING,
        eps: float = 1e-6,
        priority_set: str = "sb3",
        **kwargs: Any,
    ) -> None:
        self.alpha, self.beta, self.eps, self.priority_set = alpha, beta, eps, priority_set
        super().__init__(policy, env, *args, **kwargs)

    def _selection(self) -> Prioritized:
        if self.priority_set is None:
            raise InvalidError("priority_set must be a name, under which the store keeps the priorities")
        # The last rollout may go past the end.
        beta = self.beta(max(self._current_progress_remaining, 0.0)) if callable(self.beta) else self.beta
        return Prioritized(self.priority_set, self.alpha, beta, self.eps)

    def _setup_model(self) -> None:
        self._selection()  # refuses bad options before any step is taken
        self.replay_buffer_class = self.replay_buffer_class or StoreReplayBuffer
        _check_is_a_store(self.replay_buffer_class)
        if self.replay_buffer_class is StoreReplayBuffer and (misplaced := _OWN_OPTIONS & {*self.replay_buffer_kwargs}):
            raise InvalidError(f"give {', '.join(sorted(misplaced))} to PrioritizedDQN itself, not to its buffer")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")  # this buffer does follow it
            super()._setup_model()

    def _buffer(self) -> Any:
        _check_is_a_store(type(self.replay_buffer))  # it can be assigned any kind
        return self.replay_buffer

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        """Learn as DQN does. Afterwards another model may own `priority_set`, even while this one still exists."""
        self._buffer()
        try:
            return super().learn(*args, **kwargs)
        finally:
            self._buffer().release_priorities()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make DQN's updates, in which each transition's loss is weighted and its TD error becomes its priority."""
        buffer, selection, optimizer = self._buffer(), self._selection(), self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        losses = []
        for _ in range(gradient_steps):
            batch, weights, report_errors = buffer.sample_by_priority(batch_size, selection, self._vec_normalize_env)
            with torch.no_grad():
                best = self.q_net_target(batch.next_observations).amax(dim=1, keepdim=True)
                discounts = self.gamma if batch.discounts is None else batch.discounts
                targets = batch.rewards + (1 - batch.dones) * discounts * best
            values = self.q_net(batch.observations).gather(1, batch.actions.long())
            report_errors(targets - values.detach())  # refuses NaN before it reaches the network
            loss = (weights * torch.nn.functional.smooth_l1_loss(values, targets, reduction="none")).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            losses.append(loss.item())
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", selection.beta)
