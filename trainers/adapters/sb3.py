"""A replay buffer for Stable-Baselines3's DQN, SAC, TD3 and DDPG."""

# ruff: noqa: E402
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import Space, spaces

from replaystore.sampler import Batch, Mix, Sampler, Sequences, Transitions, Uniform
from replaystore.sampler.batch import map_arrays
from replaystore.store import InvalidError, StateError, Store
from replaystore.store.errors import import_extra
from replaystore.store.writer import VectorWriter
from replaystore.trainers.adapters.folding import fold
from replaystore.trainers.adapters.sources import Sources

import_extra("stable_baselines3", "sb3")

from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape, is_image_space
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["StoreReplayBuffer"]


def _by_key(value: Any) -> dict[Any, Any]:
    """Stable-Baselines3 nests observations one level at most."""
    return dict(value.items()) if isinstance(value, Mapping) else {None: value}


class _Layout:
    """Stable-Baselines3 moves an image's channels to the front. The store has them where the environment does."""

    def __init__(self, space: Space, store: Store | None, obs: Any) -> None:
        parts = _by_key(space)
        images = {key: part.shape for key, part in parts.items() if is_image_space(part)}
        if store is not None:
            stored = _by_key(store.observation_space)
            self._moved = [key for key in images if key in stored and stored[key].shape != images[key]]
        elif obs is not None:  # what it has moved is a view, whose channels are still adjacent in memory
            self._moved = [key for key in images if np.argmin(_by_key(obs)[key].strides[1:]) == 0]
        else:
            self._moved = list(images)
        for key in self._moved:
            parts[key] = spaces.Box(0, 255, (*images[key][1:], images[key][0]), np.uint8)
        self.space = parts[None] if None in parts else spaces.Dict(list(parts.items()))

    def _move(self, obs: Any, source: int, destination: int) -> Any:
        parts = _by_key(obs)
        parts.update({key: np.moveaxis(parts[key], source, destination) for key in self._moved})
        return parts.get(None, parts)

    def for_store(self, obs: Any) -> Any:
        return self._move(obs, 1, -1)

    def for_model(self, obs: Any) -> Any:
        return self._move(obs, -1, 1)


def _fingerprints(obs: Any) -> list[list[bytes]]:
    """For each environment, what tells its observation from any other, NaN or not."""
    parts = [part for _, part in sorted(_by_key(obs).items())]
    return [[part[env].tobytes() for part in parts] for env in range(len(parts[0]))]


class StoreReplayBuffer(ReplayBuffer):
    """Pass it as `replay_buffer_class`, with `replay_buffer_kwargs={"path": ...}`. Each step is committed as it comes.

    `n_steps`, `gamma` and `handle_timeout_termination` mean what they do for Stable-Baselines3's own buffers. `input`
    maps offline files or stores, and "sampler" for the store at `path`, to their shares of each batch; `input_config`
    has the options for importing the files. It pickles as these settings, without any step.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: str | os.PathLike[str] | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        tags: Mapping[str, Any] | None = None,
        input: Mapping[str, float] | None = None,
        input_config: Mapping[str, Any] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidError("leave optimize_memory_usage out: a store holds each observation once in any case")
        self._sources = Sources(path, buffer_size, tags, input, input_config)
        self._window = Transitions(n_steps, 1.0 if gamma is None else gamma)
        if n_steps > 1 and gamma is None:
            raise InvalidError("put gamma beside n_steps in replay_buffer_kwargs: a buffer is not told the model's")
        # The base class's constructor would allocate the whole buffer in memory.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)  # type: ignore[assignment]
        self.buffer_size, self.n_envs = max(self._sources.capacity // n_envs, 1), n_envs
        self.device, self.optimize_memory_usage = get_device(device), False
        self.handle_timeout_termination = handle_timeout_termination
        self._forget()

    def _forget(self) -> None:
        self._opened: tuple[Store, _Layout] | None = None
        self._writer: VectorWriter | None = None
        self._latest: list[list[bytes] | None] = []  # where each environment's open episode stands
        self._samplers: dict[bool, Sampler | Mix] = {}

    def _open(self, obs: Any = None) -> tuple[Store, _Layout]:
        if self._opened is None:
            layout = _Layout(self.observation_space, self._sources.existing(), obs)
            self._opened = self._sources.open(layout.space, self.action_space), layout
        return self._opened

    @property
    def store(self) -> Store:
        return self._open()[0]

    def size(self) -> int:
        """As in Stable-Baselines3, the transitions held for each environment."""
        return len(self._sources.existing() or ()) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        store = self._sources.existing()
        return store is not None and len(store) == store.capacity

    @property
    def pos(self) -> int:  # type: ignore[override]
        store = self._sources.existing()
        return store.num_added // self.n_envs % self.buffer_size if store else 0

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        store, layout = self._open(obs)
        done = np.asarray(done, bool).reshape(-1)
        if self._writer is None or len(self._latest) != len(done):
            if self._writer is not None:
                self._writer.close()
            self._writer, self._latest = store.vector_writer(len(done), self._sources.tags), [None] * len(done)
        obs, next_obs = layout.for_store(obs), layout.for_store(next_obs)

        # Nothing tells a buffer of a reset between two calls of learn(), or of a step that a callback cut off.
        begun = [now != before for now, before in zip(_fingerprints(obs), self._latest, strict=True)]
        self._latest = [None] * len(done)
        if any(begun):
            self._writer.reset(obs, mask=begun)

        action = np.reshape(action, (len(done), *self.action_space.shape))  # type: ignore[misc]
        if isinstance(self.action_space, spaces.Box):
            low, high = self.action_space.low, self.action_space.high
            action = low + 0.5 * (action + 1.0) * (high - low)
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        self._writer.step(action, next_obs, np.reshape(reward, -1), done & ~truncated, truncated)
        self._latest = [None if ended else now for now, ended in zip(_fingerprints(next_obs), done, strict=True)]

    def _draw(self, batch_size: int, env: VecNormalize | None) -> Batch:
        n_steps, gamma = int(self._window.n_step), self._window.gamma
        by_step = n_steps > 1 and env is not None and env.norm_reward  # it clips each step's reward, not their sum
        if by_step not in self._samplers:
            seed = int(np.random.randint(1 << 31))  # from the generator that the model's seed sets
            window = Sequences(n_steps) if by_step else self._window
            self._samplers[by_step] = self._sources.mix(Uniform(), window, seed)
        batch = self._samplers[by_step].sample(batch_size)
        batch["reward"] = self._normalize_reward(batch["reward"], env)
        return fold(batch, n_steps, gamma) if by_step else batch

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        _, layout = self._open()
        batch = self._draw(batch_size, env)

        def tensor(array: np.ndarray) -> torch.Tensor:
            return self.to_torch(np.ascontiguousarray(array[:, None] if array.ndim == 1 else array), copy=False)

        action = batch["action"]
        if isinstance(self.action_space, spaces.Box):
            low, high = self.action_space.low, self.action_space.high
            action = (2.0 * ((action - low) / (high - low)) - 1.0).astype(np.float32, copy=False)
        obs, next_obs = (self._normalize_obs(layout.for_model(batch[key]), env) for key in ("obs", "next_obs"))
        done = batch["terminated"] if self.handle_timeout_termination else batch["terminated"] | batch["truncated"]
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(
            observations=map_arrays(tensor, obs),
            actions=tensor(action.reshape(-1, self.action_dim)),
            next_observations=map_arrays(tensor, next_obs),
            dones=tensor(done.astype(np.float32)),
            rewards=tensor(batch["reward"]),
            discounts=tensor(batch["discount"]) if self._window.n_step > 1 else None,  # None is the model's gamma
        )

    def reset(self) -> NoReturn:
        raise StateError(f"reset() would erase {self._sources.path}; to start empty, give the buffer another path")

    def close(self) -> None:
        """Let go of the files until the buffer is next used. Never needed for the steps' safety."""
        self._sources.close()
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None, "_writer": None, "_latest": [], "_samplers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._sources.existing()  # refuses now if the steps are gone
