"""Recording a PettingZoo parallel environment as it is used."""

# ruff: noqa: E402
import copy
import uuid
from collections.abc import Hashable, Mapping
from typing import Any

from replaystore.store import InvalidError, Store
from replaystore.store.errors import import_extra
from replaystore.store.spaces import leaves
from replaystore.store.values import plain_tags
from replaystore.store.writer import Writer

import_extra("pettingzoo", "pettingzoo")

from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

__all__ = ["RecordParallel"]


class RecordParallel(BaseParallelWrapper):
    """Commits each agent's steps as an episode of its own, with the tag "agent". A game's episodes share a group.

    `store` is one store for all agents or, where their spaces differ, a dict with a store for each. Agents that the
    dict leaves out are not recorded. It never reseeds.
    """

    def __init__(
        self, env: ParallelEnv, store: Store | Mapping[Any, Store], tags: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(env, ParallelEnv):
            raise InvalidError(
                f"RecordParallel needs a parallel environment, not {env!r:.80}; use the game's parallel_env(), or "
                "pettingzoo.utils.aec_to_parallel"
            )
        super().__init__(env)
        stores = list(store.values()) if isinstance(store, Mapping) else [store]
        if not stores or not all(hasattr(each, "writer") for each in stores):  # a served store is no Store
            raise InvalidError(f"store must be a Store, or a dict with one for each agent, not {store!r:.80}")
        self._store, self._tags = store, plain_tags(tags)
        self._writers: dict[Hashable, Writer] = {}  # of the agents that have an open episode
        self._latest: dict[Hashable, Any] = {}
        self._game: dict[str, Any] = {}
        self._checked: set[Hashable] = set()

        possible = getattr(env, "possible_agents", None)  # a game that makes up its agents has none
        if possible is not None and isinstance(store, Mapping) and (unknown := store.keys() - set(possible)):
            raise InvalidError(f"there is a store for {unknown.pop()!r}, but the agents are {possible!r:.200}")
        for agent in possible or ():
            self._store_of(agent)

    def _store_of(self, agent: Hashable) -> Store | None:
        store = self._store.get(agent) if isinstance(self._store, Mapping) else self._store
        if store is None or agent in self._checked:
            return store
        if store.extra_spaces:
            raise InvalidError(f"RecordParallel can't fill the extras {list(store.extra_spaces)}; use store.writer()")
        for name, space, stored in (
            ("observation", self.env.observation_space(agent), store.observation_space),
            ("action", self.env.action_space(agent), store.action_space),
        ):
            if {leaf[:2] for leaf in leaves(space)} != {leaf[:2] for leaf in leaves(stored)}:
                raise InvalidError(
                    f"the {name} space of {agent!r}, {space}, doesn't fit the store's {stored}; where agents differ, "
                    "pass a dict with a store for each"
                )
        self._checked.add(agent)
        return store

    def _begin(self, observations: Mapping[Any, Any]) -> None:
        """Open an episode for each live agent that has none: all at a reset, and later those who join."""
        for agent in self.env.agents:
            if agent not in self._writers and agent in observations and (store := self._store_of(agent)):
                name = agent if isinstance(agent, str | int) else str(agent)
                writer = store.writer({**self._tags, "agent": name})
                writer.reset(observations[agent], **self._game)
                self._writers[agent] = writer
        self._latest = copy.deepcopy({agent: observations[agent] for agent in self._writers})

    def _abandon(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._abandon()
        observations, infos = self.env.reset(seed=seed, options=options)
        self._game = {"seed": seed, "group": uuid.uuid4().hex}
        self._begin(observations)
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, Any, Any, Any, Any]:
        taken = copy.deepcopy(actions)  # a game may change them in place
        try:
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            live = set(self.env.agents)
            for agent, writer in list(self._writers.items()):
                terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
                # Some games show a dead agent nothing. Its last reward counts, and nothing bootstraps from there.
                obs = observations.get(agent, self._latest[agent] if terminated else None)
                is_whole = obs is not None and taken.get(agent) is not None
                if is_whole:
                    writer.step(taken[agent], obs, rewards.get(agent, 0.0), terminated, truncated)
                elif terminated or truncated:
                    writer.end("terminated" if terminated else "truncated")
                if terminated or truncated or not is_whole or agent not in live:
                    self._writers.pop(agent).close()
            # Some games go on listing an agent that is done.
            done = {agent for flags in (terminations, truncations) for agent, flag in flags.items() if flag}
            self._begin({agent: obs for agent, obs in observations.items() if agent not in done})
        except BaseException:
            self._abandon()  # the game has moved on, so a later step would join the wrong observations
            raise
        return observations, rewards, terminations, truncations, infos

    def close(self) -> None:
        self._abandon()
        self.env.close()
