"""TorchRL's collector and DQN loss on CartPole, with prioritized 3-step batches from a store.

python examples/torchrl_dqn.py [--steps 30000]
"""

from pathlib import Path

import gymnasium
import torch
import typer
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from replaystore.sampler import Prioritized, Sampler, Transitions
from replaystore.store import Record, Store
from replaystore.trainers.adapters.torchrl import TensorDictSampler

GAMMA = 0.99


def main(steps: int = 30_000, folder: Path = Path("runs/torchrl_dqn"), seed: int = 0) -> None:
    torch.manual_seed(seed)
    cartpole = gymnasium.make("CartPole-v1")

    # These four take the place of a TensorDictPrioritizedReplayBuffer, a MultiStep and the call of extend().
    store = Store(folder / "store", cartpole.observation_space, cartpole.action_space, capacity=100_000)
    env = GymWrapper(Record(cartpole, store))
    sampler = Sampler(store, Prioritized("dqn"), Transitions(n_step=3, gamma=GAMMA), seed=seed)
    buffer = TensorDictSampler(sampler, batch_size=128)

    env.set_seed(seed)
    actor = QValueActor(MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU), spec=env.action_spec)
    exploration = EGreedyModule(env.action_spec, eps_end=0.02, annealing_num_steps=8000)
    loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=GAMMA)
    target, optimizer = SoftUpdate(loss, tau=0.02), torch.optim.Adam(loss.parameters(), lr=1e-3)

    policy = TensorDictSequential(actor, exploration)
    collector = Collector(env, policy, frames_per_batch=100, total_frames=steps, auto_register_policy_transforms=False)
    for number, data in enumerate(collector, 1):
        exploration.step(data.numel())
        for _ in range(20):
            batch = buffer.sample()
            optimizer.zero_grad()
            loss(batch)["loss"].backward()
            optimizer.step()
            target.step()
            buffer.update_tensordict_priority(batch)
        if number % 20 == 0 or number * 100 >= steps:
            returns = [episode.total_reward for episode in store.episodes()[-11:-1]] or [0]
            print(f"{len(store):,} transitions held, mean return {sum(returns) / len(returns):.0f}")
    collector.shutdown()
    sampler.close()
    store.close()


if __name__ == "__main__":
    typer.run(main)
