"""DQN with a loss of your own that needs whole episodes, on a mix of recorded and live steps.

    python examples/episode_loss.py [KEY=VALUE ...]

The runner commits one step at a time. Still, each batch carries columns computed from whole episodes, and a second
term is supervised on entire trajectories. To mix in a file of your own, add: 'input={FILE: 0.5, sampler: 0.5}'
"""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from replaystore.sampler import Episodes, Sampler
from replaystore.store import Episode, Record, Store
from replaystore.trainers import Result, Run, train

GAMMA = 0.99
DEMOS = Path("runs/episode_loss_demos")

CONFIG = {
    "algorithm": "dqn",
    "env": "CartPole-v1",
    "run_dir": "runs/episode_loss",
    "steps": 5000,
    "gamma": GAMMA,
    "lr": 1e-3,
    "rollout_fragment_length": 1,
    "num_steps_sampled_before_learning_starts": 200,
    "model": {"fcnet_hiddens": [64, 64]},
    "input": {str(DEMOS): 0.5, "sampler": 0.5},
    "evaluation_interval": 1,
}


def record_demos(demos: Store) -> None:
    """A controller that pushes the cart under the pole."""
    with Record(gym.make("CartPole-v1", max_episode_steps=200), demos) as env:
        for seed in range(len(demos.episodes()), 10):
            (obs, _), over = env.reset(seed=seed), False
            while not over:
                obs, _, terminated, truncated, _ = env.step(int(obs @ [0.1, 0.5, 10, 2] > 0))
                over = terminated or truncated


def return_to_go(episode: Episode) -> np.ndarray:
    """A value for each step."""
    returns = np.zeros(len(episode.rewards) + 1, np.float32)
    for t in reversed(range(len(episode.rewards))):
        returns[t] = episode.rewards[t] + GAMMA * returns[t + 1]
    return returns[:-1]


def episode_return(episode: Episode) -> float:
    """One value for the whole episode, which each of its steps carries."""
    return episode.total_reward


class EpisodeLoss:
    def __init__(self, demos: Store) -> None:
        self.trajectories = Sampler(demos, window=Episodes(), keys=["obs", "action", "mask"], seed=0)

    def __call__(self, batch: Mapping[str, Any], run: Run) -> Tensor:
        run.keep("trajectories", self.trajectories)  # so that a resumed run draws the same ones

        # An action is worth at least what once followed it. Good episodes count for more.
        q = run.policy(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        shortfall = (batch["return_to_go"] - q).relu() * batch["episode_return"] / 500

        whole = self.trajectories.sample(2).to_torch(q.device)  # (episodes, longest, ...), padded
        mask = whole["mask"]
        imitation = -run.policy.log_prob(whole["obs"][mask], whole["action"][mask]).mean()

        run.log(shortfall=shortfall.mean(), imitation=imitation)
        return 0.1 * shortfall.mean() + 10 * imitation


def main(overrides: list[str]) -> Result:
    env = gym.make("CartPole-v1")
    with Store(DEMOS, env.observation_space, env.action_space) as demos:
        record_demos(demos)
        derived = {"return_to_go": return_to_go, "episode_return": episode_return}
        return train(CONFIG, overrides, derived=derived, loss=EpisodeLoss(demos))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(sys.argv[1:])
