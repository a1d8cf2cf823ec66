"""From a batch of observations, of any space, to one row of features each."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn
from torch.nn import functional

from replaystore.store.errors import InvalidError
from replaystore.store.spaces import Key, blank_rows, flatten, leaf_spaces, leaves, map_arrays, space_leaves, unflatten
from replaystore.trainers.config.options import Config
from replaystore.trainers.networks.layers import RunningMoments
from replaystore.trainers.networks.masks import ActionMask

NetworkFactory = Callable[[spaces.Space], nn.Module]

FILTER_LINK = "_observation_filter"
_NATURE_FILTERS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
_SMALL_FILTERS = [(16, 3, 1), (32, 3, 2)]


def check_is_numeric(observations: spaces.Space, actions: spaces.Space) -> None:
    roles = {"obs": observations, "action": actions}
    if texts := [leaf.label(role) for role, space in roles.items() for leaf in leaves(space) if leaf.text_width]:
        raise InvalidError(
            f"{texts[0]} is text, and a run's networks take only numbers. Wrap the environment to encode the text, or "
            "to leave it out, as gymnasium.wrappers.FilterObservation does."
        )


class SharedParts:
    """What all the networks of one blueprint have in common. The run needs these, and a user's algorithm does not."""

    def __init__(self, config: Config, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._config, self._spaces = config, (observation_space, action_space)
        self.has_encoder = False

    @cached_property
    def filter(self) -> "ObservationFilter | None":
        """One for all the encoders. The policy saves it."""
        return ObservationFilter(self._spaces[0]) if self._config.observation_filter == "MeanStdFilter" else None

    @cached_property
    def link(self) -> "_FilterLink | None":
        return None if self.filter is None else _FilterLink(self.filter)

    @cached_property
    def mask(self) -> ActionMask | None:
        name = self._config.action_mask
        return ActionMask(name, *self._spaces, self._config.frame_stack is not None) if name else None


@dataclass(frozen=True)
class Blueprint:
    """What a run's networks are made from. The run gives one to the policy and to the learner."""

    config: Config
    """The run's options."""
    observation_space: spaces.Space
    """The space of one observation, before `frame_stack`."""
    action_space: spaces.Space
    """The space of one action."""
    network: NetworkFactory | None = None
    """The function of `train(network=...)`, if there is one. `encoder` calls it."""
    _parts: SharedParts = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_is_numeric(self.observation_space, self.action_space)
        object.__setattr__(self, "_parts", SharedParts(self.config, self.observation_space, self.action_space))

    def encoder(self) -> tuple[nn.Module, int]:
        """Return a new module from a batch of observations to features, and the width of those.

        The module applies `observation_filter`, and then the user's `network` or else the default encoder.
        """
        stack = self.config.frame_stack
        seen = batch_space(self.observation_space, stack) if stack else self.observation_space
        encoder = self.network(seen) if self.network else Encoder(self.observation_space, self.config)
        if not isinstance(encoder, nn.Module):
            raise InvalidError(f"network must return a torch.nn.Module, not {type(encoder).__name__}.")
        _put_before(encoder, None)
        with torch.no_grad():
            features = encoder.eval()(map_arrays(torch.from_numpy, blank_rows(seen, 2)))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            raise InvalidError("The module from network must turn a batch of observations into (batch, features).")
        _put_before(encoder, self._parts.link)
        self._parts.has_encoder = True
        return encoder.train(), features.shape[1]


def parts_of(blueprint: Blueprint) -> SharedParts:
    return blueprint._parts  # noqa: SLF001 (as an attribute, it would be promised to users)


@dataclass
class _FilterLink:
    filter: "ObservationFilter"
    is_shared: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FilterLink":
        return self if self.is_shared else _FilterLink(copy.deepcopy(self.filter, memo))


@contextmanager
def sharing_filter(blueprint: Blueprint) -> Iterator[None]:
    """A deep copy of a network that is made meanwhile, as a target is, goes on reading the blueprint's filter."""
    if link := parts_of(blueprint).link:
        link.is_shared = True
    yield
    if link:
        link.is_shared = False


def _put_before(encoder: nn.Module, link: _FilterLink | None) -> None:
    """As a hook, so that the encoder's weights keep their names. A user's may be one that has a filter already."""
    if link and FILTER_LINK not in vars(encoder):
        encoder.register_forward_pre_hook(_filtered)
    if link or FILTER_LINK in vars(encoder):
        vars(encoder)[FILTER_LINK] = link


def _filtered(encoder: nn.Module, arguments: tuple[object]) -> tuple[object]:
    return arguments if (link := vars(encoder)[FILTER_LINK]) is None else (link.filter(*arguments),)


def rows_of(batch: Any, rows: Tensor) -> Any:
    """Return these `rows` of a tensor, or of each tensor in nested dicts and tuples."""
    return map_arrays(lambda column: column[rows], batch)


class Encoder(nn.Module):
    """Convolves images, makes categories one-hot, flattens the rest, and joins them all."""

    def __init__(self, space: spaces.Space, config: Config) -> None:
        super().__init__()
        self._space = space
        self.parts = nn.ModuleList(_part(leaf, config) for leaf in leaf_spaces(space))
        self._is_plain = isinstance(space, spaces.Box) and isinstance(self.parts[0], _Flat)

    def forward(self, obs: Any) -> Tensor:
        if self._is_plain:  # for a small network, each call of a module counts
            return _flat(obs)
        features = [part(leaf) for part, leaf in zip(self.parts, flatten(self._space, obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def is_image(space: spaces.Space) -> bool:
    """Bytes on a grid of at least 8 by 8, with or without channels."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) not in (2, 3):
        return False
    return min(sorted(space.shape)[-2:]) >= 8


def is_convolved(space: spaces.Space, config: Config) -> bool:
    is_grid = isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3
    return is_image(space) or (is_grid and bool(config.model.conv_filters))


def is_standardised(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_image(space)


def _part(space: spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete, config: Config) -> nn.Module:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    return _Convolutions(space, config) if is_convolved(space, config) else _Flat()


def _flat(x: Tensor) -> Tensor:
    return (x if x.ndim == 2 else x.reshape(len(x), -1)).float()


class _Flat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _flat(x)


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(np.int64)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)
        self._width = int(sizes.sum())

    def forward(self, x: Tensor) -> Tensor:
        places = x.reshape(-1, len(self.offsets)).long() + self.offsets
        return torch.zeros(len(places), self._width, device=x.device).scatter_(1, places, 1.0).view(len(x), -1)


class _Convolutions(nn.Module):
    """The shortest axis of three holds the channels, and stacked frames become further channels."""

    def __init__(self, space: spaces.Box | spaces.MultiBinary, config: Config) -> None:
        super().__init__()
        self._shape = (*space.shape, 1)[:3]
        self._channels_last = self._shape[2] <= self._shape[0]
        self._scale = 1 / float(space.high.max() or 1) if is_image(space) else 1.0  # type: ignore[union-attr]
        channels, *size = np.roll(self._shape, 1).tolist() if self._channels_last else self._shape
        channels *= config.frame_stack or 1
        filters = config.model.conv_filters or (_NATURE_FILTERS if min(size) >= 36 else _SMALL_FILTERS)
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in filters:
            size = ((np.array(size) - kernel) // stride + 1).tolist()
            if min(size) < 1:
                raise InvalidError(f"model.conv_filters leave nothing of an image of {space.shape}. Use smaller ones.")
            self.layers.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels = outputs

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1, *self._shape)
        x = (x.movedim(-1, 2) if self._channels_last else x).flatten(1, 2).float() * self._scale
        for layer in self.layers:
            x = functional.relu(layer(x), inplace=True)
        return x.flatten(1)


class ObservationFilter(nn.Module):
    """Standardises the Box parts of an observation that are not images."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._space = space
        self.parts = nn.ModuleList(
            RunningMoments(leaf.shape) if is_standardised(leaf) else nn.Identity() for leaf in leaf_spaces(space)
        )

    def moments(self) -> dict[tuple[Key, ...], RunningMoments]:
        """By the keys that lead to each standardised part."""
        pairs = zip(space_leaves(self._space), self.parts, strict=True)
        return {keys: part for (keys, _), part in pairs if isinstance(part, RunningMoments)}

    def update(self, obs: Any) -> None:
        for keys, part in self.moments().items():
            part.update(reduce(operator.getitem, keys, obs).float().reshape(-1, *part.mean.shape))

    def forward(self, obs: object) -> object:
        pairs = zip(self.parts, flatten(self._space, obs), strict=True)
        return unflatten(self._space, (part(leaf) for part, leaf in pairs))
