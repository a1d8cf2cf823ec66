"""An environment whose observations never repeat, so that a sampled row can be looked up by its observation."""

import itertools

import gymnasium
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
DICT = spaces.Dict({"camera": IMAGE, "gear": spaces.Discrete(4), "state": VECTOR})
TORQUE = spaces.Box(np.float32([-2, 10]), np.float32([2, 30]))
CHOICE = spaces.Discrete(3)


class Noise(gymnasium.Env):
    """Episodes take turns to terminate after 4 steps and to be truncated after 7. `log` is all that happened."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUE):
        self.observation_space, self.action_space = observation_space, action_space
        self.log, self._turns = [], itertools.cycle([(4, "terminated"), (7, "truncated")])

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 31)))
        self.log[-1]["observations"].append(obs := self.observation_space.sample())
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._length, self._ending = next(self._turns)
        self.log.append({"observations": [], "actions": [], "rewards": [], "ending": None})
        return self._observe(), {}

    def step(self, action):
        episode, reward = self.log[-1], float(self.np_random.integers(-8, 9))
        episode["actions"].append(np.array(action))
        episode["rewards"].append(reward)
        if len(episode["rewards"]) == self._length:
            episode["ending"] = self._ending
        return self._observe(), reward, episode["ending"] == "terminated", episode["ending"] == "truncated", {}


def assert_holds(store, envs):
    """The store has exactly what these environments saw, bit for bit."""
    stored = [store.episode(info.id) for info in store.episodes()]
    lived = [episode for env in envs for episode in env.log if episode["rewards"]]
    assert len(stored) == len(lived) > 0

    def by_key(observations):
        if isinstance(observations, list) and isinstance(observations[0], dict):
            return {key: np.stack([obs[key] for obs in observations]) for key in observations[0]}
        return observations if isinstance(observations, dict) else {"": np.asarray(observations)}

    def fingerprint(observations):
        return [part[0].tobytes() for _, part in sorted(by_key(observations).items())]

    stored.sort(key=lambda episode: fingerprint(episode.observations))
    lived.sort(key=lambda episode: fingerprint(episode["observations"]))
    for ours, theirs in zip(stored, lived, strict=True):
        np.testing.assert_equal(by_key(ours.observations), by_key(theirs["observations"]))
        np.testing.assert_array_equal(ours.actions, theirs["actions"])
        assert ours.rewards.tolist() == theirs["rewards"]
        assert ours.ending in ([theirs["ending"]] if theirs["ending"] else ["open", "interrupted"])
