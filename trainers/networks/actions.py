"""Between the environment's actions and the networks' outputs, and the distribution that an output stands for."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from replaystore.store.errors import InvalidError

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def masked(output: Tensor, mask: Tensor | np.ndarray | None) -> Tensor:
    """Return logits or Q-values in which the actions that `mask` forbids are finite, but too low ever to be chosen.

    With None for a mask, `output` is returned as it is.
    """
    if mask is None:
        return output
    return output.where(torch.as_tensor(mask, device=output.device), -1e20)


class DiscreteActions(nn.Module):
    """Converts between a Discrete `space` and a network's `output`, which has a logit for each action.

    Any other space raises `InvalidError`.
    """

    size: int
    """The number of actions, which is the width of an output and of an action's features."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not isinstance(space, spaces.Discrete):
            raise InvalidError(f"This algorithm needs Discrete actions, not {space}.")
        self.size, self._start, self._dtype = int(space.n), int(space.start), space.dtype

    def index(self, action: Tensor) -> Tensor:
        """Return each action's place in an output, which counts from 0 whatever the space's `start`."""
        return action.long() - self._start if self._start else action.long()

    def to_env(self, index: np.ndarray) -> np.ndarray:
        """Return the environment's action for each index."""
        return (index + self._start).astype(self._dtype)

    def to_features(self, action: Tensor) -> Tensor:
        """Return the environment's actions as one-hot vectors, such as `Critics` takes."""
        return functional.one_hot(self.index(action), self.size).float()

    def choose(self, output: Tensor, rng: np.random.Generator | None) -> np.ndarray:
        """Return an action of the environment for each row of logits: drawn with `rng`, or with None the best."""
        logits = output.cpu().numpy()
        return self.to_env((logits if rng is None else logits + rng.gumbel(size=logits.shape)).argmax(-1))

    def log_prob(self, output: Tensor, action: Tensor) -> Tensor:
        """Return the log-probability of each of the environment's actions, under its row of logits."""
        return output.log_softmax(-1).gather(-1, self.index(action)[..., None])[..., 0]

    def entropy(self, output: Tensor) -> Tensor:
        """Return the entropy of each row of logits."""
        log_p = output.log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1)


class BoxActions(nn.Module):
    """Converts between a Box `space` and networks, which see a bounded action as a vector in [-1, 1].

    They see an unbounded action flattened, but not scaled. Any other space raises `InvalidError`.
    """

    size: int
    """The number of an action's dimensions, which is the width of its features."""
    bounded: bool
    """Whether every dimension has both bounds."""
    _shift: Tensor
    _scale: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box):
            raise InvalidError(f"This algorithm needs Box actions, not {space}.")
        self.size, self.bounded, self._space = math.prod(space.shape), space.is_bounded(), space
        low, high = (space.low.astype(float), space.high.astype(float)) if self.bounded else (-1.0, 1.0)
        self._center, self._radius = np.ravel((high + low) / 2), np.ravel((high - low) / 2)
        self.register_buffer("_shift", torch.tensor(self._center).float(), persistent=False)
        self.register_buffer("_scale", torch.tensor(self._radius).float().clamp(min=1e-30), persistent=False)

    def to_env(self, scaled: np.ndarray) -> np.ndarray:
        """Return the environment's action for each scaled vector, clipped to the bounds."""
        action = (self._center + self._radius * scaled).reshape(-1, *self._space.shape)
        return action.clip(self._space.low, self._space.high).astype(self._space.dtype)

    def to_features(self, action: Tensor) -> Tensor:
        """Return the environment's actions as scaled vectors, such as `Critics` takes."""
        flat = action.reshape(*action.shape[: action.ndim - len(self._space.shape)], self.size).float()
        return ((flat - self._shift) / self._scale).clamp(-1, 1) if self.bounded else flat

    def mean(self, output: Tensor) -> Tensor:
        """Return the scaled action that a network's output stands for: its `tanh`, if the space is bounded."""
        return output.tanh() if self.bounded else output


class GaussianActions(BoxActions):
    """An output gives the mean of a Gaussian with a learned deviation. Draws are clipped to the bounds."""

    low: Tensor
    high: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.zeros(self.size))
        for name, bound in (("low", space.low), ("high", space.high)):
            self.register_buffer(name, torch.tensor(bound.ravel()).float(), persistent=False)

    def choose(self, output: Tensor, rng: np.random.Generator | None) -> np.ndarray:
        mean = self.mean(output).cpu().numpy()
        if rng is None:
            return self.to_env(mean)
        return self.to_env(mean + self._log_std().exp().cpu().numpy() * rng.standard_normal(mean.shape))

    def log_prob(self, output: Tensor, action: Tensor) -> Tensor:
        """The store holds the clipped action, so one at a bound has the mass of the whole tail beyond it.

        That is the exact likelihood of what the environment received (Fujita and Maeda, 2018).
        """
        log_std = self._log_std()
        z = (self.to_features(action) - self.mean(output)) * (-log_std).exp()
        flat = action.reshape(z.shape).float()
        at_high, at_low = flat >= self.high, flat <= self.low
        tail = torch.special.log_ndtr(torch.where(at_high, -z, z))
        return torch.where(at_high | at_low, tail, -0.5 * z.square() - log_std - LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self, output: Tensor) -> Tensor:
        return (self._log_std() + 0.5 + LOG_ROOT_TWO_PI).sum().expand(output.shape[:-1])

    def _log_std(self) -> Tensor:
        return self.log_std.clamp(-5, 5)


def distribution_for(space: spaces.Space, algorithm: str) -> DiscreteActions | GaussianActions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return GaussianActions(space)
    raise InvalidError(f"{algorithm} needs Discrete or floating-point Box actions, not {space}. Wrap the environment.")
