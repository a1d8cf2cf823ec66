import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, random_split

from replaystore.sampler import Episodes, Offsets, Prioritized, Recent, Sampler, Sequences, Transitions
from replaystore.store import InvalidError, StateError, Store
from replaystore.store.offline import export, merge
from replaystore.store.spaces import map_arrays
from tests.sampler.conftest import add

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def as_arrays(batch):
    return map_arrays(np.asarray, batch)


def rewards(loader):
    return [reward for batch in loader for reward in batch["reward"].tolist()]


@pytest.mark.parametrize("window", [Transitions(3, frame_stack=2), Sequences(4, stride=2, burn_in=1), Episodes()])
def test_items_and_a_loaders_batches_are_the_models_windows(pair, window):
    both = pair(capacity=150, streams=3)
    both.play(np.random.default_rng(0), 260)
    where = lambda episode: episode.tags["kind"] != 1  # noqa: E731
    dataset, expected = Sampler(both.store, Recent(5), window, where=where).dataset(), both.model.anchors(window, where)
    assert len(dataset) == len(expected)
    loaded = [both.model.check(as_arrays(batch), window) for batch in DataLoader(dataset, 7)]
    assert [place for found in loaded for place in found] == expected
    assert [both.model.check(map_arrays(lambda v: v[None], item), window)[0] for item in dataset] == expected
    assert both.model.check(dataset[[-1, 0, 0]], window) == [expected[-1], expected[0], expected[0]]
    assert both.model.check(dataset[2:5], window) == both.model.check(dataset[torch.arange(2, 5)], window)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_ranks_and_a_random_split_give_each_window_once(counting, start):
    store = counting(range(30), [-1], range(30, 60))
    derived = {"twice": lambda episode: 2 * episode.rewards}
    sampler = Sampler(store, Prioritized("p"), where=lambda e: e.length > 1, derived=derived, reward="twice")
    train, held_out = random_split(sampler.dataset(), [48, 12])
    add(store, [-1] * 5)
    found = rewards(DataLoader(held_out, None, sampler=BatchSampler(range(12), 5, False)))
    for rank, workers in enumerate((0, 2 if start == "fork" else 1)):
        options = {"num_workers": workers, "multiprocessing_context": start if workers else None}
        found += rewards(DataLoader(train, 5, sampler=DistributedSampler(train, 2, rank), **options))
    assert sorted(found) == list(range(0, 120, 2))


def test_an_index_keeps_its_window_through_a_compaction_or_is_refused(counting):
    store = counting(range(10), range(10, 20), range(20, 30), capacity=30)
    dataset, frozen = Sampler(store).dataset(), Sampler(store.snapshot("s")).dataset()
    store.delete(1)
    store.compact()
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert copy[[3, 25]]["reward"].tolist() == [3, 25]
        with pytest.raises(StateError, match="snapshot"):
            copy[15]
    add(store, [-1] * 40)
    with pytest.raises(StateError, match="evicted"):
        dataset[25]
    assert rewards(DataLoader(frozen, 8, num_workers=1)) == list(range(30))


def test_bad_indices_are_refused(counting):
    dataset = Sampler(counting(range(5))).dataset()
    for index in (5, -6, [0, 5]):
        with pytest.raises(IndexError, match="dataset of 5"):
            dataset[index]
    for index in (1.5, "obs", [True], [[0]], None):
        with pytest.raises(InvalidError, match="whole number"):
            dataset[index]
    assert len(Sampler(counting()).dataset()) == 0


def test_nests_text_and_infos_are_collated_as_a_batch_has_them(tmp_path):
    number = spaces.Box(0, 9, (), np.float32)
    space = spaces.Dict({"task": spaces.Text(8), "arm": spaces.Tuple([number, spaces.Discrete(9)])})
    with Store(tmp_path / "s", space, spaces.Discrete(9), infos={"cost": number}) as store:
        obs = {"task": list("abcde"), "arm": (np.arange(5), np.arange(5))}
        store.append_episode(obs, range(4), range(4), infos={"cost": np.arange(5)})
        for window in (Transitions(), Offsets({"obs": [-1, 0], "action": range(3), "info.cost": 1})):
            sampler = Sampler(store, window=window)
            (batch,) = DataLoader(ConcatDataset([sampler.dataset()]), 4)
            assert torch.is_tensor(batch["obs"]["arm"][0]) and batch.keys() == sampler.all().keys()
            map_arrays(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), sampler.all(), as_arrays(batch))


def test_a_collate_function_may_change_items_first(counting):
    def collate(items):
        for item in items:
            item.update(reward=torch.tensor(-item["reward"]), note=1.5)
        return torch.utils.data.default_collate(items)

    (batch,) = DataLoader(Sampler(counting([1, 2])).dataset(), 2, collate_fn=collate)
    assert (batch["reward"].tolist(), batch["note"].tolist()) == ([-1, -2], [1.5, 1.5])


def episodes_of(sampler):
    return set(sampler.all()["episode_id"].tolist())


def test_a_split_by_episode_is_exact_repeatable_and_stays_apart_as_the_store_grows(counting):
    store = counting(*[[0, 0]] * 20, *[[0]] * 5)
    sampler = Sampler(store, where=lambda episode: episode.length > 1)
    parts = sampler.split_episodes([0.7, 0.29, 0.01], seed=1)
    before = list(map(episodes_of, parts))
    assert list(map(len, before)) == [14, 5, 1] and set().union(*before) == set(range(20))
    assert list(map(episodes_of, sampler.split_episodes([0.7, 0.29, 0.01], seed=1))) == before
    assert list(map(episodes_of, sampler.split_episodes([0.7, 0.29, 0.01], seed=2))) != before
    assert store.stats("action", where=parts[0].where)["action"]["count"] == len(parts[0].dataset()) == 28
    for _ in range(200):
        store.append_episode([0, 0, 0], [0, 0], [0, 0])
    after = list(map(episodes_of, parts))
    assert sum(map(len, after)) == len(set().union(*after)) == 220 and 120 < len(after[0]) < 180
    assert all(old <= new for old, new in zip(before, after, strict=True))


def test_a_parts_filter_serves_its_stores_snapshots_and_is_refused_by_another_store(counting, tmp_path):
    store = counting(*[[0]] * 10)
    part, _ = Sampler(store).split_episodes([0.5, 0.5])
    assert episodes_of(Sampler(store.snapshot("now"), where=part.where)) == episodes_of(part)
    assert merge([store], tmp_path / "half", where=part.where).episodes == 5
    with Store(tmp_path / "half") as other:
        for use in (
            lambda: Sampler(other, where=part.where),
            lambda: other.stats(where=part.where),
            lambda: export(other, tmp_path / "out.npz", where=part.where),
            lambda: merge([store, other], tmp_path / "both", where=part.where),
        ):
            with pytest.raises(InvalidError, match="another store's split"):
                use()


def test_the_agents_of_a_game_stay_together(counting):
    store = counting()
    for episode in range(30):
        add(store, [0], group=f"game-{episode // 3}")
    for part in Sampler(store).split_episodes([0.5, 0.5]):
        assert np.unique(part.all()["episode_id"] // 3, return_counts=True)[1].tolist() == [3] * 5


def test_a_split_that_has_no_meaning_is_refused(counting):
    store = counting([0], [0])
    refused = {0.9: "must be a list", (0.5, 0.4): "add up to 1", (1, 0): "above 0", (0.5, 0.25, 0.25): "sampler has 2"}
    for fractions, reason in refused.items():
        with pytest.raises(InvalidError, match=reason):
            Sampler(store).split_episodes(fractions)
    with pytest.raises(InvalidError, match="named priorities"):
        Sampler(store, Prioritized("p")).split_episodes([0.5, 0.5])


def test_in_a_distributed_job_a_dataset_beside_a_writer_refuses_a_store_that_grows(counting, monkeypatch):
    store = counting(range(20))
    alone = Sampler(store).dataset()
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)
    with store.snapshot("train") as snapshot:
        live, fixed = Sampler(store).dataset(), Sampler(snapshot).dataset()
        assert len(list(DataLoader(live, 4))) == 5
        add(store, range(8))
        assert len(list(DataLoader(alone, 4))) == len(list(DataLoader(fixed, 4))) == 5
        with pytest.raises(StateError, match="give them all one snapshot"):
            list(DataLoader(live, 4))


def test_whole_episodes_of_several_datasets_are_padded_as_those_of_one(counting):
    sampler = Sampler(counting([1, 2], [3], [4, 5, 6]), window=Episodes(), tags={"task": "none"})
    (joined,), (own,) = DataLoader(ConcatDataset([sampler.dataset()]), 3), DataLoader(sampler.dataset(), 3)
    assert joined["reward"].tolist() == [[1, 2, 0], [3, 0, 0], [4, 5, 6]]
    assert map_arrays(lambda array: array.tolist(), joined) == map_arrays(lambda array: array.tolist(), own)
