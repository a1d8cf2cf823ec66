"""Hindsight relabelling: pretend that a goal which the episode did reach was the one desired."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from replaystore.sampler.batch import Batch, map_arrays
from replaystore.sampler.chance import Generator, below, fraction
from replaystore.sampler.gathering import Gatherer, subfields
from replaystore.store import layout as at
from replaystore.store import spaces
from replaystore.store.errors import InvalidError
from replaystore.store.links import next_row, previous_row
from replaystore.store.memory import Words, index_row, kernel, small
from replaystore.store.schema import Schema
from replaystore.store.values import real_number
from replaystore.store.view import View

STRATEGIES = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class Hindsight:
    """For Dict observations with "achieved_goal" and "desired_goal". Each window gets a new goal with `probability`.

    The goal is what was achieved after the window's last step or a later one ("future"), after the episode's latest
    ("final"), or after any held step of it ("episode"). `reward_fn(achieved, desired)` is given arrays of goals, and
    returns a reward for each pair. The flags and discounts stay as they were stored.
    """

    reward_fn: Callable[[Any, Any], Any]
    _: KW_ONLY
    strategy: str = "future"
    probability: float = 0.8

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise InvalidError(f"reward_fn must be a function of (achieved, desired), not {self.reward_fn!r:.80}")
        if self.strategy not in STRATEGIES:
            raise InvalidError(f"strategy must be one of {STRATEGIES}, not {self.strategy!r}")
        real_number(self.probability, "probability", 0, 1)


@small
def _is_observed(table: Words, row: int) -> bool:
    return row != at.NO_ROW and not index_row(table, row)[at.INFO] & at.NO_OBSERVATION


@kernel
def _pick_goals(table: Words, state: Words, rng: Generator, strategy: int, probability: float, rows: Words) -> None:
    """Replace the last row of each window by the row of its new goal, or by NO_ROW."""
    for k in range(len(rows)):
        row, rows[k] = rows[k], at.NO_ROW
        if fraction(rng) >= probability or not _is_observed(table, row):
            continue
        while strategy == _EPISODE and previous_row(table, state, row) != at.NO_ROW:
            if previous_row(table, state, previous_row(table, state, row)) == at.NO_ROW:
                break
            row = previous_row(table, state, row)
        seen = 0
        while _is_observed(table, row):
            seen += 1
            if strategy == _FINAL or below(rng, seen) == 0:  # a reservoir of one
                rows[k] = row
            row = next_row(table, state, row)


class Relabeller:
    def __init__(self, options: Hindsight, schema: Schema, gatherer: Gatherer) -> None:
        parts = getattr(schema.observation_space, "spaces", None)
        if not isinstance(parts, dict) or ACHIEVED not in parts or DESIRED not in parts:
            raise InvalidError(f"Hindsight needs Dict observations with {ACHIEVED!r} and {DESIRED!r}")
        if spaces.leaves(parts[ACHIEVED]) != spaces.leaves(parts[DESIRED]):
            raise InvalidError(f"{ACHIEVED!r} and {DESIRED!r} must have the same shape and type")
        self._options, self._gatherer = options, gatherer
        self._achieved = subfields(schema.observation_space, schema.obs)[ACHIEVED]

    def relabel(self, view: View, rng: Generator, anchors: np.ndarray, batch: Batch) -> None:
        shape, steps = self._gatherer.shape, self._gatherer.steps_of(view, anchors)
        goals, strategy = steps.max(axis=1), STRATEGIES.index(self._options.strategy)
        _pick_goals(view.chunks.table, view.words, rng, strategy, float(self._options.probability), goals)
        chosen = goals != at.NO_ROW
        changed = (steps != at.NO_ROW) & chosen[:, None]
        if not chosen.any():
            return
        goal_rows = np.broadcast_to(goals[:, None], steps.shape)
        places = changed if shape.has_time else chosen
        desired = self._read(view, goal_rows[changed] if shape.has_time else goals[chosen])

        def put(old: np.ndarray, new: np.ndarray) -> None:
            old[places] = new[:, None] if shape.frames > 1 else new

        for key in {"obs", "next_obs"} & batch.keys():
            map_arrays(put, batch[key][DESIRED], desired)
        if "reward" in batch:
            rewards = np.zeros(steps.shape)
            rewards[changed] = self._rewards(view, steps[changed], goal_rows[changed])
            summed = rewards if shape.has_time else rewards @ shape.gamma ** np.arange(steps.shape[1])
            batch["reward"][places] = summed[places]
        if "prev_reward" in batch:
            index = view.chunks.take(at.INDEX, steps[changed])
            later = changed.copy()
            later[changed] = index[:, at.STEP] > 1
            if later.any():
                batch["prev_reward"][later] = self._rewards(view, index[later[changed], at.PREV], goal_rows[later])

    def _read(self, view: View, rows: np.ndarray) -> Any:
        return self._achieved.read(view, np.ascontiguousarray(rows), rows.shape)

    def _rewards(self, view: View, rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
        rewards = np.asarray(self._options.reward_fn(self._read(view, rows), self._read(view, goals)))
        if rewards.shape not in (rows.shape, (*rows.shape, 1)):
            raise InvalidError(
                f"reward_fn was given {len(rows)} pairs of goals and must return as many rewards, "
                f"not shape {rewards.shape}; reduce over the last axis only"
            )
        return rewards.ravel()
