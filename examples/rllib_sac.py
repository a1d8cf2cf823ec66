"""RLlib's SAC with an episode buffer that has priorities and outlives the process.

Run it again to go on, with every step and priority, and with the networks of the last run that finished.

python examples/rllib_sac.py [--iterations 30] [--env LunarLanderContinuous-v3] [--num-env-runners 5]

Ray contacts outside addresses when it starts. To keep it from that, put `-m tests.isolation` after `python`.
"""

from pathlib import Path

import ray
import typer
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from replaystore.trainers.adapters.rllib import StoreSACConfig


def main(
    iterations: int = 30,
    env: str = "Pendulum-v1",
    num_env_runners: int = 0,
    learning_starts: int = 1000,
    folder: Path = Path("runs/rllib_sac"),
) -> None:
    if not ray.is_initialized():  # RLlib waits for ever unless each runner has a CPU
        ray.init("local", num_cpus=num_env_runners + 1, include_dashboard=False, _node_ip_address="127.0.0.1")
    config = (
        StoreSACConfig()  # in place of SACConfig()
        .environment(env)
        .env_runners(num_env_runners=num_env_runners)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="relu"))
        .reporting(
            min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=200, metrics_num_episodes_for_smoothing=5
        )
        .debugging(seed=0)
        .training(
            actor_lr=1e-3,
            critic_lr=1e-3,
            alpha_lr=1e-3,
            train_batch_size_per_learner=64,
            num_steps_sampled_before_learning_starts=learning_starts,
            replay_buffer_config={
                "type": "PrioritizedEpisodeReplayBuffer",
                "capacity": 1_000_000,
                "alpha": 0.6,
                "beta": 0.4,
                "path": folder / "store",  # the one new key
            },
        )
    )
    algorithm, checkpoint = config.build_algo(), (folder / "checkpoint").absolute()
    if checkpoint.exists():
        algorithm.restore_from_path(checkpoint)
    for _ in range(iterations):
        mean_return = algorithm.train()["env_runners"].get("episode_return_mean", float("nan"))
        held = len(algorithm.local_replay_buffer)
        print(f"iteration {algorithm.iteration}: {held:,} transitions held, mean return {mean_return:.0f}")
    algorithm.save_to_path(checkpoint)
    algorithm.stop()


if __name__ == "__main__":
    typer.run(main)
