"""Proximal policy optimization (Schulman et al., 2017), feed-forward or recurrent.

A train batch is a run of windows: the part of one fragment that lies in one episode. Advantages are computed over each
window. With an LSTM each is then cut into chunks, which start from the state that the policy had when it acted.

    fragment   | 50 51 .. 59  0  1 .. 39 |      episodes of 60 steps, fragments of 50
    windows    | 50 51 .. 59| 0  1 .. 39 |
    chunks     | 50 .. 59 --| 0 .. 19| 20 .. 39|     max_seq_len 20; -- is padding

That layout follows from the batch's `is_first`, which stays on the host, so that no shape is read back from a GPU.
"""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from replaystore.trainers.algorithms.learner import Learner, TensorBatch, UpdateResult
from replaystore.trainers.config import value_at
from replaystore.trainers.config.options import PPOConfig
from replaystore.trainers.networks import Blueprint, RunningMoments, StochasticPolicy, Trunk, Turn, masked, rows_of

STATE = "recurrent_state"
_STEPS_AT_ONCE = 4096


class ActorCritic(StochasticPolicy):
    """The recurrent state is the policy's, followed by that of the value's own layers."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        config = cast(PPOConfig, blueprint.config)
        self.value_trunk = None if config.model.vf_share_layers else Trunk(blueprint)
        self.value_head = nn.Linear(self.trunk.width, 1)
        self.state_size = self.trunk.state_size * (1 if self.value_trunk is None else 2)
        gains = {self.head: 0.01, self.value_head: 1.0}
        for trunk in filter(None, (self.trunk, self.value_trunk)):
            stacked = [*trunk.layers, *trunk.head_layers]
            gains |= {layer: math.sqrt(2) for layer in stacked if isinstance(layer, nn.Linear)}
        for layer, gain in gains.items():
            nn.init.orthogonal_(layer.weight, gain)  # type: ignore[arg-type]
            nn.init.zeros_(layer.bias)

    def unroll(self, obs: Any, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, values and final states, for sequences laid out as `Trunk.unroll` takes them."""
        size = self.trunk.state_size
        features, after = self.trunk.unroll(obs, state[:, :size])
        value_features = features
        if self.value_trunk is not None:
            value_features, value_after = self.value_trunk.unroll(obs, state[:, size:])
            after = torch.cat([after, value_after], 1)
        return self.head(features), self.value_head(value_features).squeeze(1), after

    def forward(self, obs: Any, state: Tensor | None = None) -> Tensor:
        """With an LSTM and no state, `obs` is one sequence from the start of an episode."""
        state = self.head.weight.new_zeros(1, self.state_size) if state is None else state
        return self.head(self.trunk.unroll(obs, state[:, : self.trunk.state_size])[0])

    def act(self, obs: Any, turn: Turn) -> np.ndarray:
        if not self.state_size:
            return super().act(obs, turn)
        output, _, turn.state = self.unroll(obs, turn.state)
        return self.actions.choose(masked(output, turn.action_mask), turn.rng)


class _Minibatch(NamedTuple):
    rows: Tensor  # of the train batch, as (chunks, length)
    mask: Tensor  # which of them are real, on the host
    kept: Tensor | None  # the places of those in the flattened rows, if there is padding
    real: Tensor  # their rows
    state: Tensor
    action: Tensor
    log_prob: Tensor
    advantage: Tensor
    ceiling: Tensor  # min(A * ratio, A * clipped ratio) is min(A * ratio, A + clip * |A|)
    value_target: Tensor


class PPO(Learner):
    config_class = PPOConfig
    policy_class = ActorCritic
    config: PPOConfig
    policy: ActorCritic
    kl_factor: Tensor

    def build(self) -> None:
        self.return_moments = RunningMoments(()).to(self.device)
        self.register_buffer("kl_factor", torch.tensor(1.0, device=self.device))
        self.optimizer = self.policy_optimizer()

    def update(self, batch: TensorBatch) -> UpdateResult:
        """Many gradient steps, which can take minutes. If the run is stopped among them, they are all undone."""
        before, random_state = _copied(self.state()), torch.get_rng_state()
        try:
            with self.policy.acting():
                with_targets = self._with_targets(batch)
            return self._learn(with_targets, batch["is_first"])
        except BaseException:
            self.load_state(before)
            torch.set_rng_state(random_state)
            raise

    @torch.no_grad()
    def _with_targets(self, batch: TensorBatch) -> dict[str, Any]:
        """The policy has not changed since it took these steps, so its log-probabilities need not be stored."""
        config, policy = self.config, self.policy
        state = batch.get(STATE, torch.zeros(len(batch["t"]), 0, device=self.device))
        log_prob, value, next_value = (torch.empty_like(batch["reward"]) for _ in range(3))
        ends = batch["is_first"].roll(-1)
        parts = torch.arange(len(state), device=self.device).split(_STEPS_AT_ONCE)
        for rows, part_ends in zip(parts, ends.split(_STEPS_AT_ONCE), strict=True):
            self.check_stop()
            output, value[rows], after = policy.unroll(rows_of(batch["obs"], rows), state[rows])
            log_prob[rows] = policy.actions.log_prob(masked(output, _allowed(batch, rows)), batch["action"][rows])
            if len(last := self.on_device(part_ends.nonzero()[:, 0])):
                next_value[rows[last]] = policy.unroll(rows_of(batch["next_obs"], rows[last]), after[last])[1]
        is_last = self.on_device(ends)
        next_value = torch.where(is_last, next_value, value.roll(-1))

        reward = batch["reward"]
        if config.normalize_rewards:
            self.return_moments.update(batch["running_return"])
            reward = (reward * (self.return_moments.variance + 1e-8).rsqrt()).clamp(-10, 10)
        deltas = reward + batch["discount"] * next_value - value
        advantage = discounted_sums(deltas, config.lambda_ * batch["discount"] * ~is_last)
        self.update_filter(batch)
        added = {STATE: state, "log_prob": log_prob, "advantage": advantage, "value_target": advantage + value}
        return {**batch, **added, "is_first": is_last.roll(1)}

    def _learn(self, batch: TensorBatch, is_first: Tensor) -> UpdateResult:
        config = self.config
        clip, entropy_coeff = value_at(config.clip_param, self.steps), value_at(config.entropy_coeff, self.steps)
        history: dict[str, list[Tensor]] = defaultdict(list)
        for epoch, minibatches in enumerate(self._epochs(batch, is_first, clip), 1):
            for minibatch in minibatches:
                self.check_stop()
                for name, value in self._step(batch, minibatch, entropy_coeff, epoch == config.num_epochs).items():
                    history[name].append(value.detach())

        stats = {name: torch.stack(values).double().mean() for name, values in history.items()}
        if config.kl_coeff:
            is_high, is_low = stats["kl"] > 2 * config.kl_target, stats["kl"] < config.kl_target / 2
            self.kl_factor *= 1 + 0.5 * is_high - 0.5 * is_low
        return UpdateResult(stats)

    def _epochs(self, batch: TensorBatch, is_first: Tensor, clip: float) -> Iterator[Iterable[_Minibatch]]:
        """A minibatch that holds the whole batch is made once, as only a user's loss can depend on its order."""
        config = self.config
        rows, mask = chunks(is_first, config.model.max_seq_len if config.model.use_lstm else 1)
        for epoch in range(config.num_epochs):
            order = torch.randperm(len(rows))
            if config.minibatch_chunks or not config.model.use_lstm:
                parts = order.split(config.minibatch_chunks or config.minibatch_size)
            else:
                parts = order.tensor_split(min(len(rows), math.ceil(len(batch["t"]) / config.minibatch_size)))
            minibatches = (self._minibatch(batch, rows[part], mask[part], clip) for part in parts)
            if len(parts) == 1 and not self.has_extra_loss:
                yield from itertools.repeat(list(minibatches), config.num_epochs - epoch)
                return
            yield minibatches

    def _minibatch(self, batch: TensorBatch, rows: Tensor, mask: Tensor, clip: float) -> _Minibatch:
        """`rows` and `mask` are on the host."""
        rows = self.on_device(rows)
        kept = None if mask.all() else self.on_device(mask.flatten().nonzero()[:, 0])
        real = rows.flatten() if kept is None else rows.flatten().index_select(0, kept)
        action, log_prob, advantage, value_target = (
            batch[key][real] for key in ("action", "log_prob", "advantage", "value_target")
        )
        if len(real) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        state, ceiling = batch[STATE].index_select(0, rows[:, 0]), advantage + clip * advantage.abs()
        return _Minibatch(rows, mask, kept, real, state, action, log_prob, advantage, ceiling, value_target)

    def _step(self, batch: TensorBatch, part: _Minibatch, entropy_coeff: float, reports_kl: bool) -> dict[str, Tensor]:
        config, policy = self.config, self.policy
        output, value, _ = policy.unroll(rows_of(batch["obs"], part.rows.flatten()), part.state)
        if part.kept is not None:
            output, value = output.index_select(0, part.kept), value.index_select(0, part.kept)
        output = masked(output, _allowed(batch, part.real))

        log_ratio = policy.actions.log_prob(output, part.action) - part.log_prob
        ratio = log_ratio.exp()
        policy_loss = -(part.advantage * ratio).clamp_max(part.ceiling).mean()
        if config.vf_clip_param:
            value_loss = (value - part.value_target).square().clamp(max=config.vf_clip_param).mean()
        else:
            value_loss = functional.mse_loss(value, part.value_target)
        with torch.set_grad_enabled(bool(entropy_coeff)):
            entropy = policy.actions.entropy(output).mean()
        stats = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)

        loss = policy_loss.add(value_loss, alpha=config.vf_loss_coeff)
        if entropy_coeff:
            loss = loss - entropy_coeff * entropy
        if config.kl_coeff or reports_kl:
            kl = (ratio - 1 - log_ratio).mean()
            if reports_kl:
                stats["kl"] = kl
            if config.kl_coeff:
                loss = loss + (config.kl_coeff * self.kl_factor.double()).float() * kl
        if self.has_extra_loss:
            minibatch = rows_of(batch, part.rows if config.model.use_lstm else part.real)
            if config.model.use_lstm:
                minibatch["mask"] = self.on_device(part.mask)
            loss = self.with_extra_loss(loss, minibatch, stats)
        self.optimizer.minimize(loss)
        return stats


def _copied(state: Any) -> Any:
    """As `copy.deepcopy`, which is slow with small tensors."""
    if isinstance(state, Tensor):
        return state.clone()
    if not isinstance(state, dict | list):
        return copy.deepcopy(state)
    twin = copy.copy(state)
    for key in list(state) if isinstance(state, dict) else range(len(state)):
        twin[key] = _copied(state[key])
    return twin


def _allowed(batch: TensorBatch, rows: Tensor) -> Tensor | None:
    return batch["action_mask"][rows] if "action_mask" in batch else None


def discounted_sums(terms: Tensor, decay: Tensor) -> Tensor:
    """sums[i] = terms[i] + decay[i] * sums[i + 1]. Each pass doubles the number of terms that a sum has taken in."""
    sums, decay, reach = terms.to(torch.float64, copy=True), decay.double(), 1
    while reach < len(sums):
        sums[:-reach] += decay[: len(sums) - reach] * sums[reach:]
        decay, reach = decay[:-reach] * decay[reach:], 2 * reach
    return sums.to(terms.dtype)


def chunks(is_first: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The rows of each chunk, (chunks, length), and which of them are real. No chunk spans two windows."""
    row = torch.arange(len(is_first), device=is_first.device)
    place = row - torch.where(is_first, row, 0).cummax(0).values
    starts = row[place % length == 0]
    ends = torch.cat([starts[1:], row[-1:] + 1])[:, None]
    rows = starts[:, None] + row[: int((ends[:, 0] - starts).max())]
    return torch.min(rows, ends - 1), rows < ends
