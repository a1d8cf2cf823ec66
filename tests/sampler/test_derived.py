import multiprocessing
import os
import signal

import numpy as np
import pytest
import zarr

from replaystore.sampler import Sampler, Transitions
from replaystore.store import BusyError, EmptyError, InvalidError, Store, UnknownKeyError
from tests.sampler.conftest import add


def to_go(episode):
    return np.cumsum(episode.rewards[::-1])[::-1]


def counted(calls):
    return {"to_go": lambda episode: calls.append(episode.id) or to_go(episode)}


def test_old_episodes_and_those_that_end_later_are_filled_in_once(counting):
    store, calls = counting([1, 2, 3]), []
    sampler, writer = Sampler(store, derived=counted(calls)), store.writer()
    writer.reset(0)
    writer.step(0, 1, 10, False, False)
    assert sampler.all()["to_go"].tolist() == [6, 5, 3]
    writer.step(0, 2, 20, False, False)
    writer.end("truncated")
    assert sampler.all()["to_go"].tolist() == [6, 5, 3, 30, 20]
    assert Sampler(Store(store.path), derived=counted(calls)).all()["to_go"].tolist() == [6, 5, 3, 30, 20]
    assert calls == [0, 1, 1]  # the last only checks that the function is unchanged


def test_numbers_vectors_and_integers_keep_their_meaning(counting):
    derived = {
        "Clipped/best": lambda episode: max(0.0, episode.total_reward),
        "steps": lambda episode: np.stack([np.arange(episode.length)] * 2, axis=1),
        "task": lambda episode: 123456789 + episode.id,
        "won": lambda episode: episode.total_reward > 0,
    }
    store = counting([-1], [0.25, 0.25])
    batch = Sampler(store, derived=derived).all()
    np.testing.assert_array_equal(batch["Clipped/best"], np.array([0, 0.5, 0.5], np.float32), strict=True)
    np.testing.assert_array_equal(batch["steps"], np.array([[0, 0], [0, 0], [1, 1]]), strict=True)
    np.testing.assert_array_equal(batch["won"], np.array([False, True, True]), strict=True)
    assert batch["task"].tolist() == [123456789, 123456790, 123456790]
    assert store.derived_columns() == sorted(derived)


def test_a_derived_reward_comes_before_n_step_sums_and_leaves_the_stored_one(counting):
    store = counting([5, -7, 9])
    sampler = Sampler(store, window=Transitions(2, 0.5), derived={"sign": lambda e: np.sign(e.rewards)}, reward="sign")
    assert sampler.all()["reward"].tolist() == [0.5, -0.5, 1]
    assert store.episode(0).rewards.tolist() == [5, -7, 9]


def test_a_column_is_read_without_its_function_and_never_before_it_is_computed(counting):
    store = counting([1, 2])
    reader = Sampler(Store(store.path, readonly=True), derived={"to_go": None}, seed=0)
    with pytest.raises(EmptyError, match="derived columns"):
        reader.sample(1)
    computer = Sampler(store, derived={"to_go": to_go})
    computer.sample(1)
    add(store, [1] * 70_000)
    assert set(reader.sample(50)["to_go"]) == {2, 3}
    computer.sample(1)
    assert reader.all()["to_go"].tolist() == [3, 2, *range(70_000, 0, -1)]


def test_a_read_only_store_is_derived_in_memory(counting):
    store = counting([1, 2])
    for expected in ([], ["to_go"]):
        before = {path: path.read_bytes() for path in store.path.glob("derived*/*")}
        batch = Sampler(Store(store.path, readonly=True), derived={"to_go": to_go}).all()
        assert batch["to_go"].tolist() == [3, 2, 7][: len(store)]
        assert (store.derived_columns(), {path: path.read_bytes() for path in before}) == (expected, before)
        Sampler(store, derived={"to_go": to_go}).all()
        add(store, [7])


def die_at_episode_three(path):
    def function(episode):
        return os.kill(os.getpid(), signal.SIGKILL) if episode.id == 3 else to_go(episode)

    Sampler(Store(path), derived={"to_go": function}).sample(1)


def test_work_resumes_after_a_kill_and_a_damaged_value_is_computed_again(counting):
    store, calls = counting(*[[1, 1]] * 5), []
    process = multiprocessing.get_context("fork").Process(target=die_at_episode_three, args=(store.path,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    np.memmap(store.path / "derived.to_go" / "c.0", np.float32)[4] = 99
    assert Sampler(store, derived=counted(calls)).all()["to_go"].tolist() == [2, 1] * 5
    assert calls == [2, 1, 3, 4]  # the first only checks that the function is unchanged


def test_stock_zarr_reads_a_column_and_eviction_frees_it(counting):
    store = counting(capacity=100)
    sampler = Sampler(store, derived={"to_go": to_go})
    for _ in range(100):
        add(store, [1] * 50)
        sampler.sample(1)
    store.sync()
    group = zarr.open_group(store.path, mode="r")
    head = group.attrs["replaystore"]["head"]
    assert group["derived.to_go"][head - 50 : head].tolist() == list(range(50, 0, -1))
    assert [path.name for path in store.path.glob("derived.to_go/c.*")] == ["c.4"]


def test_a_changed_function_is_noticed(counting, caplog):
    store = counting([1, 2])
    for function, warnings in [(to_go, 0), (to_go, 0), (lambda episode: episode.rewards, 1)]:
        assert Sampler(store, derived={"x": function}).all()["x"].tolist() == [3, 2]
        assert caplog.text.count("delete_derived('x')") == warnings


def test_a_dropped_column_is_computed_anew(counting):
    store = counting([1])
    with Sampler(store, derived={"x": lambda episode: 1}) as sampler:
        sampler.sample(1)
        with pytest.raises(BusyError, match="close it first"):
            store.delete_derived("x")
    store.delete_derived("x")
    with pytest.raises(UnknownKeyError, match="no derived column 'x'"):
        store.delete_derived("x")
    assert Sampler(store, derived={"x": lambda episode: np.array([[2, 3]])}).sample(1)["x"].tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derived": {"reward": to_go}}, "have a key 'reward' already"),
        ({"derived": {"x": 3}}, "must be a function"),
        ({"derived": {"x": lambda episode: max(0, episode.id - 0.5)}}, "always return floats"),
        ({"derived": ["x"]}, "must be a dict"),
        ({"reward": "x"}, "must name one of the derived columns"),
        ({"derived": {"x": lambda episode: None}}, "must return a number"),
        ({"derived": {"x": lambda episode: episode.observations}}, r"shape \(3,\) for the 2 steps of episode 0"),
        ({"derived": {"x": lambda episode: np.ones((episode.length, 2))}, "reward": "x"}, "one float a step"),
        ({"derived": {"x": lambda episode: np.ones((episode.length, episode.id + 1))}}, "of episode 1 must have shape"),
    ],
)
def test_bad_columns_are_refused(counting, options, message):
    with pytest.raises(InvalidError, match=message):
        Sampler(counting([1, 2], [3]), **options).sample(1)
