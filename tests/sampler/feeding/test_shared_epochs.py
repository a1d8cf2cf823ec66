import itertools
import json
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from replaystore.sampler import ByEpisode, Epochs, Mix, Prioritized, Sampler, Sequences, as_dataset, prefetch
from replaystore.sampler.feeding.turns import Turns
from replaystore.store import EmptyError, InvalidError, StateError
from tests.sampler.conftest import add

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")


def rewards(batches, count=None):
    return [batch["reward"].tolist() for batch in itertools.islice(batches, count)]


def flat(batches):
    return sorted(itertools.chain(*batches))


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("seeds", [(0, 0, 0), (1, 2, 3), (None, None, None)])
def test_ranks_share_each_epoch_whatever_their_seeds_and_drop_another_remainder(pair, seeds):
    both, window, where = pair(capacity=200, streams=3), Sequences(3, stride=2), lambda e: e.tags["kind"] != 1
    both.play(np.random.default_rng(0), 300)
    expected, samplers = (
        both.model.anchors(window, where),
        [Sampler(both.store, window=window, where=where, seed=s) for s in seeds],
    )
    batches, dropped = len(expected) // 21, set()
    for _ in range(2):  # a new dataset deals anew
        datasets = [as_dataset(s, 7, epochs=2, rank=rank, world_size=3) for rank, s in enumerate(samplers)]
        assert list(map(len, datasets)) == [2 * batches] * 3
        found = [[both.model.check(batch, window) for batch in dataset] for dataset in datasets]
        assert list(map(len, found)) == [2 * batches] * 3
        for start in (0, batches):
            epoch = flat(batch for taken in found for batch in taken[start : start + batches])
            assert len(epoch) == len(set(epoch)) == 21 * batches and set(epoch) < set(expected)
            dropped.add(frozenset(expected) - set(epoch))
    assert len(dropped) == 4


def test_endless_ranks_share_out_epochs_or_the_draws_of_one_sampler(counting):
    store = counting(range(13), range(13, 43))
    ranks = [rewards(as_dataset(Sampler(store, Epochs()), 5, rank=rank, world_size=2), 8) for rank in (0, 1)]
    assert [len(set(flat(ranks[0][k : k + 4] + ranks[1][k : k + 4]))) for k in (0, 4)] == [40, 40]

    def mix():
        return Mix({"a": (Sampler(store, ByEpisode(), seed=0), 1), "b": (Sampler(store, Prioritized(), seed=0), 2)})

    whole = rewards(as_dataset(mix(), 5), 12)
    assert [rewards(as_dataset(mix(), 5, rank=rank, world_size=3), 4) for rank in range(3)] == [
        whole[k::3] for k in range(3)
    ]


LOADERS = {
    "stock, no workers": (DataLoader, {}),
    "stock": (DataLoader, {"num_workers": 2}),
    "stock, persistent": (DataLoader, {"num_workers": 3, "persistent_workers": True}),
    "stateful, no workers": (StatefulDataLoader, {}),
    "stateful": (StatefulDataLoader, {"num_workers": 2}),
    "stateful, persistent": (StatefulDataLoader, {"num_workers": 2, "persistent_workers": True}),
    "stateful, rare snapshots": (StatefulDataLoader, {"num_workers": 2, "snapshot_every_n_steps": 4}),
}
QUICK = ("stock, no workers", "stock, persistent", "stateful, no workers", "stateful")
CASES = [
    pytest.param(*case, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, case in LOADERS.items()
]


def loader_and_keeper(kind, dataset, **options):
    loader = kind(dataset, batch_size=None, **options)
    return loader, loader if kind is StatefulDataLoader else dataset


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_loader_gives_the_datasets_own_batches_and_resumes_anywhere(counting, kind, options):
    store = counting(range(13), range(13, 64))

    def dataset(seed):
        return as_dataset(Sampler(store, seed=seed), 6, epochs=2, rank=1, world_size=2)

    plain, (loader, keeper) = dataset(0), loader_and_keeper(kind, dataset(0), **options)
    first, second = rewards(plain), rewards(plain)
    assert len(first) == len(loader) == 10 and first != second
    found, states = [], []
    for batch in loader:
        found.append(batch["reward"].tolist())
        states.append(pickle.dumps(keeper.state_dict()))
    after = pickle.dumps(keeper.state_dict())
    assert found == first and rewards(loader, 3) + rewards(loader) == second + second[:3]

    loader, keeper = loader_and_keeper(kind, dataset(1), **options)
    keeper.load_state_dict(pickle.loads(states[2]))
    assert rewards(loader) == first[3:] and rewards(loader, 2) == second[:2]
    keeper.load_state_dict(pickle.loads(states[-1]))
    assert rewards(loader) == []
    keeper.load_state_dict(pickle.loads(after))
    assert rewards(loader, 10) == second
    assert rewards(loader) == rewards(plain)  # a loop that counts its batches never asks for the end


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_stateful_loader_resumes_an_endless_mix_with_its_weights_and_transform(counting, start):
    store = counting(range(13), range(13, 60))

    def dataset(seed, weight):
        mix = Mix({"a": (Sampler(store, Epochs(), seed=seed), 1), "b": (Sampler(store, seed=seed), weight)})
        return as_dataset(mix, 7, rank=1, world_size=2, transform=lambda batch: batch | {"pid": os.getpid()})

    expected, loader = rewards(dataset(0, 2), 12), StatefulDataLoader(dataset(0, 2), None, num_workers=1)
    assert rewards(loader, 2) + rewards(loader, 3) == expected[:5]
    restored = StatefulDataLoader(dataset(1, 9), None, num_workers=1, multiprocessing_context=start)
    restored.load_state_dict(loader.state_dict())
    batches = list(itertools.islice(restored, 7))
    assert rewards(batches) == expected[5:] and batches[0]["pid"] != os.getpid()


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


def test_inside_another_dataset_workers_still_share_and_resume_an_epoch(counting):
    store = counting(range(70))
    one, other = (
        StatefulDataLoader(Wrapper(as_dataset(Sampler(store), 10, epochs=1)), None, num_workers=2) for _ in "ab"
    )
    batches = iter(one)
    taken = rewards(batches, 3)
    other.load_state_dict(one.state_dict())
    assert (rest := rewards(other)) == rewards(batches) and flat(taken + rest) == list(range(70))


def test_an_epoch_outlasts_growth_and_compaction_and_new_steps_join_the_next_iteration(counting):
    store = counting(range(20), [-1] * 4, range(20, 40))
    dataset = as_dataset(Sampler(store, seed=0), 4, epochs=1)
    taken, state = rewards(dataset, 3), through_json(dataset.state_dict())
    add(store, range(40, 48))
    store.delete(1)
    store.compact()
    restored = as_dataset(Sampler(store), 4, epochs=1)
    restored.load_state_dict(state)
    rest = rewards(pickle.loads(pickle.dumps(restored)))
    assert len(rest) == 8 and rest == rewards(restored) == rewards(dataset)
    assert [reward for reward in flat(taken + rest) if reward >= 0] == list(range(40)) and -1 not in flat(rest)
    assert flat(rewards(restored)) == list(range(48))
    batches = iter(restored)
    store.resize(1)
    with pytest.raises(StateError, match="train on a snapshot"):
        list(batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_rank_that_listed_before_a_write_refuses_to_go_on(counting, workers):
    store = counting(range(400))
    early, late = (as_dataset(Sampler(store), 2, epochs=1, rank=rank, world_size=2) for rank in (0, 1))
    batches = iter(DataLoader(early, None, num_workers=workers))
    next(batches)
    state = early.state_dict()
    add(store, range(40))
    assert len(late) == len(early) + 10
    with pytest.raises(StateError, match="give them all one snapshot"):
        rewards(batches, 8)
    late.load_state_dict(state)  # a state has its own list, which all ranks share
    assert len(rewards(late)) == 99


@pytest.mark.slow
def test_a_rank_that_alone_looks_at_a_batch_still_has_as_many_as_the_others(counting):
    store = counting(range(40))
    looker, other = (as_dataset(Sampler(store), 4, epochs=1, rank=rank, world_size=2) for rank in (0, 1))
    for _ in range(2):
        rewards(looker, 1)
        assert flat(rewards(looker) + rewards(other)) == list(range(40))
    rewards(looker, 1), rewards(looker, 2)
    state = through_json(looker.state_dict())
    looker.load_state_dict(state), other.load_state_dict(state)
    rewards(looker, 1)
    assert len(rewards(looker)) == len(rewards(other)) == 3
    alone = as_dataset(Sampler(store), 4, epochs=1)
    assert flat(rewards(alone, 1) + rewards(alone)) == list(range(40))


def test_ranks_go_on_beside_writes_that_change_none_of_their_windows(counting):
    store = counting(range(40))
    with store.snapshot("train") as snapshot:
        for sampler in (Sampler(snapshot), Sampler(store, where=lambda episode: episode.id == 0)):
            assert len([add(store, [0]) for _ in as_dataset(sampler, 4, epochs=1, world_size=2)]) == 5


def test_workers_that_list_on_their_own_refuse_a_store_that_changes(counting):
    store = counting(range(200))
    batches = iter(DataLoader(Wrapper(as_dataset(Sampler(store), 4, epochs=1)), None, num_workers=2))
    next(batches)
    add(store, range(8))
    with pytest.raises(StateError, match="while workers were sharing"):
        list(batches)


def test_what_has_no_meaning_is_refused(counting):
    store = counting(range(10))
    refused = [
        (Sampler(store, Prioritized()), {"epochs": 1}, "chooses windows in its own way"),
        (Mix({"a": (Sampler(store), 1)}), {"epochs": 1}, "a Mix has no one list"),
        (Mix({"a": (Sampler(store, Epochs()), 1)}), {"world_size": 2}, "same seed"),
        (Sampler(store), {"rank": 2, "world_size": 2}, "may be 1 at most"),
        (Sampler(store), {"epochs": 0}, "epochs must be"),
        (Sampler(store), {"transform": "flip"}, "function of a batch"),
    ]
    for source, options, reason in refused:
        with pytest.raises(InvalidError, match=reason):
            as_dataset(source, 2, **options)
    with pytest.raises(EmptyError, match="10 windows are too few for a batch of 6 for each of 2 ranks"):
        iter(DataLoader(as_dataset(Sampler(store), 6, epochs=1, world_size=2), None, num_workers=1))
    with pytest.raises(InvalidError, match="returned None"):
        next(iter(as_dataset(Sampler(store), 2, transform=lambda batch: None)))


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(counting):
    store = counting(range(20))
    loader = StatefulDataLoader(dataset := as_dataset(Sampler(store), 2, epochs=1), None, num_workers=1)
    rewards(loader, 2)
    state = dataset.state_dict()
    others = {
        "batch_size was 2": as_dataset(Sampler(store), 4, epochs=1),
        "world_size was 1": as_dataset(Sampler(store), 2, epochs=1, world_size=2),
        "store was": as_dataset(Sampler(counting(range(20))), 2, epochs=1),
        "not what Sampler": as_dataset(Sampler(store), 2),
    }
    for reason, other in others.items():
        with pytest.raises(InvalidError, match=reason):
            other.load_state_dict(state)
    for wrong in (None, {}, {"stream": 3}, {"stream": state["stream"] | {"taken": -1}}, other.state_dict()):
        with pytest.raises(InvalidError):
            dataset.load_state_dict(wrong)
    assert dataset.state_dict() == state
    restored = StatefulDataLoader(others["batch_size was 2"], None, num_workers=1)
    restored.load_state_dict(loader.state_dict())
    with pytest.raises(InvalidError, match="batch_size was 2"):
        iter(restored)


def test_a_transform_runs_in_the_prefetching_thread_before_the_move_to_a_device(counting):
    store, threads = counting(range(20)), set()

    def transform(batch):
        threads.add(threading.current_thread())
        return batch["obs"], -batch["reward"]

    _, negated = next(prefetch(Sampler(store, seed=0), 4, device="cpu", transform=transform))
    assert torch.equal(-negated, Sampler(store, seed=0).sample(4).to_torch()["reward"])
    assert threads and threading.current_thread() not in threads


def test_a_turn_keeps_several_arrays_of_one_source_apart(tmp_path):
    Turns(tmp_path).write(0, [(np.arange(3), 7, np.ones(2))])
    ((first, number, second),) = Turns(tmp_path).read(0)
    assert (first.tolist(), number, second.tolist()) == ([0, 1, 2], 7, [1, 1])
