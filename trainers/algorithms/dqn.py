"""DQN (Mnih et al., 2015), with the parts of Rainbow (Hessel et al., 2018) as options that combine freely."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from replaystore.store import InvalidError
from replaystore.trainers.algorithms.learner import Learner, TensorBatch, UpdateResult
from replaystore.trainers.config.options import DQNConfig
from replaystore.trainers.networks import Blueprint, DiscreteActions, NoisyLinear, Policy, Trunk, Turn, masked


class QPolicy(Policy):
    atoms: Tensor
    _is_noisy = True

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._config = config = cast(DQNConfig, blueprint.config)
        if not isinstance(blueprint.action_space, spaces.Discrete):
            raise InvalidError(f"dqn needs Discrete actions, not {blueprint.action_space}. For Box, use sac or ppo.")
        linear: Any = partial(NoisyLinear, sigma0=config.sigma0) if config.noisy else nn.Linear
        self.actions = DiscreteActions(blueprint.action_space)
        self.trunk = Trunk(blueprint, linear)
        self.head = linear(self.trunk.width, self.actions.size * config.num_atoms)
        self.value_head = linear(self.trunk.width, config.num_atoms) if config.dueling else None
        self.register_buffer("atoms", torch.linspace(config.v_min, config.v_max, config.num_atoms), persistent=False)
        self._noisy_layers = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def scores(self, obs: Any) -> Tensor:
        """Q-values of shape (B, actions), or with several atoms the logits of returns, (B, actions, atoms)."""
        features = self.trunk(obs)
        scores = self._by_action(self.head(features))
        if self.value_head is None:
            return scores
        return self._by_action(self.value_head(features)) + scores - scores.mean(1, keepdim=True)

    def _by_action(self, outputs: Tensor) -> Tensor:
        return outputs if self._config.num_atoms == 1 else outputs.unflatten(1, (-1, self._config.num_atoms))

    def q_values(self, scores: Tensor) -> Tensor:
        return scores if self._config.num_atoms == 1 else scores.softmax(2) @ self.atoms

    def forward(self, obs: Any) -> Tensor:
        return self.q_values(self.scores(obs))

    def log_prob(self, obs: Any, action: Tensor) -> Tensor:
        """Of the softmax over Q-values."""
        return self.actions.log_prob(self(obs), action)

    def act(self, obs: Any, turn: Turn) -> np.ndarray:
        rng, mask = turn.rng, turn.action_mask
        if rng is None:
            return self.actions.choose(masked(self._without_noise(obs), mask), None)
        rows = turn.rows
        at_random = rng.random(rows) < self._config.epsilon_at(turn.steps)
        count = np.count_nonzero(at_random)
        choice = np.zeros(rows, np.int64) if count == rows else masked(self(obs), mask).cpu().numpy().argmax(1)
        if count and mask is None:
            choice[at_random] = rng.integers(self.actions.size, size=count)
        elif mask is not None:
            choice[at_random] = (rng.random(mask.shape) + mask).argmax(1)[at_random]
        return self.actions.to_env(choice)

    def _without_noise(self, obs: Any) -> Tensor:
        was_noisy = self._is_noisy
        self.set_noise(False)
        try:
            return self(obs)
        finally:
            self.set_noise(was_noisy)

    def set_noise(self, on: bool) -> None:
        self._is_noisy = on
        for layer in self._noisy_layers:
            layer.noisy = on


class DQN(Learner):
    config_class = DQNConfig
    policy_class = QPolicy
    config: DQNConfig
    policy: QPolicy

    def build(self) -> None:
        self.target = self.target_of(self.policy)
        self.optimizer = self.policy_optimizer()

    def update(self, batch: TensorBatch) -> UpdateResult:
        config, policy = self.config, self.policy
        reward, discount = batch["reward"], batch["discount"]

        with torch.no_grad():
            next_scores = self.target.scores(batch["next_obs"])
            next_q = policy(batch["next_obs"]) if config.double_q else policy.q_values(next_scores)
            next_scores = _of_action(next_scores, masked(next_q, batch.get("next_action_mask")).argmax(1))
        scores = _of_action(policy.scores(batch["obs"]), policy.actions.index(batch["action"]))

        if config.num_atoms == 1:
            q, target = scores, reward + discount * next_scores
            loss_function = functional.huber_loss if config.td_error_loss_fn == "huber" else functional.mse_loss
            losses = loss_function(q, target, reduction="none")
            errors = q.detach() - target
        else:
            target = project(next_scores.softmax(1), reward[:, None] + discount[:, None] * policy.atoms, policy.atoms)
            losses = -(target * scores.log_softmax(1)).sum(1)
            q = scores.detach().softmax(1) @ policy.atoms
            errors = losses.detach() + torch.xlogy(target, target).sum(1)  # the KL divergence

        loss = losses.dot(batch["weight"] / len(losses))
        stats = {"loss": loss, "q_mean": q.detach().mean()}
        self.optimizer.minimize(self.with_extra_loss(loss, batch, stats))
        return UpdateResult(stats, errors)


def _of_action(scores: Tensor, action: Tensor) -> Tensor:
    places = action.view(-1, 1) if scores.ndim == 2 else action.view(-1, 1, 1).expand(-1, 1, scores.shape[2])
    return scores.gather(1, places).squeeze(1)


def project(mass: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Share the mass at each return between the two atoms round it (Bellemare et al., 2017, equation 7)."""
    last = len(atoms) - 1
    place = ((returns - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    below = place.nan_to_num().long().clamp(max=last - 1)
    to_above = mass * (place - below)
    return torch.zeros_like(mass).scatter_add_(1, below, mass - to_above).scatter_add_(1, below + 1, to_above)
