"""A store, in the shape of Stable-Baselines3's replay buffers."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import logging
import os
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from replaystore.sampler import Batch, Mix, Prioritized, Sampler, Sequences, Transitions, Uniform
from replaystore.store import InvalidError, StateError, Store, UnknownKeyError
from replaystore.store.spaces import map_arrays
from replaystore.trainers.adapters.folding import fold
from replaystore.trainers.adapters.inputs import absolute
from replaystore.trainers.adapters.sb3 import conversions
from replaystore.trainers.adapters.sb3.conversions import Layout
from replaystore.trainers.adapters.sb3.episodes import EpisodeWriter, Step
from replaystore.trainers.adapters.sb3.her import HerOptions, has_goals
from replaystore.trainers.adapters.sources import Sources

log = logging.getLogger(__name__)

_CALLERS = 8  # how many subclasses and wrappers may lie between a model and its buffer
_REVISABLE = 100  # how many calls of add() can be stored anew, when a later one shows the units of their actions


def _model_in(method: str) -> Any:
    """The model whose method of this name is calling the buffer, or None.

    Stable-Baselines3 tells a custom buffer nothing of its `n_steps`, its `gamma` or its environment, and the steps
    that it hands over don't show them. Only the calling thread's frames are read, and none is kept.
    """
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), _CALLERS):
        if frame.f_code.co_name == method and isinstance(model := frame.f_locals.get("self"), OffPolicyAlgorithm):
            return model
    return None


class StoreReplayBuffer(ReplayBuffer):
    """A replay buffer for Stable-Baselines3 that commits each step to a store as it comes.

    Pass it as a model's `replay_buffer_class`, and these as its `replay_buffer_kwargs`:

    - `path`: the store, which is needed. The first step creates it, with `buffer_size` as its capacity.
    - `n_steps`, `gamma`: for n-step returns. They are the model's unless given.
    - `handle_timeout_termination`: if false, time limits are sampled as terminations.
    - `tags`: tags for every episode.
    - `input`: `{source: share}` of each batch, for offline files or stores, and "sampler" for the store at `path`.
    - `input_config`: the options for importing those files.
    - `infos`, `info_defaults`: as for `Store`.
    - `scaled_actions`: whether your own calls of `add` give a Box's actions scaled to between -1 and 1.

    Any of these turns hindsight on:

    - `n_sampled_goal`, `goal_selection_strategy`, `copy_info_dict`: as for `HerReplayBuffer`, but the last must be
      false.
    - `terminated_fn`: as for `Hindsight`.
    - `env`: the `VecEnv` that scores new goals, only for a buffer that has no model.

    The buffer pickles as these settings, without any step. `optimize_memory_usage` raises `InvalidError`.
    """

    _serves_model = _has_own_gamma = False
    _scaled_actions: bool | None = None  # until that is said or shown, they are taken as scaled
    _her: HerOptions | None = None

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
        n_steps: int | None = None,
        gamma: float | None = None,
        tags: Mapping[str, Any] | None = None,
        input: Mapping[str, float] | None = None,
        input_config: Mapping[str, Any] | None = None,
        infos: Mapping[str, Space] | None = None,
        info_defaults: Mapping[str, Any] | None = None,
        scaled_actions: bool | None = None,
        n_sampled_goal: int | None = None,
        goal_selection_strategy: GoalSelectionStrategy | str | None = None,
        copy_info_dict: bool | None = None,
        terminated_fn: Callable[[Any, Any], Any] | None = None,
        env: VecEnv | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise InvalidError("leave optimize_memory_usage out: a store holds each observation once in any case")
        if scaled_actions not in (None, True, False):
            raise InvalidError(f"scaled_actions must be True or False, not {scaled_actions!r:.80}")
        if path is None:
            raise InvalidError("the buffer needs a store: give the model replay_buffer_kwargs={'path': 'replay.zarr'}")
        self._sources = Sources(path, buffer_size, tags, input, input_config, infos, info_defaults)
        self._scaled_actions = scaled_actions
        if (model := _model_in("_setup_model")) is not None:
            self._serves_model, self._has_own_gamma = True, gamma not in (None, model.gamma)
            if n_steps is None:
                n_steps, gamma = model.n_steps, model.gamma if gamma is None else gamma
            # A saved model has this attribute, so that it never goes on with another store by mistake.
            if (known := getattr(model, "replay_store", None)) and known["path"] == str(path):
                self._sources.expect(known["uuid"], "load the model with another path in replay_buffer_kwargs")
        else:
            self._has_own_gamma = gamma is not None
        self._window = Transitions(1 if n_steps is None else n_steps, 1.0 if gamma is None else gamma)
        if self._window.n_step > 1 and gamma is None:
            raise InvalidError("put gamma beside n_steps in replay_buffer_kwargs, or give n_steps to the model instead")
        her_options = n_sampled_goal, goal_selection_strategy, copy_info_dict, terminated_fn
        if any(option is not None for option in (*her_options, env)):
            self._her = HerOptions(observation_space, *her_options)
        if env is not None:
            if model is not None:
                raise InvalidError("leave env out of replay_buffer_kwargs: the buffer uses the model's")
            self.set_env(env)
        self._use_env_of(model)
        # The base class's constructor would allocate the whole buffer in memory.
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)  # type: ignore[assignment]
        self.buffer_size, self.n_envs = max(self._sources.capacity // n_envs, 1), n_envs
        self.device, self.optimize_memory_usage = get_device(device), False
        self.handle_timeout_termination = handle_timeout_termination
        self._forget()

    def set_env(self, env: VecEnv) -> None:
        """Set the environment whose `compute_reward` scores hindsight goals. A model's buffer has the model's."""
        if self._her is None:
            raise InvalidError("only hindsight needs an environment; give the buffer n_sampled_goal to turn that on")
        self._her.set_env(env)

    def _use_env_of(self, model: Any) -> None:
        if self._her is not None and model is not None and model.env is not None:
            self._her.set_env(model.env)

    def _forget(self) -> None:
        self._opened: tuple[Store, Layout] | None = None
        self._writer: EpisodeWriter | None = None
        self._samplers: dict[tuple[Any, ...], Sampler | Mix] = {}
        self._revisable: list[tuple[Step, np.ndarray]] | None = []  # the steps taken as scaled, and their episodes

    def _open(self, obs: Any = None, action: np.ndarray | None = None) -> tuple[Store, Layout]:
        if self._opened is None:
            found, action_space = self._sources.existing(), self.action_space
            layout = Layout(self.observation_space, found, obs)
            if conversions.is_integer_box(action_space):
                are_whole = action is not None and action.dtype.kind != "f" and not self._serves_model
                if not (are_whole if found is None else conversions.is_integer_box(found.action_space)):
                    action_space = conversions.with_fractions(action_space)
            self._opened = self._sources.open(layout.space, action_space), layout
        return self._opened

    def _scale(self, for_model: bool) -> spaces.Box | None:
        """The bounds that -1 and 1 stand for in the actions that come and go, unless those are in their own units."""
        space, are_scaled = self.action_space, self._scaled_actions
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            return None
        if are_scaled is None:
            are_scaled = self._serves_model or not conversions.is_integer_box(self.store.action_space)
        return space if for_model or are_scaled else None

    @property
    def store(self) -> Store:
        """The `Store` at `path`. Reading this opens it, or creates it."""
        return self._open()[0]

    def size(self) -> int:
        """Return the number of transitions held for each environment, as Stable-Baselines3's buffers do."""
        return len(self._sources.existing() or ()) // self.n_envs

    @property
    def full(self) -> bool:  # type: ignore[override]
        """Whether the store holds as many transitions as its capacity."""
        store = self._sources.existing()
        return store is not None and len(store) == store.capacity

    @property
    def pos(self) -> int:  # type: ignore[override]
        """Where Stable-Baselines3's ring buffer would write next, after as many steps as the store has had."""
        store = self._sources.existing()
        return store.num_added // self.n_envs % self.buffer_size if store else 0

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Commit a step of each environment. A model gives a Box's actions scaled; for others, see `scaled_actions`."""
        done, action, reward = np.asarray(done, bool).reshape(-1), np.asarray(action), np.reshape(reward, -1)
        count = len(done)
        obs = conversions.batched(self.observation_space, obs, count, "obs")
        next_obs = conversions.batched(self.observation_space, next_obs, count, "next_obs")
        if isinstance(infos, Mapping) and count > 1 and self._open(obs, action)[0].info_spaces:
            raise InvalidError("to store infos, give add() a list with a dict for each environment")
        infos = [infos or {}] * count if isinstance(infos, Mapping) or not infos else infos
        if (action.size, len(reward), len(infos)) != (count * self.action_dim, count, count):
            raise InvalidError(f"add() got {count} done flags, so it needs that many actions, rewards and infos")
        action = action.reshape(count, *self.action_space.shape)  # type: ignore[misc]

        model = _model_in("_store_transition")
        self._serves_model |= model is not None
        if self._her is not None and model is not None:
            self._her.set_env(model.env)
            self._her.check_env()
        self._open(obs, action)
        step = Step(obs, next_obs, action, reward, done, infos)
        if model is not None or self._scaled_actions is not None or not conversions.is_rescaled(self._scale(False)):
            if self._revisable:  # a model may go on with those episodes
                self._revisable = None
            self._commit(step, model)
        elif conversions.are_unscaled(self.action_space, action):
            self._take_as_unscaled(action)
            self._commit(step)
        else:
            self._commit_as_scaled(step)

    def _commit_as_scaled(self, step: Step) -> None:
        """Scaled is Stable-Baselines3's way, but CleanRL's loops give the same buffers their actions as they are."""
        if self._revisable == []:
            self._close_writer()  # so that these episodes have no other steps
        episodes = self._commit(step)
        if self._revisable is None or len(self._revisable) == _REVISABLE or (episodes < 0).any():
            self._revisable = None
        else:
            self._revisable.append((copy.deepcopy(step), episodes))

    def _take_as_unscaled(self, action: np.ndarray) -> None:
        """The caller's earlier actions only happened to lie between -1 and 1, so their steps are stored anew."""
        if self._revisable is None:
            raise InvalidError(
                f"the actions {action.tolist()!r:.80} are not scaled to between -1 and 1, as this buffer took the "
                "earlier ones to be; scale them, or give the buffer scaled_actions=False. If the earlier ones weren't "
                "scaled either, the store holds them wrongly: give the buffer another path too"
            )
        earlier, self._revisable, self._scaled_actions = self._revisable, None, False
        if earlier:
            self._close_writer()
            for episode in {id for _, episodes in earlier for id in episodes.tolist()}:
                with contextlib.suppress(UnknownKeyError):  # it is evicted
                    self.store.delete(episode)
            for step, _ in earlier:
                self._commit(step)

    def _commit(self, step: Step, model: Any = None) -> np.ndarray:
        """Returns what `EpisodeWriter.commit` does."""
        writer, action = self._writer_for(len(step.done), model), step.action
        if (box := self._scale(model is not None)) is not None:
            action = conversions.unscaled(box, action)
            if conversions.is_integer_box(self.store.action_space) or (
                conversions.is_integer_box(box) and not self._serves_model
            ):
                action = np.where(np.isclose(action, whole := np.rint(action), 1e-6, 1e-4), whole, action)
        return writer.commit(step._replace(action=action), model)

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def _writer_for(self, count: int, model: Any) -> EpisodeWriter:
        if self._writer is None or self._writer.count != count:
            store, layout = self._open()
            if self._her is None and has_goals(self.observation_space) and model is not None:
                log.warning(
                    "The observations have goals, but hindsight is off. Give replay_buffer_kwargs n_sampled_goal=4 to "
                    "relabel as HerReplayBuffer does, or 0 to stay without."
                )
            self._close_writer()
            self._writer = EpisodeWriter(store, layout, count, self._sources.tags)
            if model is not None and (path := model.replay_buffer_kwargs.get("path")) is not None:
                is_its_own = absolute(path, "path") == self._sources.path
                model.replay_store = {"path": str(path), "uuid": store.uuid} if is_its_own else None
        return self._writer

    def _sampler(self, selection: Uniform | Prioritized, by_step: bool) -> Sampler | Mix:
        _, layout = self._open()
        if self._her is not None:
            self._her.check_env()
        key: tuple[Any, ...] = (by_step,)
        if isinstance(selection, Prioritized):
            key += selection.name, selection.alpha, selection.eps, selection.normalize
        if key not in self._samplers:
            if isinstance(selection, Prioritized):
                self.release_priorities()
            seed = int(np.random.randint(1 << 31))  # from the generator that the model's seed sets
            window = Sequences(self._window.n_step) if by_step else self._window
            relabel = None if self._her is None else self._her.hindsight(layout)
            self._samplers[key] = self._sources.mix(dataclasses.replace(selection), window, seed, relabel)
        if isinstance(selection, Prioritized):
            self._sources.set_beta(selection.beta)
        return self._samplers[key]

    def _draw(
        self, batch_size: int, selection: Uniform | Prioritized, env: VecNormalize | None
    ) -> tuple[Batch, Callable[[Any], None]]:
        """A batch of transitions, and what takes their errors."""
        n_steps, gamma = int(self._window.n_step), self._window.gamma
        by_step = n_steps > 1 and env is not None and env.norm_reward  # it clips each step's reward, not their sum
        sampler = self._sampler(selection, by_step)
        batch = sampler.sample(batch_size)
        batch["reward"] = self._normalize_reward(batch["reward"], env)
        return fold(batch, n_steps, gamma) if by_step else batch, functools.partial(sampler.update_priorities, batch)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Return `batch_size` transitions as Stable-Baselines3's samples, normalised by `env` if one is given.

        The draw is always uniform, since the algorithms that call this apply no importance weights. Raises `EmptyError`
        if nothing can be drawn.
        """
        return self._samples(self._draw(batch_size, Uniform(), env)[0], env)

    def sample_by_priority(
        self, batch_size: int, selection: Prioritized, env: VecNormalize | None = None
    ) -> tuple[Any, torch.Tensor, Callable[[Any], None]]:
        """Draw by `selection`, and return the samples, their importance weights, and a function to give the TD errors.

        The samples are as `sample` returns them, and the weights are a column. The selection's `beta` may differ from
        call to call. Any other change releases the earlier priorities.
        """
        if not isinstance(selection, Prioritized):
            raise InvalidError(f"selection must be like Prioritized('my-run'), not {selection!r:.80}")
        batch, report_errors = self._draw(batch_size, selection, env)
        return self._samples(batch, env), self._tensor(batch["weight"]), report_errors

    def release_priorities(self) -> None:
        """Let another sampler own the name that `sample_by_priority` used. The store keeps named priorities."""
        if any(len(key) > 1 for key in self._samplers):
            self._sources.close_samplers()
            self._samplers = {}

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return self.to_torch(np.ascontiguousarray(array[:, None] if array.ndim == 1 else array), copy=False)

    def _samples(self, batch: Batch, env: VecNormalize | None) -> Any:
        (_, layout), tensor = self._open(), self._tensor
        box = self._scale(self._serves_model)
        action = batch["action"] if box is None else conversions.scaled(box, batch["action"])
        obs, next_obs = (self._normalize_obs(layout.for_model(batch[key]), env) for key in ("obs", "next_obs"))
        done = batch["terminated"] if self.handle_timeout_termination else batch["terminated"] | batch["truncated"]
        has_discounts = self._window.n_step > 1 or self._has_own_gamma
        return (DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples)(
            observations=map_arrays(tensor, obs),
            actions=tensor(action.reshape(-1, self.action_dim)),
            next_observations=map_arrays(tensor, next_obs),
            dones=tensor(done.astype(np.float32)),
            rewards=tensor(batch["reward"]),
            discounts=tensor(batch["discount"]) if has_discounts else None,  # None is the model's gamma
        )

    def reset(self) -> NoReturn:
        """Raise `StateError`, since this would erase the store. To start empty, give the buffer another `path`."""
        raise StateError(f"reset() would erase {self._sources.path}; to start empty, give the buffer another path")

    def close(self) -> None:
        """Let go of the store's files until the buffer is next used. Closing is never needed for the steps' safety."""
        self._sources.close()
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None, "_writer": None, "_samplers": {}, "_revisable": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._forget()
        self.__dict__.update(state)
        model = _model_in("load_replay_buffer")  # not left to loading.py, as this very call may be what imports it
        own = getattr(model, "replay_buffer", None)
        is_same_store = isinstance(own, StoreReplayBuffer) and self._sources.move_to(own._sources)  # noqa: SLF001
        if is_same_store and model.replay_buffer_kwargs.keys() - {"path"}:  # the model's options are the later ones
            model.replay_buffer.close()
            self.__dict__.update(own.__dict__)
        self._sources.existing()  # refuses now if the steps are gone
        self._use_env_of(model)
