"""From a joined episode's pieces to the arrays that a store takes."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from replaystore.store.errors import InvalidError
from replaystore.store.files import reserve
from replaystore.store.offline.casting import Cast, casts_for, casts_for_extras, is_continuous, rescaled
from replaystore.store.offline.joining import Joined
from replaystore.store.offline.limits import MiB
from replaystore.store.offline.protocol import REWARD
from replaystore.store.offline.space_json import space_leaves
from replaystore.store.offline.survey import Survey
from replaystore.store.spaces import unflatten

_MAX_HEAP_BYTES = 16 * MiB


@dataclass(frozen=True)
class Spaces:
    observation: Space
    action: Space
    extras: Mapping[str, Space]


@dataclass(slots=True)
class Arrays:
    """An episode's leaves. `observations` has one row more than the others if the final one is known."""

    observations: list[np.ndarray]
    actions: list[np.ndarray]
    rewards: np.ndarray
    extras: list[np.ndarray]

    def after(self, steps: int) -> "Arrays":
        observations, actions, extras = ([a[steps:] for a in g] for g in (self.observations, self.actions, self.extras))
        return Arrays(observations, actions, self.rewards[steps:], extras)

    def arguments(self, spaces: Spaces) -> dict[str, Any]:
        """For `Store.append_episode`."""
        remaining = iter(self.extras)
        return {
            "observations": unflatten(spaces.observation, self.observations),
            "actions": unflatten(spaces.action, self.actions),
            "rewards": self.rewards,
            "extras": {name: unflatten(space, remaining) for name, space in spaces.extras.items()} or None,
            "final_observation": len(self.observations[0]) > len(self.rewards),
        }


class Assembler:
    """For one stream. Making it checks that the stream fits the spaces."""

    def __init__(self, survey: Survey, spaces: Spaces, action_bounds: Space | None, scratch: Path) -> None:
        """With `action_bounds`, the actions are normalised and get scaled to them."""
        self.observations = casts_for("obs", spaces.observation, survey)
        self.actions = casts_for("action", spaces.action, survey)
        self.extras = casts_for_extras(spaces.extras, survey)
        self._reward = Cast(REWARD, (), np.dtype(np.float64))
        self._scratch = scratch
        if action_bounds is not None:
            self._scale_actions(action_bounds, survey)
        assert survey.sample is not None
        for cast in (*self.observations, *self.actions):
            cast(survey.sample.columns[cast.source])

    def _scale_actions(self, bounds: Space, survey: Survey) -> None:
        boxes = {
            cast.source: leaf
            for cast, (_, leaf) in zip(casts_for("action", bounds, survey), space_leaves(bounds), strict=True)
        }
        if len(boxes) < len(list(space_leaves(bounds))):  # one flat column, so the order is the space's
            leaves = [leaf for _, leaf in space_leaves(bounds)]
        else:
            leaves = [boxes[cast.source] for cast in self.actions]
        continuous = [leaf for leaf in leaves if is_continuous(leaf)]
        if (
            continuous
            and not any(leaf.bounded_below.any() for leaf in continuous)
            and survey.stream.action_space is None
        ):  # type: ignore[attr-defined]
            raise InvalidError(
                f"{survey.stream.path} does not hold the action bounds that normalised actions are scaled to. "
                "Name the environment with --env."
            )
        self.actions = [rescaled(cast, leaf) for cast, leaf in zip(self.actions, leaves, strict=True)]

    def arrays(self, episode: Joined) -> Arrays:
        return Arrays(
            [self._gather(cast, episode, episode.has_final_observation) for cast in self.observations],
            [self._gather(cast, episode) for cast in self.actions],
            self._gather(self._reward, episode),
            [self._gather(cast, episode) for cast in self.extras],
        )

    def _gather(self, cast: Cast, episode: Joined, with_final: bool = False) -> np.ndarray:
        pieces = episode.pieces
        if len(pieces) == 1 and not with_final and cast.source in pieces[0].columns:
            return cast(pieces[0].columns[cast.source]).astype(cast.dtype, copy=False)
        rows = allocate((episode.length + with_final, *cast.shape), cast.dtype, self._scratch)
        start = 0
        for piece in pieces:
            column, stop = piece.columns.get(cast.source), start + len(piece)
            if column is not None:
                rows[start:stop] = cast(column)
            else:
                rows[start:stop] = 0 if cast.source == REWARD else filler(cast.dtype)
            start = stop
        if with_final:
            rows[start:] = cast(pieces[-1].columns["next_obs", *cast.source[1:]][-1:])
        return rows


def filler(dtype: np.dtype) -> np.generic:
    """What stands in for an extra that a step lacks."""
    return dtype.type(np.nan if dtype.kind == "f" else 0)


def allocate(shape: tuple[int, ...], dtype: np.dtype, scratch: Path) -> np.ndarray:
    """A file without boundaries is one episode of any size, so a long one is put together on disk."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _MAX_HEAP_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=scratch) as file:
        reserve(file.fileno(), size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
