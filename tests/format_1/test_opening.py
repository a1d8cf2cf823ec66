"""Stores and run folders of format version 1, as the first release wrote them, open whole and go on."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from replaystore.sampler import Prioritized, Sampler
from replaystore.store import Store
from replaystore.store.offline import import_source
from replaystore.store.verify import verify
from replaystore.trainers import evaluate, train
from tests.format_1.contents import ACTIONS, EXTRAS, OBSERVATIONS, RUNS, STOPPED_AT, action, extras, observation, reward
from tests.trainers.runs import episodes_of, lines_of, weights_of

AGENT = {"agent": "é", "nested": {"a": [1, 2.5, None]}, "success": True}
# id, first_step, length, ending, seed, group, tags
HELD = [
    (0, 2, 5, "terminated", None, None, {}),
    (1, 581, 600, "truncated", 7, None, {"by": "one"}),
    (2, 0, 4, "terminated", 2**62, "game", {"checked": True}),
    (3, 0, 4, "truncated", None, "game", AGENT),
    (5, 0, 4, "terminated", None, None, {"by": "one"}),
    (6, 0, 3, "truncated", None, None, {}),
    (7, 0, 3, "interrupted", None, None, {}),
]
IN_THE_SNAPSHOT = [
    (0, 2, 5, "terminated", None, None, {}),
    (1, 214, 600, "truncated", 7, None, {"by": "one"}),
    (2, 0, 4, "terminated", 2**62, "game", {"by": "one"}),
    (3, 0, 4, "truncated", None, "game", AGENT),
    (4, 0, 3, "terminated", None, None, {"by": "one"}),
]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("written.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def row(values, index):
    if isinstance(values, dict):
        return {key: row(part, index) for key, part in values.items()}
    return tuple(row(part, index) for part in values) if isinstance(values, tuple) else values[index]


def assert_holds(store, expected):
    listed = [(e.id, e.first_step, e.length, e.ending, e.seed, e.group, e.tags) for e in store.episodes()]
    assert listed == expected
    assert len(store) == sum(length - first for _, first, length, *_ in expected)
    for id, first, length, *_ in expected:
        episode = store.episode(id)
        assert episode.total_reward == pytest.approx(sum(reward(id, t) for t in range(length)))
        assert episode.has_final_observation == (id != 6)
        for k, t in enumerate(range(first, length + episode.has_final_observation)):
            np.testing.assert_equal(row(episode.observations, k), observation(id, t))
        for k, t in enumerate(range(first, length)):
            found = row((episode.actions, episode.rewards, episode.extras), k)
            np.testing.assert_equal(found, (action(id, t), reward(id, t), extras(id, t)))


@pytest.mark.parametrize("readonly", [True, False])
def test_the_store_opens_whole(readonly):
    assert not verify(Path("store")).problems
    with Store("store", OBSERVATIONS, ACTIONS, capacity=40, extras=EXTRAS, readonly=readonly) as store:
        assert list(store.observation_space) == list(OBSERVATIONS)
        assert_holds(store, HELD)
        assert (store.num_added, store.counter("One é"), store.counter("other")) == (626, 614, 4)
        assert (store.max_bytes, store.snapshots()) == (50_000_000, ["Before/after"])
        assert_holds(store.snapshot("Before/after"), IN_THE_SNAPSHOT)

        assert sorted(store.priority_sets()) == ["Closed", "killed"]
        for name, count in {"Closed": 36, "killed": 39}.items():
            kept = store.priorities(name)
            assert len(kept["t"]) == count
            np.testing.assert_allclose(kept["priority"], 1 + kept["t"])

        batch = Sampler(store, derived={"to_go": None, "length": None}).all()
        lengths = {id: length for id, _, length, *_ in HELD}
        places = list(zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True))
        assert {id for id, _ in places} == {2, 3, 5, 6}
        assert batch["length"].tolist() == [lengths[id] for id, _ in places]
        to_go = [sum(reward(id, k) for k in range(t, lengths[id])) for id, t in places]
        np.testing.assert_allclose(batch["to_go"], to_go, rtol=1e-6)


@pytest.mark.parametrize("name", ["Closed", "killed"])
def test_the_store_is_sampled_and_written_further(name):
    with Store("store") as store:
        batch = Sampler(store, Prioritized(name, alpha=0.5, beta=1), seed=0).sample(200)
        for k, (id, t) in enumerate(zip(batch["episode_id"].tolist(), batch["t"].tolist(), strict=True)):
            np.testing.assert_equal(row(batch["next_obs"], k), observation(id, t + 1))
        old = batch["episode_id"] < 7
        np.testing.assert_allclose(batch["weight"][old], (1 + batch["t"][old]) ** -0.5, rtol=1e-6)

        writer = store.writer()
        writer.resume(7)
        writer.step(action(7, 3), observation(7, 4), reward(7, 3), True, False, extras(7, 3))
        assert_holds(store, [HELD[0], (1, 582, *HELD[1][2:]), *HELD[2:-1], (7, 0, 4, "terminated", None, None, {})])
    assert not verify(Path("store")).problems


def test_an_imported_store_remembers_its_source():
    assert import_source("file.npz", "imported").added == 0
    assert [episode.rewards.tolist() for episode in episodes_of("imported")] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes(name):
    weights, lines = weights_of(name), lines_of(name)
    assert evaluate(name, 1)["episode_len_mean"] == 11
    first = {}

    def note_the_first_move(run):
        if not first:
            first.update(updates=run.updates, weights={key: w.clone() for key, w in run.policy.state_dict().items()})

    result = train(f"{name}.yaml", progress=note_the_first_move)
    assert (result.status, result.steps) == ("finished", 96)
    assert first["weights"].keys() == weights.keys()
    assert all(torch.equal(first["weights"][key], weights[key]) for key in weights)
    assert first["updates"] == {"ppo": 3, "bc": STOPPED_AT}.get(name, STOPPED_AT - 15)
    assert lines_of(name)[: len(lines)] == lines
    assert [line["steps"] for line in lines_of(name)] == [16, 32, 48, 64, 80, 96]
    if name != "bc":
        episodes = episodes_of(f"{name}/store")
        assert sum(episode.length for episode in episodes) == 96
        assert all(episode.length == 11 for episode in episodes[:-2])  # those that were open went on
