"""One Q-network for all the agents of PettingZoo's Knights Archers Zombies, where agents die before the game ends.

python examples/pettingzoo_dqn.py [--games 100]
"""

import copy
import math
from pathlib import Path

import numpy as np
import torch
import typer
from pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies import parallel_env
from torch import nn

from replaystore.sampler import Sampler, Transitions
from replaystore.store import Store
from replaystore.trainers.adapters.pettingzoo import RecordParallel


def main(games: int = 100, max_cycles: int = 900, folder: Path = Path("runs/pettingzoo_dqn"), seed: int = 0) -> None:
    torch.manual_seed(seed)
    rng, env = np.random.default_rng(seed), parallel_env(spawn_delay=8, max_cycles=max_cycles)
    observation_space, action_space = env.observation_space("archer_0"), env.action_space("archer_0")

    store = Store(folder / "store", observation_space, action_space, capacity=200_000)
    env = RecordParallel(env, store)  # from here on, every agent's steps are in the store
    sampler = Sampler(store, window=Transitions(n_step=5), seed=seed)

    inputs = math.prod(observation_space.shape)
    q = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, int(action_space.n)))
    optimizer = torch.optim.Adam(q.parameters(), lr=5e-4)
    for game in range(games):
        observations, _ = env.reset(seed=seed + game)
        target = copy.deepcopy(q).requires_grad_(False)
        while env.agents:
            seen = torch.as_tensor(np.stack([observations[agent] for agent in env.agents]), dtype=torch.float32)
            explores = rng.random(len(seen)) < max(0.1, 1 - 2 * game / games)
            actions = np.where(explores, rng.integers(action_space.n, size=len(seen)), q(seen).argmax(1).numpy())
            observations, *_ = env.step(dict(zip(env.agents, actions.tolist(), strict=True)))

            batch = sampler.sample(64).to_torch()
            goal = batch["reward"] + batch["discount"] * target(batch["next_obs"].float()).amax(1)
            loss = nn.functional.smooth_l1_loss(q(batch["obs"].float()).gather(1, batch["action"][:, None])[:, 0], goal)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        episodes = store.episodes()[-len(env.possible_agents) :]
        scores = ", ".join(f"{e.tags['agent']} {e.total_reward:.0f} in {e.length} steps" for e in episodes)
        print(f"game {game + 1}: team return {sum(e.total_reward for e in episodes):.0f} ({scores})")
    env.close()
    store.close()


if __name__ == "__main__":
    typer.run(main)
