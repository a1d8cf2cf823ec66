"""Planted faults are found, what is usual in a store is not, and the filters name just those episodes."""

import pickle
import shlex

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text
from hypothesis import given
from hypothesis import strategies as st

from replaystore.sampler import Sampler
from replaystore.store import EpisodeInfo, InvalidError, Store
from replaystore.tools import Filter
from replaystore.tools.analysis import episode_measures, findings
from replaystore.tools.analysis.episode_measures import Measures
from replaystore.tools.analysis.selecting import filter_of_ids
from tests.tools import demonstrations
from tests.tools.demonstrations import PLANTED


def found_in(store, measures=None):
    episodes, measures = store.episodes(), measures or Measures(store)
    list(measures.follow(episodes))
    return {finding.kind: finding.ids.tolist() for finding in findings.find(episodes, measures)}


def bare(id, length=1, ending="terminated"):
    return EpisodeInfo(id, length, 0.0, ending, {}, None, 0, None, True)


@pytest.mark.parametrize("bound", [1, np.inf])  # an import has no bounds
def test_each_planted_fault_is_found_and_its_filter_names_just_those(cli, tmp_path, bound):
    path = demonstrations.write(tmp_path / "store", bound=bound)
    report = cli("stats", path, "--json").json

    def listed(where):
        return [each["id"] for each in cli("episodes", path, "--where", where, "--json").json]

    assert {each["kind"]: listed(each["where"]) for each in report["findings"]} == PLANTED
    assert [each["episodes"] for each in report["findings"]] == [len(ids) for ids in PLANTED.values()]
    assert [(each["columns"], each["t"]) for each in report["findings"][:3:2]] == [
        (["obs.joints"], 17),
        (["obs.camera"], 0),
    ]
    assert listed(report["suspects"]["keep"]) == sorted(set(range(24)).difference(*PLANTED.values()))


def test_the_printed_filter_works_in_an_export_and_a_sampler(cli, tmp_path):
    path = demonstrations.write(tmp_path / "store")
    option = shlex.split(cli("stats", path).out.splitlines()[-1])
    assert cli("export", path, tmp_path / "kept.npz", *option, "--json").json["episodes"] == 15
    with Store(path) as store:
        sampler = Sampler(store, where=pickle.loads(pickle.dumps(Filter(option[1]))), keys=["episode_id"])
        assert set(sampler.all()["episode_id"]) == set(range(24)).difference(*PLANTED.values())
    assert cli("stats", path, "--filter-of", "duplicate").out == "id in [5, 20]\n"
    assert "Did you mean 'duplicate'" in cli("stats", path, "--filter-of", "duplicates").err


def test_findings_keep_within_the_episodes_that_were_asked_for(cli, tmp_path):
    path = demonstrations.write(tmp_path / "store", lambda id: demonstrations.demonstration(id, 4 if id < 2 else 50))
    (finding,) = cli("stats", path, "--where", "id > 0", "--json").json["findings"]
    assert [each["id"] for each in cli("episodes", path, "--where", finding["where"], "--json").json] == [1]


def test_grippers_goals_and_goal_pictures_are_no_finding(tmp_path):
    with Store(demonstrations.write(tmp_path / "store", demonstrations.demonstration)) as store:
        assert found_in(store) == {}


def test_bang_bang_control_and_a_small_world_are_no_finding(tmp_path):
    random = np.random.default_rng(0)
    with Store(tmp_path / "store", Discrete(9), Box(-1, 1, (1,))) as store:
        for _ in range(40):
            actions = np.where(random.random((8, 1)) < 0.9, 1, -1).astype(np.float32)
            store.append_episode(np.arange(9), actions, np.zeros(8), ending="truncated")
        assert found_in(store) == {}


def test_another_instruction_makes_another_episode(tmp_path):
    with Store(tmp_path / "store", Text(9), Box(-1, 1, ())) as store:
        for said in ("lift", "push", "lift"):
            store.append_episode([said] * 3, np.float32([0.1, 0.2]), [0, 0])
        assert found_in(store) == {"duplicate": [2]}


def test_a_camera_that_is_dead_in_every_episode_and_has_a_codec_s_noise(tmp_path):
    random = np.random.default_rng(0)
    with Store(tmp_path / "store", Box(0, 255, (16, 16), np.uint8), Discrete(9)) as store:
        frames = np.tile(random.integers(200, size=(16, 16), dtype=np.uint8), (301, 1, 1))
        frames[1::2, :2] += 2
        for _ in range(2):
            store.append_episode(frames, random.integers(9, size=300), np.zeros(300), ending="truncated")
        assert found_in(store) == {"frozen_camera": [0, 1]}


@pytest.mark.parametrize(
    ("terminated", "truncated", "found"),
    [
        ([31, 90, 170] + [200] * 57, [], 57),
        ([20] * 300 + [200] * 4, [], 4),
        ([31, 90, 170], [200] * 57, 0),
        ([*range(150, 201)] * 3, [], 0),
        ([200] * 3, [200] * 900, 0),
        ([200] * 9 + [201], [], 0),
    ],
)
def test_terminations_at_a_time_limit(terminated, truncated, found):
    episodes = [bare(0, length) for length in terminated] + [bare(0, length, "truncated") for length in truncated]
    assert sum(len(finding.ids) for finding in findings.time_limit(episodes)) == found


def test_a_time_limit_is_warned_of_and_its_episodes_are_not_left_out(cli, tmp_path):
    with Store(tmp_path / "store", Box(0, 1, ()), Discrete(2)) as store:
        for id, length in enumerate([150, 170] + [200] * 9):
            store.append_episode(np.random.default_rng(id).random(length + 1, np.float32), [0] * length, [1] * length)
    report = cli("stats", store.path, "--json").json
    assert report["warnings"][-1]["kind"] == "one_length" and report["suspects"]["episodes"] == 0
    assert cli("stats", store.path).out.count("9 of 11 terminations fall at length 200") == 1


def test_a_scan_of_interleaved_evicted_episodes_measures_what_numpy_does(tmp_path, monkeypatch):
    monkeypatch.setattr("replaystore.store.reading.pieces.MOST_PIECE_ROWS", 7)
    random = np.random.default_rng(0)
    with Store(tmp_path / "store", Box(-9, 9, (2,)), Box(-np.inf, np.inf, (2,)), capacity=150) as store:
        writers = [store.writer() for _ in range(3)]
        for writer in writers:
            writer.reset(random.random(2, np.float32))
        for _ in range(200):
            writer, ended = writers[random.integers(3)], random.random() < 0.1
            writer.step(random.integers(4, size=2).astype(np.float32), random.random(2, np.float32), 0, ended, False)
            if ended:
                writer.reset(random.random(2, np.float32))
        writers[0].close()
        one_by_one, scanned = Measures(store), Measures(store)
        list(one_by_one.follow(store.episodes()))
        monkeypatch.setattr(episode_measures, "FEW_EPISODES", 0)
        list(scanned.follow(store.episodes()))
        assert len(scanned.records) > 9 and (scanned.records == one_by_one.records).all()
        for record in scanned.records:
            episode = store.episode(int(record["id"]))
            assert (record["obs_low"] == episode.observations.min(0)).all()
            assert (record["at_high"] == (episode.actions == episode.actions.max(0)).sum(0)).all()


def test_only_news_is_read_and_a_rollback_is_news(tmp_path):
    with Store(demonstrations.write(tmp_path / "store", episodes=3)) as store:
        measures = Measures(store)
        assert found_in(store, measures) == {} and list(measures.follow(store.episodes())) == []
        store.snapshot("before").close()
        length = store.episode(0).length
        store.append_episode(*demonstrations.demonstration(0), ending="truncated")
        assert found_in(store, measures) == {"duplicate": [3]}
        store.rollback("before")
        store.append_episode(*demonstrations.demonstration(99, length), ending="truncated")
        assert found_in(store, measures) == {}


def test_an_episode_that_goes_while_it_is_read_is_passed_over(tmp_path):
    with Store(demonstrations.write(tmp_path / "store", episodes=4)) as store:
        measures, episodes = Measures(store), store.episodes()
        store.delete([1, 2])
        list(measures.follow(episodes))
        assert measures.records["id"].tolist() == [0, 3]


@given(st.sets(st.integers(0, 40)))
def test_a_filter_of_ids_accepts_just_those(ids):
    accepts = Filter(filter_of_ids(sorted(ids)))
    assert {id for id in range(42) if accepts(bare(id))} == ids


def test_a_third_of_100_000_episodes_fit_in_an_argument_and_a_damaged_copy_is_refused():
    ids = np.flatnonzero(np.random.default_rng(0).random(100_000) < 0.33).tolist()
    where = filter_of_ids(ids)
    rest = Filter(f"not ({where})")
    assert len(where) < 30_000 and [id for id in range(100_000) if not rest(bare(id))] == ids
    with pytest.raises(InvalidError, match="cut short"):
        Filter(where[:1000] + where[1400:])


@pytest.mark.parametrize(("text", "message"), [("id in [9..1]", "lowest"), ("id in [0..99999999999]", "2,000,000")])
def test_wrong_ranges_are_refused(text, message):
    with pytest.raises(InvalidError, match=message):
        Filter(text)
