"""Selections: which windows a sampler draws."""

from dataclasses import dataclass
from typing import Any

from replaystore.sampler.draws import Draws, EvenDraws, WeightedDraws
from replaystore.sampler.passes import Passes
from replaystore.sampler.population import Population
from replaystore.store.errors import InvalidError
from replaystore.store.values import file_name, real_number, whole_number


@dataclass(frozen=True)
class Uniform:
    """Every window is equally likely, each draw on its own."""

    def _start(self, population: Population) -> Draws:
        return EvenDraws(population)


@dataclass(frozen=True)
class Recent:
    """Like `Uniform`, among the windows that start in the store's latest `steps` steps."""

    steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number(self.steps, "steps"))

    def _start(self, population: Population) -> Draws:
        population.newest = self.steps
        return EvenDraws(population)


@dataclass
class Prioritized:
    """Draws in proportion to priority ** alpha, where a priority is |error| + eps. Only `beta` can be changed.

    With a name, the priorities live in the store and outlive the process, and one live sampler owns them.
    Without one they are in memory, and part of the sampler's state. New steps get the highest priority so far.
    """

    name: str | None = None
    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __setattr__(self, field: str, value: Any) -> None:
        if field != "beta" and (field in self.__dict__ or field not in self.__dataclass_fields__):
            raise InvalidError(f"only beta can be changed, not {field}; make a new Prioritized and a new Sampler")
        if field != "name":
            value = real_number(value, field, 0)
        elif value is not None:
            file_name(value, "a priority set")
        self.__dict__[field] = value

    def _start(self, population: Population) -> Draws:
        return WeightedDraws(population, self)


@dataclass(frozen=True)
class Epochs:
    """Shuffled epochs: no window comes twice until all that the store held when the epoch began have come."""

    def _start(self, population: Population) -> Draws:
        return Passes(population, by_episode=False)


@dataclass(frozen=True)
class ByEpisode:
    """Fills a batch from few episodes: all the windows of a random one, in order, before any of the next.

    What doesn't fit starts the next batch, and no episode comes twice until all have come.
    """

    def _start(self, population: Population) -> Draws:
        return Passes(population, by_episode=True)


Selection = Uniform | Recent | Prioritized | Epochs | ByEpisode
