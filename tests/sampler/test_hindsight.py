import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from replaystore.sampler import Episodes, Hindsight, Prioritized, Sampler, Sequences, Transitions
from replaystore.store import InvalidError, Store

GOAL = spaces.Box(-1, 1000, (1,))
LENGTH = 6


def closeness(achieved, desired):
    return -np.abs(achieved - desired).sum(axis=-1)


@pytest.fixture
def store(tmp_path):
    """Two episodes, interleaved. After step t of episode e, 100 e + t + 1 is achieved; -1 is always desired."""
    with Store(tmp_path / "s", spaces.Dict(achieved_goal=GOAL, desired_goal=GOAL), spaces.Discrete(2)) as store:
        writers = [store.writer(), store.writer()]
        for t in range(LENGTH + 1):
            for e, writer in enumerate(writers):
                obs = {"achieved_goal": [100 * e + t], "desired_goal": [-1]}
                writer.step(0, obs, 5, False, t == LENGTH) if t else writer.reset(obs)
        yield store


@pytest.mark.parametrize(("strategy", "goals"), [("future", [3, 4, 5, 6]), ("final", [6]), ("episode", range(1, 7))])
def test_goals_come_evenly_from_the_strategys_steps(store, strategy, goals):
    batch = Sampler(store, relabel=Hindsight(closeness, strategy=strategy), seed=0).sample(30_000)
    desired = batch["obs"]["desired_goal"][:, 0]
    changed = desired != -1
    assert changed.mean() == pytest.approx(0.8, abs=0.01)
    assert (batch["next_obs"]["desired_goal"][:, 0] == desired).all()
    assert (batch["reward"] == np.where(changed, -abs(batch["next_obs"]["achieved_goal"][:, 0] - desired), 5)).all()
    found, counts = np.unique((desired - 100 * batch["episode_id"])[changed & (batch["t"] == 2)], return_counts=True)
    assert found.tolist() == list(goals)
    assert len(counts) == 1 or stats.chisquare(counts).pvalue > 1e-3
    assert (store.episode(0).observations["desired_goal"] == -1).all()


def test_n_step_sums_the_new_rewards_and_every_frame_has_the_new_goal(store):
    relabel = Hindsight(closeness, strategy="final", probability=1)
    batch = Sampler(store, Prioritized(), Transitions(2, 0.5, 3), where=lambda e: e.id == 0, relabel=relabel).all()
    assert batch["reward"].tolist() == [-5 - 2, -4 - 1.5, -3 - 1, -2 - 0.5, -1, 0]
    assert (batch["obs"]["desired_goal"] == np.full((6, 3, 1), 6)).all()


@pytest.mark.parametrize("window", [Sequences(3, stride=2, burn_in=1), Episodes()], ids=repr)
def test_a_sequence_has_one_goal_and_its_padding_stays_zero(store, window):
    batch = Sampler(store, window=window, relabel=Hindsight(closeness, probability=1), seed=0).sample(200)
    mask, desired = batch["mask"], batch["obs"]["desired_goal"][..., 0]
    before, after = (batch[key]["achieved_goal"][..., 0] for key in ("obs", "next_obs"))
    assert (desired == mask * desired.max(axis=1, keepdims=True)).all()
    assert (desired >= after).all()
    assert (batch["reward"] == mask * (after - desired)).all()
    assert (batch["prev_reward"] == (batch["t"] > 0) * (before - desired)).all()


def test_mistakes_are_named(store, counting):
    with pytest.raises(InvalidError, match="strategy must be one of"):
        Hindsight(closeness, strategy="last")
    with pytest.raises(InvalidError, match="needs Dict observations"):
        Sampler(counting([0]), relabel=Hindsight(closeness))
    with pytest.raises(InvalidError, match="must return as many rewards"):
        Sampler(store, relabel=Hindsight(lambda a, b: np.linalg.norm(a - b), probability=1)).sample(4)
