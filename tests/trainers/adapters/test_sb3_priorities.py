"""PrioritizedDQN, against Stable-Baselines3's own DQN and against losses that are worked out here."""

import copy
import signal

import numpy as np
import pytest
import torch

from replaystore.sampler import Prioritized, Sampler
from replaystore.store import BusyError, InvalidError, Store
from tests.store.processes import die, in_child
from tests.trainers.adapters.envs import CHOICE, DICT, VECTOR

pytest.importorskip("stable_baselines3")

from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from replaystore.trainers.adapters.sb3 import PrioritizedDQN
from tests.trainers.adapters.test_sb3 import model_of, vector_env


def choices(count=1, space=VECTOR):
    return vector_env(count, space, CHOICE)


def priorities(name="sb3"):
    with Store("replay", readonly=True) as store:
        found = store.priorities(name)
    return dict(zip(found["id"].tolist(), found["priority"].tolist(), strict=True))


def watch(model):
    """A list that gets the beta, the samples and the weights of each batch that the model draws."""
    drawn, sample = [], model.replay_buffer.sample_by_priority

    def watched(size, selection, env):
        batch, weights, report_errors = sample(size, selection, env)
        drawn.append((selection.beta, batch, weights))
        return batch, weights, report_errors

    model.replay_buffer.sample_by_priority = watched
    return drawn


def states(obs):
    return [row.tobytes() for row in np.asarray(obs["state"] if isinstance(obs, dict) else obs)]


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_without_weights_an_update_is_that_of_sb3s_dqn(n_steps):
    options = {"n_steps": n_steps, "gamma": 0.5, "learning_rate": 0.01, "max_grad_norm": 0.5, "gradient_steps": 0}
    ours = model_of(PrioritizedDQN, choices(), beta=0, **options).learn(16)
    theirs = model_of(DQN, choices(), {"path": "other"}, **options).learn(1)
    drawn, before = watch(ours), copy.deepcopy(ours.policy.state_dict())
    ours.train(5, 8)
    batches = iter(drawn)
    theirs.replay_buffer.sample = lambda *_, **__: next(batches)[1]
    theirs.train(5, 8)
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict())
    assert not torch.equal(before["q_net.q_net.0.weight"], ours.policy.state_dict()["q_net.q_net.0.weight"])


@pytest.mark.filterwarnings("error:`n_steps")
@pytest.mark.parametrize(
    ("count", "space", "n_steps", "normalized"), [(1, VECTOR, 1, False), (3, DICT, 3, False), (2, VECTOR, 3, True)]
)
def test_weights_reach_the_gradient_and_errors_the_store(count, space, n_steps, normalized):
    env = VecNormalize(choices(count, space), norm_obs=False) if normalized else choices(count, space)
    options = {"alpha": 0.7, "beta": 0.5, "eps": 0.25, "max_grad_norm": 1e9, "gradient_steps": 2}
    model = model_of(PrioritizedDQN, env, n_steps=n_steps, **options).learn(24)
    steps = Sampler(model.replay_buffer.store).all()
    id_of = dict(zip(states(steps["obs"]), steps["id"].tolist(), strict=True))
    before, network, drawn = priorities(), copy.deepcopy(model.q_net), watch(model)
    model.train(1, 16)

    ((_, batch, weights),) = drawn
    ids = [id_of[state] for state in states(batch.observations)]
    expected = torch.tensor([before[id] ** (-0.7 * 0.5) for id in ids])
    torch.testing.assert_close(weights[:, 0], expected / expected.max())
    assert weights.min() < 0.9
    discounts = 0.99 if n_steps == 1 else batch.discounts[:, 0]
    later = model.q_net_target(batch.next_observations).max(1).values.detach() * (1 - batch.dones[:, 0]) * discounts
    sizes = (batch.rewards[:, 0] + later - network(batch.observations)[range(16), batch.actions[:, 0]]).abs()
    network.zero_grad()
    (weights[:, 0] * torch.where(sizes < 1, sizes**2 / 2, sizes - 0.5)).mean().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model.q_net, network)))
    assert priorities() == pytest.approx(before | dict(zip(ids, (sizes + 0.25).tolist(), strict=True)), rel=1e-4)


def test_only_the_prioritized_model_draws_by_priority():
    model = model_of(PrioritizedDQN, choices(), gradient_steps=0).learn(16)
    buffer, selection = model.replay_buffer, Prioritized("sb3", alpha=1)
    batch, _, report_errors = buffer.sample_by_priority(400, selection)
    favourite = states(batch.observations)[0]
    report_errors([1e6 * (state == favourite) for state in states(batch.observations)])
    assert set(states(buffer.sample_by_priority(50, selection)[0].observations)) == {favourite}

    model.save_replay_buffer("buffer")
    plain, before = DQN("MlpPolicy", choices(), buffer_size=1, learning_starts=0), priorities()
    plain.load_replay_buffer("buffer")
    for each in (buffer, plain.replay_buffer):
        assert len(set(states(each.sample(400).observations))) == 16
    assert plain.learn(4)._n_updates == 1
    assert priorities() == before


def test_beta_rises_to_one_across_a_save_and_a_load():
    model = model_of(PrioritizedDQN, choices(), alpha=0.9, priority_set="mine", learning_starts=0)
    first = watch(model)
    model.learn(40, lambda *_: model.num_timesteps <= 16)
    model.save("model")
    before = priorities("mine")
    loaded = PrioritizedDQN.load("model", choices())  # while the first still exists
    second = watch(loaded)
    loaded.replay_buffer.sample_by_priority(1, Prioritized("mine", 0.9), None)
    assert (loaded.alpha, priorities("mine")) == (0.9, before) and len(set(before.values())) > 3
    loaded.learn(40 - 17, reset_num_timesteps=False)
    assert [beta for beta, *_ in first + second[1:]] == pytest.approx([0.4 + 0.6 * t / 40 for t in (8, 16, 25, 33, 40)])


def test_a_killed_run_keeps_the_priorities_of_its_last_update():
    def learn(path, ends):
        model = model_of(PrioritizedDQN, choices(2), {"path": path})

        def on_step(*_):
            if model.num_timesteps == 20:
                model.save(f"{path}-model")
            return model.num_timesteps < 70 or ends()

        model.learn(999, on_step)
        return model.replay_buffer.store.priorities("sb3")["priority"].tolist()

    unbroken = learn("unbroken", lambda: False)
    assert in_child(learn, "replay", die) == -signal.SIGKILL
    assert list((before := priorities()).values()) == unbroken and len(set(unbroken)) > 8
    model = PrioritizedDQN.load("replay-model", choices(3)).learn(1, reset_num_timesteps=False)
    after = priorities()
    assert len(after) == len(model.replay_buffer.store) == 68 + 24
    assert 0 < sum(after[id] != pytest.approx(before.get(id, max(unbroken))) for id in after) <= model.batch_size


def test_demonstrations_have_their_share_and_no_priorities():
    Store("demos", VECTOR, CHOICE).append_episode(np.zeros((3, 3)), [0, 1], [99, 99])
    model = model_of(PrioritizedDQN, choices(), {"input": {"demos": 1, "sampler": 3}}, batch_size=16)
    drawn = watch(model)
    model.learn(32)
    _, batch, weights = drawn[-1]
    assert weights[batch.rewards == 99].tolist() == [1] * 4
    assert 1 < max(priorities().values()) < 20


def test_one_name_has_one_learner_at_a_time():
    model, other = (model_of(PrioritizedDQN, choices()) for _ in range(2))
    with pytest.raises(BusyError, match="another name"):
        model.learn(24, lambda *_: model.num_timesteps < 20 or other.learn(16))
    assert other.learn(16)._n_updates == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replay_buffer_class": ReplayBuffer}, "which a ReplayBuffer lacks"),
        ({"replay_buffer_kwargs": None}, "needs a store"),
        ({"alpha": -1}, "alpha"),
        ({"beta": "0.4"}, "beta"),
        ({"priority_set": None}, "must be a name"),
        ({"replay_buffer_kwargs": {"path": "replay", "alpha": 0.5}}, "give alpha to PrioritizedDQN itself"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(InvalidError, match=message):
        PrioritizedDQN("MlpPolicy", choices(), **{"replay_buffer_kwargs": {"path": "replay"}, **options})


def test_a_buffer_without_priorities_is_refused_and_so_is_alpha_for_a_buffer():
    DQN("MlpPolicy", choices(), buffer_size=1).save_replay_buffer("buffer")
    model = model_of(PrioritizedDQN, choices())
    with pytest.raises(InvalidError, match="holds a ReplayBuffer"):
        model.load_replay_buffer("buffer")
    with pytest.raises(TypeError, match="alpha"):
        model_of(DQN, choices(), {"alpha": 0.6})
