"""A policy with the memory that it needs to play: the latest frames and the recurrent state of each environment."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Env, Space

from replaystore.store.errors import InvalidError, StateError
from replaystore.store.spaces import flatten, leaves, unflatten
from replaystore.store.values import cast
from replaystore.trainers.collection.open_episodes import row_of
from replaystore.trainers.networks.policies import Policy, Turn, mask_of

log = logging.getLogger(__name__)

Info = Mapping[str, Any] | None


class DivergedError(StateError):
    """Numbers have stopped being finite."""

    @classmethod
    def of(cls, what: str) -> Self:
        return cls(
            f"Training has diverged: {what} is not finite. The last checkpoint is from before that. Lower the learning "
            "rate or set grad_clip, and run again."
        )


class Agents:
    """One agent for each of `count` environments, which act in one batch."""

    def __init__(self, policy: Policy, space: Space, frame_stack: int | None, count: int) -> None:
        self._policy, self._space, self._stacked = policy, space, frame_stack is not None
        self._device = next((weight.device for weight in policy.parameters()), torch.device("cpu"))
        self._frames = [np.zeros((count, frame_stack or 1, *leaf.shape), leaf.dtype) for leaf in leaves(space)]
        self._mask = mask_of(policy)
        self._allowed = np.zeros((count, self._mask.size if self._mask else 0), bool)
        self.state = torch.zeros(count, policy.state_size, device=self._device)

    def begin(self, env: int, obs: Any, info: Info) -> None:
        for frames, part in zip(self._frames, flatten(self._space, obs, "obs"), strict=True):
            frames[env] = part
        if self._mask:
            self._allowed[env] = self._mask.of_step(obs, info)
        self.forget(env)

    def forget(self, env: int) -> None:
        if self._policy.state_size:
            self.state[env] = 0

    def frames(self) -> list[torch.Tensor]:
        """The bytes of the observations and masks that each agent will act on next, for a checkpoint."""
        arrays = [*self._frames, self._allowed] if self._mask else self._frames
        return [torch.from_numpy(frames.reshape(-1).view(np.uint8)) for frames in arrays]

    def load_frames(self, saved: list[torch.Tensor]) -> None:
        for frames, content in zip(self.frames(), saved, strict=True):
            frames.copy_(content)

    def observe(self, env: int, obs: Any, info: Info) -> None:
        for frames, part in zip(self._frames, flatten(self._space, obs, "obs"), strict=True):
            if self._stacked:
                frames[env, :-1] = frames[env, 1:]
            frames[env, -1] = part
        if self._mask:
            self._allowed[env] = self._mask.of_step(obs, info)

    @torch.no_grad()
    def act(self, envs: list[int], rng: np.random.Generator | None, steps: int = 0) -> Any:
        """An action for each of `envs`, which are in rising order. Without `rng`, the best."""
        rows = slice(None) if len(envs) == self.state.shape[0] else envs
        parts = (frames[rows] if self._stacked else frames[rows, 0] for frames in self._frames)
        obs = unflatten(
            self._space, [part if part.dtype.hasobject else torch.from_numpy(part).to(self._device) for part in parts]
        )
        turn = Turn(rng, steps, self.state[rows], self._allowed[rows] if self._mask else None)
        if self._mask and not self._allowed[rows].any(1).all():
            raise InvalidError(f"action_mask: {self._mask.name} is missing or allows no action, and one is due.")
        actions = self._policy.act(obs, turn)
        if self._policy.state_size:
            self.state[rows] = turn.state
        if not isinstance(actions, dict | tuple):
            self._check(actions, rows, len(envs))
        return actions

    def _check(self, actions: Any, rows: Any, count: int) -> None:
        name = type(self._policy).__name__
        if not isinstance(actions, np.ndarray) or actions.shape[:1] != (count,):
            got = f"one of shape {actions.shape}" if isinstance(actions, np.ndarray) else f"a {type(actions).__name__}"
            raise InvalidError(f"{name}.act must return a NumPy array with a row for each observation, not {got}.")
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise DivergedError.of("an action")
        if self._mask and not self._mask.allows(self._allowed[rows], actions):
            raise InvalidError(f"{name}.act chose an action that action_mask forbids. It must go by turn.action_mask.")


class Agent:
    """A trained policy that plays one episode at a time. Get one from `load_agent`.

    Call `act` with each observation in turn, and `reset` between episodes. The agent stacks frames and keeps a
    recurrent state itself.
    """

    policy: Policy
    """The torch module that acts."""

    def __init__(
        self, policy: Policy, space: Space, frame_stack: int | None, wrap: Callable[[Env], Env] | None = None
    ) -> None:
        self.policy, self._wrap = policy, wrap
        self._space, self._agents = space, Agents(policy, space, frame_stack, 1)
        self._begun, self._is_wrapped = False, wrap is None

    def wrap(self, env: Env) -> Env:
        """Return `env` inside the run's `wrappers`, whose statistics stay as training left them."""
        self._is_wrapped = True
        return self._wrap(env) if self._wrap else env

    def reset(self) -> None:
        """Forget the episode so far. The next observation is a new one's first."""
        self._begun = False

    def act(self, obs: Any, info: Info = None) -> Any:
        """Return the best action for one observation, in the environment's units.

        `info` is needed only if the run's `action_mask` is in it. Raises `InvalidError` if `obs` doesn't fit the space.
        """
        if not self._is_wrapped:
            log.warning("This agent acts on what its run's wrappers return. To get that, use env = agent.wrap(env).")
            self._is_wrapped = True
        if info is None and (mask := mask_of(self.policy)) and mask.is_info:
            raise InvalidError(f"This agent takes its action mask from {mask.name}, so call act(obs, info).")
        for leaf, part in zip(leaves(self._space), flatten(self._space, obs, "obs"), strict=True):
            cast(part, leaf.shape, np.dtype("float64"), "obs")
        (self._agents.observe if self._begun else self._agents.begin)(0, obs, info)
        self._begun = True
        return row_of(self._agents.act([0], None), 0)
