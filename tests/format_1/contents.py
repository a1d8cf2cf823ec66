"""What is in `written.tar.xz`, as formulas. Like that file, these never change."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

OBSERVATIONS = Dict(
    [
        ("state", Box(-np.inf, np.inf, (3,), np.float32)),
        ("camera", Box(0, 255, (32, 32), np.uint8)),
        ("depth", Box(np.arange(4), 60_000, (4,), np.uint16)),
        ("odd/key é", Tuple([Discrete(5, start=-2), Dict([("lamps", MultiBinary([2, 2]))])])),
    ]
)
ACTIONS = Tuple([MultiDiscrete([3, 4], start=[1, 0]), Box(-1, 1, (), np.float64)])
EXTRAS = {"log_prob": Box(-np.inf, 0, (), np.float16)}
CODECS = {"obs.depth": "zstd"}


def observation(episode, t):
    n = 100 * episode + t
    return {
        "state": np.float32([episode, t, n / 7]),
        "camera": ((np.arange(1024).reshape(32, 32) // 64 + n) % 256).astype(np.uint8),
        "depth": np.uint16([n, n + 1, n + 2, n + 3]),
        "odd/key é": (np.int64(n % 5 - 2), {"lamps": np.int8([[n & 1, n >> 1 & 1], [1, 0]])}),
    }


def action(episode, t):
    return np.int64([1 + t % 3, episode % 4]), np.float64(1 / (t + 3))


def reward(episode, t):
    return episode + t / 3


def extras(episode, t):
    return {"log_prob": np.float16(-t / 8)}


def to_go(episode):
    return np.cumsum(episode.rewards[::-1])[::-1]


class Walk(gymnasium.Env):
    """Eighths and small whole numbers only, so that every machine replays an episode alike."""

    observation_space = Dict({"place": Box(-99, 99, (2,), np.float32), "view": Box(0, 255, (8, 8, 1), np.uint8)})

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,), np.float32) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.t = (seed or 0) % 5, 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.t = self.place + round(8 * float(np.sum(action))) / 8, self.t + 1
        return self._observe(), float(self.place > 4), False, self.t == 11, {}

    def _observe(self):
        return {"place": np.float32([self.place, self.t]), "view": np.full((8, 8, 1), self.t, np.uint8)}


gymnasium.register("Walk-v0", Walk)

STOPPED_AT = 48
_MODEL = {"fcnet_hiddens": [4], "conv_filters": [[2, 4, 4]]}
_BOTH = {"env": f"{__name__}:Walk-v0", "steps": 96, "train_batch_size": 16, "min_sample_timesteps_per_iteration": 16}
_REPLAY = _BOTH | {"model": _MODEL, "num_steps_sampled_before_learning_starts": 16}
RUNS = {
    "dqn": _REPLAY
    | {"noisy": True, "num_atoms": 5, "n_step": 2, "frame_stack": 2, "optimizer": {"type": "AdamW"}}
    | {"replay_buffer_config": {"capacity": 200, "prioritized_replay": True}, "evaluation_interval": 1},
    "sac": _REPLAY
    | {"env_config": {"continuous": True}, "critic_layer_norm": True, "num_critics": 3, "lr": [[0, 1e-3], [96, 1e-4]]}
    | {"replay_buffer_config": {"capacity": 200}},
    "ppo": _BOTH
    | {"model": _MODEL | {"use_lstm": True, "lstm_cell_size": 3, "max_seq_len": 4}, "num_envs_per_env_runner": 2}
    | {"observation_filter": "MeanStdFilter", "normalize_rewards": True, "kl_coeff": 0.1, "num_epochs": 1}
    | {"replay_buffer_config": {"capacity": 200}},
    "iql": _REPLAY
    | {"input": {"demos": 0.5, "sampler": 0.5}, "replay_buffer_config": {"capacity": 200, "prioritized_replay": True}},
    "bc": _REPLAY | {"input": "demos"},
}
