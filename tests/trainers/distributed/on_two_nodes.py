"""Tests on a real cluster. test_ray.py runs them, in isolation."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
from gymnasium import spaces
from scipy import stats

from replaystore.sampler import Prioritized
from replaystore.store import InvalidError, StateError, Store
from replaystore.trainers.distributed import ServedStore, ShardedSampler
from tests.trainers.distributed.nodes import TwoNodes

SPACES = spaces.Box(0, np.inf, ()), spaces.Discrete(2)


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(TwoNodes()) as nodes:
        yield nodes


def server_of(path):
    with Store(path, readonly=True) as store:
        (pid,) = set(store.live_writers()) - {os.getpid()}
    return pid


def raylet_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]


def count_up(writer, start, stop):
    for t in range(start, stop):
        writer.step(0, t + 1, 1.0, False, False)


def test_two_shards_sample_as_one_through_a_kill(nodes, tmp_path):
    with pytest.raises(InvalidError, match=r"the cluster has 127\.0\.0\.1"):
        ServedStore(tmp_path / "none", *SPACES, node="CPU")
    with (
        ServedStore(tmp_path / "near", *SPACES, node="near") as near,
        ServedStore(tmp_path / "far", *SPACES, node="far") as far,
    ):
        near.append_episode(1000 + np.arange(11), [0] * 10, [0] * 10)
        writer = far.writer(counter="steps")
        writer.reset(0)
        count_up(writer, 0, 10)
        sampler = ShardedSampler([near, far], Prioritized("p", alpha=1, beta=1, eps=0), seed=0)
        batch = sampler.all()
        sampler.update_priorities(batch, np.where(batch["obs"] >= 1000, 9.0, 2.0))

        victim, stop, acknowledged = server_of(far.path), threading.Event(), 10
        assert raylet_of(victim) != raylet_of(server_of(near.path))
        threading.Timer(0.05, lambda: (os.kill(victim, signal.SIGKILL), stop.set())).start()
        while not stop.is_set():
            count_up(writer, acknowledged, acknowledged := acknowledged + 1)
        count_up(writer, acknowledged, acknowledged := acknowledged + 5)
        assert server_of(far.path) != victim
        assert far.episode(writer.episode_id).observations.tolist() == list(range(acknowledged + 1))
        assert far.counter("steps") == len(far) == acknowledged

        batch = sampler.sample(20_000)
        kinds = np.digitize(batch["obs"], [10, 1000])  # updated on far, new on far, updated on near
        masses = np.array([10 * 2, (acknowledged - 10) * 9, 10 * 9])
        assert stats.chisquare(np.bincount(kinds), 20_000 * masses / masses.sum()).pvalue > 1e-6
        np.testing.assert_allclose(batch["weight"], np.where(kinds, 2 / 9, 1), rtol=1e-6)
        assert all(array.flags.writeable for array in batch.values())
    with pytest.raises(StateError, match="closed"):
        sampler.sample(1)
    writer.close()


@pytest.mark.slow
def test_a_killed_client_loses_nothing_and_its_episode_is_interrupted(nodes, tmp_path):
    from tests.trainers.runs import wait_for

    @ray.remote(resources={"far": 0.1}, num_cpus=0)
    class Client:
        def write(self, store):
            self.writer = store.writer()
            self.writer.reset(0)
            for t in range(7):
                self.writer.step(0, t + 1, 1.0, False, False)
            self.sampler = ShardedSampler(store, Prioritized("p"))
            store.close()  # a copy only lets go
            return os.getpid()

    with ServedStore(tmp_path / "store", *SPACES) as store:
        client = Client.remote()
        pid = ray.get(client.write.remote(store))
        assert [(episode.length, episode.ending) for episode in store.episodes()] == [(7, "open")]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: store.episodes()[0].ending == "interrupted")
        assert len(ShardedSampler(store, Prioritized("p")).all()["id"]) == 7


@pytest.mark.slow
def test_a_server_comes_back_with_its_node(nodes, tmp_path, caplog):
    from tests.trainers.runs import wait_for

    with ServedStore(tmp_path / "store", *SPACES, node="far") as store, store.writer(buffer=4) as writer:
        writer.reset(0)
        count_up(writer, 0, 10)
        victim = server_of(store.path)
        nodes.remove_far()
        wait_for(lambda: not Path(f"/proc/{victim}/exe").exists())  # it answers for a moment after its node has gone
        with ThreadPoolExecutor() as pool:
            writing = pool.submit(count_up, writer, 10, 20)
            wait_for(lambda: "Still waiting" in caplog.text or writing.done())
            nodes.add_far()
            writing.result()
        assert store.episode(writer.episode_id).observations.tolist() == list(range(21))
        assert server_of(store.path) != victim


@pytest.mark.slow
def test_a_run_survives_its_runners_and_its_server(nodes, tmp_path, caplog):
    from replaystore.trainers import train
    from tests.trainers.envs import Fatal, env_id
    from tests.trainers.runs import episodes_of, small, steps_in

    (tmp_path / "fuses").mkdir()
    (tmp_path / "fuses" / "one").touch()
    run_dir, seen = tmp_path / "run", {}

    def meddle(run):
        if run.steps >= 100 and not seen:
            seen.update(ray.available_resources())
            os.kill(server_of(run.store.path), signal.SIGKILL)

    config = small("dqn", env_id(Fatal), str(run_dir), env_config={"folder": str(tmp_path / "fuses")}, steps=203)
    config |= {"num_env_runners": 2, "num_envs_per_env_runner": 2, "rollout_fragment_length": 3}
    config |= {"num_gpus": 0.5, "num_gpus_per_env_runner": 0.25}
    result = train(config | {"executor": "ray"}, callbacks=meddle)

    episodes = episodes_of(run_dir / "store")
    assert result.steps == steps_in(run_dir / "store") == 203
    assert "Restarting env runner" in caplog.text and seen["GPU"] == 2
    assert {episode.tags["runner"] for episode in episodes} == {0, 1}
    assert all(episode.observations[:, 0].tolist() == list(range(episode.length + 1)) for episode in episodes)
    assert sum(episode.ending == "interrupted" for episode in episodes) <= 4 + 2 * 2
    assert ray.is_initialized()
    assert train(config | {"steps": 210, "num_env_runners": 0}).steps == steps_in(run_dir / "store") == 210

    with pytest.raises(InvalidError, match="room for 2 shares of 1"):
        train(config | {"executor": "ray", "steps": 300, "num_env_runners": 3, "num_gpus_per_env_runner": 1})


@pytest.mark.slow
def test_ppo_learns_and_is_evaluated_by_actors(nodes, tmp_path):
    from replaystore.trainers import train
    from tests.trainers.envs import Cue, env_id
    from tests.trainers.runs import small

    config = small("ppo", env_id(Cue), str(tmp_path / "run"), steps=640, lr=0.02, executor="ray", num_env_runners=1)
    config |= {"evaluation_interval": 5, "evaluation_num_workers": 1, "metrics_num_episodes_for_smoothing": 50}
    metrics = train(config).metrics
    assert metrics["updates"] == 20
    assert metrics["episode_reward_mean"] > 0.85  # so the runner has been playing the new weights
    assert metrics["evaluation"]["episode_reward_mean"] == 1
    assert not list(Path(tmp_path).rglob("*.receipts"))
