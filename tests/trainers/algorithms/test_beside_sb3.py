"""From the same weights, batches and noise, our SAC and Stable-Baselines3's make the same updates."""

import gymnasium as gym
import pytest
import torch
from torch import nn

from replaystore.trainers.algorithms.learner import Hooks
from replaystore.trainers.algorithms.sac import SAC
from replaystore.trainers.config.reader import read_trials
from replaystore.trainers.networks import Blueprint

sb3 = pytest.importorskip("stable_baselines3")
BATCH, UPDATES = 256, 20


def paired_weights(ours, theirs):
    """Each of our tensors, laid out as theirs is, with theirs."""
    dense = [layer for layer in ours.policy.modules() if isinstance(layer, nn.Linear)]
    for layer, other in zip(dense, [*theirs.actor.latent_pi[::2], theirs.actor.mu, theirs.actor.log_std], strict=True):
        yield from [(layer.weight, other.weight), (layer.bias, other.bias)]
    for critics, others in [(ours.critics, theirs.critic), (ours.target_critics, theirs.critic_target)]:
        for member, network in enumerate(others.q_networks):
            for layer, other in zip([*critics.layers[::2], critics.head], network[::2], strict=True):
                yield from [(layer.weight[member].T, other.weight), (layer.bias[member, 0], other.bias)]
    yield ours.log_alpha, theirs.log_ent_coef


def test_sac(monkeypatch):
    env = gym.make("Pendulum-v1")
    theirs = sb3.SAC("MlpPolicy", env, ent_coef="auto_0.2", buffer_size=500, learning_starts=500, seed=0, device="cpu")
    theirs.learn(500)
    options = {"algorithm": "sac", "initial_alpha": 0.2, "model": {"fcnet_hiddens": [256, 256]}}
    blueprint = Blueprint(read_trials(options)[0].config, env.observation_space, env.action_space)
    ours = SAC(blueprint, torch.device("cpu"), Hooks())
    with torch.no_grad():
        at_first = [mine.copy_(other).clone() for mine, other in paired_weights(ours, theirs)]

    draw, noises = theirs.replay_buffer.sample, []
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noises.pop())
    monkeypatch.setattr(torch, "randn_like", lambda _: noises.pop())
    for _ in range(UPDATES):
        batch, (now, later) = draw(BATCH), torch.randn(2, BATCH, 1)
        batch.dones[::7] = 1
        noises += [now, later, later, now]  # they sample the policy at obs first, and we at next_obs
        theirs.replay_buffer.sample = lambda *_, batch=batch, **__: batch
        theirs.train(1, BATCH)
        steps = dict(obs=batch.observations, next_obs=batch.next_observations, action=2 * batch.actions)
        ours.update(steps | dict(reward=batch.rewards[:, 0], discount=0.99 * (1 - batch.dones[:, 0]), weight=1))
        ours.update_targets(ours.config.tau)

    for (mine, other), start in zip(paired_weights(ours, theirs), at_first, strict=True):
        assert (mine - other).norm() < 0.01 * (other - start).norm()
