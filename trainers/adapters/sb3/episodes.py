"""Stable-Baselines3 hands a buffer single transitions. This finds the episodes in them, and writes those."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaystore.store import Store
from replaystore.trainers.adapters.sb3.conversions import Layout, by_key, final_observation


class Step(NamedTuple):
    """The arguments of a buffer's `add`, each with a row for every environment."""

    obs: Any
    next_obs: Any
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    infos: Any


class EpisodeWriter:
    def __init__(self, store: Store, layout: Layout, count: int, tags: Mapping[str, Any] | None) -> None:
        self.count, self._layout, self._stores_infos = count, layout, bool(store.info_spaces)
        self._writer = store.vector_writer(count, tags)
        self._latest: list[list[bytes] | None] = [None] * count  # where each environment's open episode stands
        self._reset_infos: dict[int, Any] = {}  # where the last step ended an episode: as given, and a copy

    def commit(self, step: Step, model: Any) -> np.ndarray:
        """Returns the id of each step's episode, or -1 for an episode that has ended with its first step."""
        writer, done, infos = self._writer, step.done, list(step.infos)
        latest, self._latest = self._latest, [None] * self.count
        next_obs, has_final = _with_finals(step, model) if done.any() else (step.next_obs, True)
        obs, next_obs = self._layout.for_store(step.obs), self._layout.for_store(next_obs)

        # Nothing tells a buffer of a reset between two calls of learn(), or of a step that a callback cut off.
        begun = [now != before for now, before in zip(_fingerprints(obs), latest, strict=True)]
        first_infos = self._first_infos(model, done) if self._stores_infos and model is not None else None
        if any(begun):
            writer.reset(obs, info=first_infos, mask=begun)

        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        episodes = writer.episode_ids
        writer.step(
            step.action,
            next_obs,
            step.reward,
            done & ~truncated,
            truncated,
            info=infos,
            has_final_observation=has_final,
        )
        self._latest = [None if ended else now for now, ended in zip(_fingerprints(next_obs), done, strict=True)]
        return np.maximum(episodes, writer.episode_ids)

    def _first_infos(self, model: Any, done: np.ndarray) -> list[Any]:
        """For each environment, the info of the reset that its episode began with.

        Only the innermost VecEnv has those, and a step that ends an episode replaces the episode's own.
        """
        now, before = model.env.unwrapped.reset_infos, self._reset_infos
        if model.num_timesteps == model.n_envs:  # learn() has reset them all
            before = {}
        self._reset_infos = {env: (now[env], copy.deepcopy(now[env])) for env in np.flatnonzero(done).tolist()}
        kept = (before.get(env, (None, None)) for env in range(len(done)))
        return [copied if done[env] or now[env] is given else now[env] for env, (given, copied) in enumerate(kept)]

    def close(self) -> None:
        self._writer.close()


def _fingerprints(obs: Any) -> list[list[bytes]]:
    """For each environment, what tells its observation from any other, NaN or not."""
    parts = [part for _, part in sorted(by_key(obs).items())]
    return [[part[env].tobytes() for part in parts] for env in range(len(parts[0]))]


def _with_finals(step: Step, model: Any) -> tuple[Any, np.ndarray]:
    """`next_obs` with final observations as the environments gave them, and for each environment whether that is so."""
    parts, known = {key: part.copy() for key, part in by_key(step.next_obs).items()}, np.ones_like(step.done)
    for env in np.flatnonzero(step.done):
        final = final_observation({key: part[env] for key, part in parts.items()}, step.infos[env], model)
        known[env] = final is not None
        for key, part in (final or {}).items():
            parts[key][env] = part
    return parts.get(None, parts), known
