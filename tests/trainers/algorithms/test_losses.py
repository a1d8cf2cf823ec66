"""The losses that one update reports, against the papers' formulas."""

import copy
import itertools

import pytest
import torch
from gymnasium import spaces

from replaystore.trainers.algorithms.catalogue import LEARNERS
from replaystore.trainers.algorithms.learner import Hooks
from replaystore.trainers.config.reader import read_trials
from replaystore.trainers.networks.encoders import Blueprint

B = 12
ROWS = torch.arange(B)


def setting(algorithm, action_space, **options):
    """A learner whose networks all differ from their targets, a copy of it from before any update, and a batch."""
    torch.manual_seed(0)
    config = read_trials({"algorithm": algorithm, "model": {"fcnet_hiddens": [8]}, "lr": 0, **options})[0].config
    learner = LEARNERS[algorithm](
        Blueprint(config, spaces.Box(-9, 9, (3,)), action_space), torch.device("cpu"), Hooks()
    )
    for weights in learner.parameters():
        weights.data += 0.5 * torch.randn_like(weights)
    action = torch.randint(3, (B,)) if isinstance(action_space, spaces.Discrete) else torch.rand(B, 1)
    batch = dict(obs=torch.randn(B, 3), next_obs=torch.randn(B, 3), action=action, reward=torch.randn(B), t=ROWS)
    batch |= dict(discount=0.9 * (ROWS % 3 > 0), weight=torch.rand(B))
    return learner, copy.deepcopy(learner).requires_grad_(False), batch


def reported(learner, batch, *names):
    stats = learner.update(batch).stats
    return pytest.approx([torch.as_tensor(stats[name]).item() for name in names], rel=1e-4)


@pytest.mark.parametrize(("double", "kind"), [(True, "huber"), (False, "mse")])
def test_dqn(double, kind):
    learner, old, batch = setting("dqn", spaces.Discrete(3), double_q=double, td_error_loss_fn=kind)
    best = (old.policy if double else old.target)(batch["next_obs"]).argmax(1)
    target = batch["reward"] + batch["discount"] * old.target(batch["next_obs"])[ROWS, best]
    error = (old.policy(batch["obs"])[ROWS, batch["action"]] - target).abs()
    losses = error**2 if kind == "mse" else torch.where(error < 1, error**2 / 2, error - 0.5)
    assert [(batch["weight"] * losses).mean().item()] == reported(learner, batch, "loss")


def test_iql():
    learner, old, batch = setting("iql", spaces.Box(-1, 1, (1,)), expectile=0.9, max_advantage_weight=2)
    obs, action, weight = batch["obs"], batch["action"], batch["weight"]
    advantage = old.target_critics(obs, action).amin(0) - old.value(obs)
    target = batch["reward"] + batch["discount"] * old.value(batch["next_obs"])
    expected = [
        (weight * (0.9 - 1.0 * (advantage < 0)).abs() * advantage**2).mean().item(),
        sum((weight * (q - target) ** 2).mean().item() for q in old.critics(obs, action)),
        -(weight * (3 * advantage).exp().clamp(max=2) * old.policy.log_prob(obs, action)).mean().item(),
    ]
    assert expected == reported(learner, batch, "value_loss", "critic_loss", "policy_loss")


@pytest.mark.parametrize("critics", [2, 4])
def test_sacs_target_is_the_least_of_two_critics_less_the_entropy_cost(critics):
    learner, old, batch = setting("sac", spaces.Box(-1, 1, (1,)), num_critics=critics)
    learner.policy.sample = lambda obs: (learner.policy(obs).tanh(), obs[:, 0])
    next_q = old.target_critics(batch["next_obs"], old.policy(batch["next_obs"]).tanh())
    q, candidates = old.critics(batch["obs"], batch["action"]), []
    for one, other in itertools.combinations(next_q, 2):
        value = torch.minimum(one, other) - old.log_alpha.exp() * batch["next_obs"][:, 0]
        error = q - batch["reward"] - batch["discount"] * value
        candidates.append([(0.5 * batch["weight"] * error**2).mean(1).sum().item()])
    losses = [reported(learner, batch, "critic_loss") for _ in range(10)]
    assert all(loss in candidates for loss in losses)
    assert len({candidates.index(loss) for loss in losses}) >= critics - 1


def test_ppo_clips_the_ratio_and_the_value_loss():
    learner, old, batch = setting("ppo", spaces.Discrete(3), clip_param=0.1, vf_clip_param=1)
    state, advantage, target = torch.zeros(B, 0), torch.randn(B), torch.randn(B)
    ratio, (logits, value, _) = torch.linspace(0.5, 1.5, B), old.policy.unroll(batch["obs"], state)
    log_prob = logits.log_softmax(1)[ROWS, batch["action"]] - ratio.log()
    batch |= dict(recurrent_state=state, advantage=advantage, value_target=target, log_prob=log_prob)
    stats = learner._learn(batch, ROWS >= 0).stats
    advantage = (advantage - advantage.mean()) / advantage.std()
    gain = advantage * torch.where(advantage > 0, ratio.clamp(max=1.1), ratio.clamp(min=0.9))
    assert stats["policy_loss"].item() == pytest.approx(-gain.mean().item(), rel=1e-4)
    assert stats["value_loss"].item() == pytest.approx(((value - target) ** 2).clamp(max=1).mean().item(), rel=1e-4)


def test_a_users_loss_gets_a_new_order_and_its_own_mask_in_each_epoch():
    model, seen = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 2}, []
    learner, _, batch = setting("ppo", spaces.Discrete(3), num_epochs=4, model=model)

    def loss(minibatch):
        seen.append((int(minibatch["mask"].sum()), str(minibatch["t"])))
        minibatch["mask"][:, 0] = False
        return torch.zeros(())

    learner._hooks.extra_loss = loss
    learner.update(batch | dict(is_first=ROWS == 0, recurrent_state=torch.zeros(B, learner.policy.state_size)))
    assert [real for real, _ in seen] == [B] * 4 and len(set(seen)) == 4


def test_ppo_divides_rewards_by_the_deviation_of_the_return():
    learner, _, batch = setting("ppo", spaces.Discrete(3), normalize_rewards=True)
    learner.return_moments.count.zero_()
    batch |= dict(discount=torch.zeros(B), is_first=ROWS >= 0, running_return=torch.tensor([-4.0, 4.0]).repeat(B // 2))
    torch.testing.assert_close(learner._with_targets(batch)["value_target"], batch["reward"] / 4)


def test_ppo_takes_actions_of_a_wide_unsigned_type():
    learner, _, batch = setting("ppo", spaces.Discrete(3))
    batch |= dict(recurrent_state=torch.zeros(B, 0), advantage=torch.randn(B))
    batch |= dict(value_target=torch.randn(B), log_prob=-torch.rand(B))
    wide = batch | {"action": batch["action"].to(torch.uint32)}
    torch.testing.assert_close(learner._learn(wide, ROWS >= 0).stats, learner._learn(batch, ROWS >= 0).stats)


@pytest.mark.parametrize("size", [B, 5])
def test_ppos_epochs_end_with_the_weights_of_the_papers_loop(size):
    options = dict(num_epochs=4, minibatch_size=size, clip_param=0.1, entropy_coeff=0.01, vf_loss_coeff=0.3)
    learner, old, batch = setting("ppo", spaces.Discrete(3), optimizer="SGD", lr=0.05, grad_clip=None, **options)
    policy, state = old.policy.requires_grad_(), torch.zeros(B, 0)
    before = policy(batch["obs"], state).log_softmax(1)[ROWS, batch["action"]].detach() + 0.2 * torch.randn(B)
    batch |= dict(recurrent_state=state, advantage=torch.randn(B), value_target=torch.randn(B), log_prob=before)
    with torch.random.fork_rng():
        stats = learner._learn(batch, ROWS >= 0).stats
    optimizer = torch.optim.SGD(policy.parameters(), 0.05)
    for _ in range(4):
        kl = []
        for rows in torch.randperm(B).split(size):
            logits, value, _ = policy.unroll(batch["obs"][rows], state[rows])
            choice, advantage = torch.distributions.Categorical(logits=logits), batch["advantage"][rows]
            ratio = (choice.log_prob(batch["action"][rows]) - before[rows]).exp()
            advantage = (advantage - advantage.mean()) / advantage.std()
            gain = torch.min(advantage * ratio, advantage * ratio.clamp(0.9, 1.1)) + 0.01 * choice.entropy()
            optimizer.zero_grad()
            (0.3 * (value - batch["value_target"][rows]) ** 2 - gain).mean().backward()
            optimizer.step()
            kl.append((ratio - 1 - ratio.log()).mean().item())
    torch.testing.assert_close(learner.policy.state_dict(), policy.state_dict())
    assert stats["kl"].item() == pytest.approx(sum(kl) / len(kl), rel=1e-4)
