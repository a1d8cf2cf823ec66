"""What every policy offers, and the plain stochastic one.

Our policies name their layers `trunk` and `head` and give them the same meaning, so that one algorithm can start from
another's weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from replaystore.trainers.config.user_classes import is_users
from replaystore.trainers.networks.actions import distribution_for, masked
from replaystore.trainers.networks.encoders import Blueprint, parts_of
from replaystore.trainers.networks.layers import Linear, Stack
from replaystore.trainers.networks.masks import ActionMask

STATE = "recurrent_state"
"""The store's extra column, and the batch's key, for the state that a recurrent policy had before each step."""


@dataclass
class Turn:
    """What `Policy.act` is told beside the observations, of which there is a row for each environment."""

    rng: np.random.Generator | None
    """The generator to explore with, so that a resume draws the same. None asks for the best actions."""
    steps: int
    """The run's steps so far, for schedules."""
    state: Tensor
    """The memory, of shape (rows, `state_size`), zeros as an episode begins. A recurrent policy assigns the next."""
    action_mask: np.ndarray | None = None
    """Of shape (rows, actions), true for the actions that are allowed. None if the run has no `action_mask`."""

    @property
    def rows(self) -> int:
        """The number of observations."""
        return self.state.shape[0]


class Policy(nn.Module):
    """The base class of a policy: a torch module with all that is needed to act.

    A subclass passes the `blueprint` to `super().__init__`, makes its layers, and overrides `act`. Calling a built-in
    policy on observations gives Q-values, logits, or a mean before `tanh`.
    """

    state_size = 0
    """The width of a recurrent policy's `turn.state`, or 0 if it has no memory."""
    _mask: ActionMask | None = None
    _has_modes = False

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.filter = parts_of(blueprint).filter
        self._mask = parts_of(blueprint).mask
        # Only a user's network can hold dropout or batch norm, and switching modes costs as much as acting.
        self._has_modes = blueprint.network is not None or is_users(blueprint.config.algorithm)

    def act(self, obs: Any, turn: Turn) -> np.ndarray:
        """Override this to return a NumPy array with an action for each row of `obs`, in the environment's units.

        `obs` is a batch of tensors, and gradients are off.
        """
        raise NotImplementedError

    def set_noise(self, on: bool) -> None:
        """Override this to switch noisy weights on or off, if the policy has any. A trained agent's are off."""

    @contextmanager
    def acting(self) -> Iterator[None]:
        """A context in which dropout and batch norm are in their evaluation mode."""
        if not (self._has_modes and self.training):
            yield
            return
        self.eval()
        try:
            yield
        finally:
            self.train()


def mask_of(policy: Policy) -> ActionMask | None:
    return policy._mask  # noqa: SLF001 (as an attribute, it would be promised to users)


class Trunk(nn.Module):
    """The layers from observations of any space to the last hidden layer, as the option `model` describes them.

    `head_linear(inputs, outputs)` makes each layer of `model.head_fcnet_hiddens`.
    """

    width: int
    """The number of features that it returns."""
    state_size: int
    """The width of its LSTM's state, or 0 without one."""

    def __init__(self, blueprint: Blueprint, head_linear: Linear = nn.Linear) -> None:
        super().__init__()
        model = blueprint.config.model
        self.encoder, width = blueprint.encoder()
        self.layers = Stack(width, model.fcnet_hiddens, model.fcnet_activation)
        self.lstm = nn.LSTM(self.layers.width, model.lstm_cell_size, batch_first=True) if model.use_lstm else None
        width = model.lstm_cell_size if model.use_lstm else self.layers.width
        self.head_layers = Stack(width, model.head_fcnet_hiddens, model.head_activation, head_linear)
        self.width = self.head_layers.width
        self.state_size = 2 * model.lstm_cell_size if model.use_lstm else 0

    def forward(self, obs: Any) -> Tensor:
        """Return features of shape (batch, `width`). With `model.use_lstm`, call `unroll` instead."""
        features = self.layers(self.encoder(obs))
        return self.head_layers(features) if self.head_layers else features

    def unroll(self, obs: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features of each step of some sequences, and the LSTM's state after each sequence.

        `obs` holds one sequence after another, all of one length, and `state` has a row for the start of each. Without
        an LSTM, the state is returned as it is.
        """
        if self.lstm is None:
            return self(obs), state
        features = self.layers(self.encoder(obs)).unflatten(0, (len(state), -1))
        hidden, cell = (half[None].contiguous() for half in state.chunk(2, 1))
        features, (hidden, cell) = self.lstm(features, (hidden, cell))
        return self.head_layers(features.flatten(0, 1)), torch.cat([hidden[0], cell[0]], 1)


class StochasticPolicy(Policy):
    """A whole policy: a `Trunk` and a head, categorical for Discrete actions and Gaussian for a Box."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.actions = distribution_for(blueprint.action_space, blueprint.config.algorithm)
        self.trunk = Trunk(blueprint)
        self.head = nn.Linear(self.trunk.width, self.actions.size)

    def forward(self, obs: Any) -> Tensor:
        """Return the logits, or the Gaussian's mean before `tanh`."""
        return self.head(self.trunk(obs))

    def log_prob(self, obs: Any, action: Tensor) -> Tensor:
        """Return the log-probability of each `action`, given in the environment's units, at its observation."""
        return self.actions.log_prob(self(obs), action)

    def act(self, obs: Any, turn: Turn) -> np.ndarray:
        """Return actions that are drawn with `turn.rng`, or without it the best. The action mask is obeyed."""
        return self.actions.choose(masked(self(obs), turn.action_mask), turn.rng)
