"""Episodes as users get them: with their steps, without them, and as a list."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import numpy as np

from replaystore.store.display import EPISODES_AT_EACH_END, episodes_html, outline
from replaystore.store.errors import InvalidError, import_extra

Ending = Literal["terminated", "truncated", "open", "interrupted"]


@dataclass(frozen=True, slots=True)
class EpisodeInfo:
    """An episode without its steps, as `Store.episodes` lists it and as a `where` function gets it."""

    id: int
    """The episode's number in its store."""
    length: int
    """The number of its steps, evicted ones included."""
    total_reward: float
    """The undiscounted sum of its rewards, evicted ones included."""
    ending: Ending
    """One of "terminated", "truncated", "open", and "interrupted" if its writer died, closed or reset early."""
    tags: dict[str, Any]
    """Its tags, by name."""
    seed: int | None
    """The seed of its reset, if one was given."""
    first_step: int
    """The first of its steps that the store still holds."""
    group: str | int | None
    """What the episodes of one game's agents have in common, or None."""
    has_final_observation: bool
    """False if the last observation was lost, and the one before stands in for it."""


Where = Callable[[EpisodeInfo], object]


def check_where(where: object) -> None:
    """The commands' `--where` takes text, so text is the likely mistake."""
    if where is not None and not callable(where):
        hint = "; replaystore.tools.Filter(text) makes one from what --where takes" * isinstance(where, str)
        raise InvalidError(f"where must be a function of an episode, not {where!r:.80}{hint}")


@functools.singledispatch
def check_fit(where: Where | None, uuids: Collection[str], episodes: Iterable[EpisodeInfo]) -> None:
    """Before `where` is applied to these stores' episodes. Our own filters register how they can fail to fit them."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Episode(EpisodeInfo):
    """An episode with T of its steps, as `Store.episode` returns it. Values are nested as their spaces are."""

    observations: Any
    """T + 1 observations."""
    actions: Any
    """T actions. Each was taken from the observation with the same index."""
    rewards: np.ndarray
    """T rewards, as float64."""
    extras: dict[str, Any]
    """T values for each extra."""
    infos: dict[str, Any] = field(default_factory=dict)
    """T + 1 values for each info, one for each observation."""
    added: dict[str, np.ndarray] = field(default_factory=dict)
    """T values for each added column."""

    def __repr__(self) -> str:
        facts = [f"{entry.name}={getattr(self, entry.name)!r}" for entry in fields(EpisodeInfo)]
        arrays = [f"{entry.name}={outline(getattr(self, entry.name))}" for entry in fields(self)[len(facts) :]]
        return f"Episode({', '.join(facts + arrays)})"


class EpisodeList(list[EpisodeInfo]):
    """A list of episodes that prints briefly. A slice of one is one too."""

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with a row for each episode, and a column `tags.NAME` for each tag."""
        names = [entry.name for entry in fields(EpisodeInfo) if entry.name != "tags"]
        tags = dict.fromkeys(name for episode in self for name in episode.tags)
        columns: dict[str, Any] = {name: [getattr(episode, name) for episode in self] for name in names}
        columns.update({name: np.array(columns[name], object) for name in ("seed", "group")})  # never through a float
        columns.update({f"tags.{name}": [episode.tags.get(name) for episode in self] for name in tags})
        return import_extra("pandas", "pandas").DataFrame(columns)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return EpisodeList(found) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        ends = EPISODES_AT_EACH_END
        shown = [*self[:ends], f"... {len(self) - 2 * ends:,} more", *self[-ends:]] if len(self) > 2 * ends else self
        return "[" + ",\n ".join(map(str, shown)) + "]"

    def _repr_html_(self) -> str:
        return episodes_html(self)
