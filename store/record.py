"""Recording a Gymnasium environment as it is used."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from replaystore.store.errors import InvalidError
from replaystore.store.spaces import flatten, leaves, unflatten
from replaystore.store.store import Store
from replaystore.store.values import whole_number


class Record:
    """Wraps an environment or a vector environment, and commits each of its steps to a store. It never reseeds.

    `frame_stack` says that the environment stacks that many frames; the store then gets only the newest of each stack.
    """

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Any:
        if cls is Record:
            return object.__new__(_RecordVectorEnv if isinstance(env, VectorEnv) else _RecordEnv)
        return object.__new__(cls)

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        store: Store,
        tags: Mapping[str, Any] | None = None,
        *,
        frame_stack: int | None = None,
        counter: str | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise InvalidError(f"Record needs a Gymnasium environment or vector environment, not {env!r:.80}")
        if not hasattr(store, "vector_writer"):  # a served store is no Store
            raise InvalidError(f"Record needs a store, not {store!r:.80}; open one with Store(path, ...)")
        self._store = store
        self._stack = () if frame_stack is None else (whole_number(frame_stack, "frame_stack"),)
        if store.extra_spaces:
            raise InvalidError(f"Record can't fill the extras {list(store.extra_spaces)}; use store.writer() instead")
        if isinstance(env, VectorEnv):
            self._check_spaces(env.single_observation_space, env.single_action_space)
            self._writer: Any = store.vector_writer(env.num_envs, tags, counter=counter)
        else:
            self._check_spaces(env.observation_space, env.action_space)
            self._writer = store.writer(tags, counter=counter)
        super().__init__(env)  # type: ignore[call-arg]

    def _check_spaces(self, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> None:
        for name, space, stored, stack in (
            ("observation", observation_space, self._store.observation_space, self._stack),
            ("action", action_space, self._store.action_space, ()),
        ):
            shapes = {leaf.keys: leaf.shape for leaf in leaves(space)}
            if shapes != {leaf.keys: stack + leaf.shape for leaf in leaves(stored)}:
                advice = "; with frame_stack, create the store with the space of one frame" if stack else ""
                raise InvalidError(f"the environment's {name} space {space} doesn't fit the store's {stored}{advice}")

    @contextlib.contextmanager
    def _all_or_interrupted(self) -> Iterator[None]:
        """Once the environment has moved on unrecorded, a later step would join the wrong observations."""
        try:
            yield
        except BaseException:
            self._writer._abandon()
            raise

    def _newest(self, obs: Any, axis: int) -> Any:
        if not self._stack:
            return obs
        space = self._store.observation_space
        return unflatten(space, (np.take(part, -1, axis) for part in flatten(space, obs, "obs")))


def _kept(action: Any) -> Any:
    """An environment may change its action in place."""
    return action.copy() if type(action) is np.ndarray else action if np.isscalar(action) else copy.deepcopy(action)


class _RecordEnv(Record, gymnasium.Wrapper):
    _ended = False

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """Gymnasium builds environments again from this, as its checker does. Those are not recorded."""
        return self.env.spec

    @property
    def _resets_itself(self) -> bool:
        env = self.env
        while isinstance(env, gymnasium.Wrapper) and not isinstance(env, gymnasium.wrappers.Autoreset):
            env = env.env
        return isinstance(env, gymnasium.Wrapper)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with self._all_or_interrupted():
            obs, info = self.env.reset(seed=seed, options=options)
            self._writer.reset(self._newest(obs, 0), seed)
        self._ended = False
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = _kept(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        try:
            if self._ended and self._resets_itself:
                self._writer.reset(self._newest(obs, 0))
            else:
                self._writer.step(taken, self._newest(obs, 0), reward, terminated, truncated)
        except BaseException:
            self._writer._abandon()  # as `_all_or_interrupted` does, without its cost on every step
            raise
        self._ended = bool(terminated or truncated)
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._writer.close()
        self.env.close()


class _RecordVectorEnv(Record, VectorWrapper):
    _awaiting_reset: np.ndarray | bool = False  # in next-step mode: whose next step is only a reset

    @property
    def _mode(self) -> AutoresetMode:
        # Environments of one class may share their metadata, so the attribute is the better witness.
        known = getattr(self.env.unwrapped, "autoreset_mode", None)
        return AutoresetMode(known or self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def _seeds(self, seed: Any) -> Any:
        """Only the generic vector environments give each member a seed that would replay it alone."""
        if not isinstance(seed, int | np.integer):
            return seed
        generic = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return [seed + number for number in range(self.num_envs)] if generic else None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # before the environment pops it
        with self._all_or_interrupted():
            obs, info = self.env.reset(seed=seed, options=options)
            self._writer.reset(self._newest(obs, 1), self._seeds(seed), mask=mask)
        self._awaiting_reset = False if mask is None else self._awaiting_reset & ~mask
        return obs, info

    def _with_final(self, obs: Any, ended: np.ndarray, info: dict[str, Any]) -> Any:
        if "final_obs" not in info:
            raise InvalidError("a vector environment in same-step mode must give info['final_obs'] when episodes end")
        space = self._store.observation_space
        parts = [np.array(part) for part in flatten(space, obs, "obs")]
        for env in np.flatnonzero(ended):
            for part, final in zip(parts, flatten(space, info["final_obs"][env], "final_obs"), strict=True):
                part[env] = final
        return unflatten(space, parts)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        taken, mode = _kept(actions), self._mode
        with self._all_or_interrupted():  # when one member raises, others have already stepped
            obs, rewards, terminated, truncated, info = self.env.step(actions)
            ended = np.logical_or(terminated, truncated)
            skipped = np.broadcast_to(self._awaiting_reset, ended.shape)
            begun = ended if mode is AutoresetMode.SAME_STEP else skipped
            reached = self._with_final(obs, ended, info) if mode is AutoresetMode.SAME_STEP and ended.any() else obs
            self._writer.step(taken, self._newest(reached, 1), rewards, terminated, truncated, mask=~skipped)
            if begun.any():
                self._writer.reset(self._newest(obs, 1), mask=begun)
        self._awaiting_reset = ended if mode is AutoresetMode.NEXT_STEP else False
        return obs, rewards, terminated, truncated, info

    def close(self, **options: Any) -> None:
        self._writer.close()
        self.env.close(**options)
