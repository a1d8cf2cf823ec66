"""An ensemble of Q-networks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replaystore.store.errors import InvalidError
from replaystore.trainers.config.options import ActorCriticConfig
from replaystore.trainers.networks.encoders import Blueprint
from replaystore.trainers.networks.layers import EnsembleLayerNorm, EnsembleLinear, Stack


class Critics(nn.Module):
    """An ensemble of Q-networks, which share an encoder and are evaluated together.

    `action_size` is the width of an action's features. The options `twin_q`, `num_critics`, `critic_layer_norm` and
    `model` shape the ensemble, so the run's options must extend `ActorCriticConfig`, or this raises `InvalidError`.
    """

    def __init__(self, blueprint: Blueprint, action_size: int) -> None:
        super().__init__()
        if not isinstance(config := blueprint.config, ActorCriticConfig):
            raise InvalidError("Critics is sized by options, so config_class must extend ActorCriticConfig.")
        members, model = config.ensemble_size, config.model
        self.encoder, width = blueprint.encoder()
        linear = partial(EnsembleLinear, members)
        norm = partial(EnsembleLayerNorm, members) if config.critic_layer_norm else None
        first = Stack(width + action_size, model.fcnet_hiddens, model.fcnet_activation, linear, norm)
        last = Stack(first.width, model.head_fcnet_hiddens, model.head_activation, linear, norm)
        self.layers = nn.Sequential(*first, *last)
        self.head = EnsembleLinear(members, last.width, 1)

    def forward(self, obs: Any, action: Tensor, members: Tensor | None = None) -> Tensor:
        """Return Q of shape (critics, batch), for actions as `to_features` gives them.

        `members` has the indices of the only critics to evaluate.
        """
        x = torch.cat([self.encoder(obs), action], 1)[None]
        for layer in self.layers:
            x = layer(x, members) if isinstance(layer, EnsembleLinear | EnsembleLayerNorm) else layer(x)
        return self.head(x, members).squeeze(2)
