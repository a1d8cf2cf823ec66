"""Tiny environments with known answers. `tests.trainers.envs:NAME-v0` makes one in any process."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VIEWS = {
    "vector": (spaces.Box(0, 1, (2,)), lambda cue: np.eye(2, dtype=np.float32)[cue]),
    "category": (spaces.Discrete(2, start=5), lambda cue: 5 + cue),
    "image": (
        spaces.Box(0, 255, (8, 8), np.uint8),
        lambda cue: np.tile(np.uint8([255 * cue, 255 * (1 - cue)]), (8, 4)),
    ),
    "dict": (
        spaces.Dict(noise=spaces.Box(0, 1, (2, 2)), inner=spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(2)])),
        lambda cue: {"noise": np.full((2, 2), 0.5, np.float32), "inner": (np.ones(1, np.int8), cue)},
    ),
}


class Cue(gym.Env):
    """The first observation shows a cue, and the action of step `delay` must match it. A perfect return is 1.

    Discrete actions are -1 and 0. Continuous ones lie in [10, 14], and the right ones are 11 and 13.
    """

    def __init__(self, view="vector", continuous=False, delay=0):
        self.observation_space, self._show = VIEWS[view]
        self.action_space = spaces.Box(10, 14, (1,)) if continuous else spaces.Discrete(2, start=-1)
        self._continuous, self._delay = continuous, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._t = int(self.np_random.integers(2)), 0
        return self._show(self._cue), {}

    def step(self, action):
        assert action in self.action_space
        self._t += 1
        if self._t <= self._delay:
            return self._show(0), 0.0, False, False, {}
        right = 1 - abs(float(action[0]) - (11 + 2 * self._cue)) if self._continuous else action == self._cue - 1
        return self._show(0), float(right), True, False, {}


class Clock(gym.Env):
    """Observations count up from 0 in units of `tick`, whatever the action, and every step pays `reward`."""

    observation_space = spaces.Box(0, np.inf, (1,))

    def __init__(self, length=60, ending="terminated", reward=1.0, tick=1.0, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self._length, self._ending, self._reward, self._tick = length, ending, reward, tick

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._t += 1
        flags = (self._t == self._length and self._ending == ending for ending in ("terminated", "truncated"))
        return np.float32([self._t * self._tick]), self._reward, *flags, {}


class Unrepeatable(Clock):
    """Ignores its seed."""

    def step(self, action):
        _, *rest = super().step(action)
        return np.random.default_rng().random(1, np.float32), *rest


class Fatal(Clock):
    """Kills its process at step 7 of an episode, once for each file that is in `folder`."""

    def __init__(self, folder):
        super().__init__(length=10)
        self._folder = Path(folder)

    def step(self, action):
        if self._t == 7 and (fuse := next(self._folder.iterdir(), None)):
            fuse.unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def env_id(kind):
    return f"{__name__}:{kind.__name__}-v0"


for kind in (Cue, Clock, Unrepeatable, Fatal):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
