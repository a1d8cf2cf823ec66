"""What the first release pickled loads, and goes on as it would have."""

import contextlib
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

from replaystore.sampler import Batch
from replaystore.store import Store
from tests.format_1.write_pickles import folder_of_fixed_length

SAMPLERS = ["uniform", "prioritized", "recent", "by_episode", "epochs", "filtered", "hindsight", "mix"]


@pytest.fixture(autouse=True)
def unpacked():
    with folder_of_fixed_length() as top, contextlib.chdir(top):
        with tarfile.open(Path(__file__).with_name("pickled.tar.xz")) as archive:
            archive.extractall(filter="data")
        for file in Path().glob("*.pkl"):
            file.write_bytes(file.read_bytes().replace(Path("folder.txt").read_bytes(), Path(top).name.encode()))
        yield


def load(name):
    return pickle.loads(Path(f"{name}.pkl").read_bytes())


def test_a_store_and_a_snapshot():
    stores = load("stores")
    assert [(len(store), store.readonly) for store in stores] == [(20, False), (20, True), (10, True)]
    stores[0].delete(0)
    assert [len(store) for store in stores] == [15, 15, 10]
    stores[0].close()


def test_an_episode_and_its_listing():
    episode, listed = load("episodes")
    assert episode.rewards.tolist() == [2, 2.25, 2.5, 2.75, 3]
    assert episode.observations["observation"][:, 0].tolist() == list(range(20, 26))
    for each in (episode, listed):
        assert (each.id, each.length, each.ending, each.tags) == (2, 5, "truncated", {"n": 2})


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_draws_the_batch_that_was_next(name):
    batch, expected = load(name).sample(8), load(f"{name}-next")
    assert isinstance(expected, Batch)
    np.testing.assert_equal(dict(batch), dict(expected))


@pytest.mark.parametrize("saved", ["buffer", "model"])
def test_stable_baselines_learns_on(saved):
    sb3 = pytest.importorskip("stable_baselines3")
    import gymnasium

    if saved == "model":
        model = sb3.DQN.load("model", gymnasium.make("CartPole-v1"))
    else:
        model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, learning_starts=0, policy_kwargs={"net_arch": [4]})
        model.load_replay_buffer("buffer")
    assert sorted(model.replay_buffer.sample(8).rewards[:, 0].tolist()) == [1] * 4 + [7] * 4  # half are demos
    model.learn(8)
    model.replay_buffer.close()
    assert len(Store("replay", readonly=True)) == 40
