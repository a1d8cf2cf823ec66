"""A served store against a local one that gets the same calls. Ray itself is in test_ray.py."""

import contextlib
import gc
import pickle
import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from replaystore.store import DamagedError, InvalidError, NotFoundError, Record, StateError, Store
from replaystore.store.log import recovery
from replaystore.trainers.distributed import outbox
from tests.trainers.distributed.transports import MortalStore, NearStore

SPACES = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(1000)


def obs(value):
    return np.full(2, value, np.float32)


def content(store):
    episodes = [store.episode(info.id) for info in store.episodes()]
    return [
        (e.id, e.ending, e.tags, e.seed, e.group, e.observations.tolist(), e.actions.tolist(), e.rewards.tolist())
        for e in episodes
    ]


def play(store, seed, turns, **options):
    """Every kind of call, at random. Returns what the calls returned."""
    rng, results = random.Random(seed), []
    single = store.writer({"kind": "single"}, counter="steps", **options)
    vector = store.vector_writer(3, {"kind": "vector"}, counter="steps", **options)
    is_open, lanes_open = False, np.zeros(3, bool)
    for turn in range(turns):
        for n in range(turn * 100, turn * 100 + rng.randint(1, 8)):
            if not is_open or rng.random() < 0.05:
                single.reset(obs(n), n, tags={"n": n}, group="g")
            is_open = rng.random() < 0.8
            results.append(single.step(n % 1000, obs(n + 0.5), n, not is_open, False))
            if is_open and rng.random() < 0.15:
                single.end(rng.choice(["truncated", "interrupted"]), {"by": "hand"})
                is_open = False
        results.append(single.episode_id)
        if is_open and rng.random() < 0.2:
            single.end("interrupted")
            single.resume(results[-1])
        for n in range(turn * 100, turn * 100 + rng.randint(1, 4)):
            batch = np.stack([obs(n + lane / 4) for lane in range(3)])
            vector.reset(batch, [n, None, n + 1], mask=~lanes_open)
            mask, ended = (np.array([rng.random() < chance for _ in range(3)]) for chance in (0.7, 0.3))
            ids = vector.step(np.arange(3), -batch, [n] * 3, [False] * 3, ended, mask=mask)
            results.append(None if ids is None else ids.tolist())
            lanes_open = ~(mask & ended)
        results.append(vector.episode_ids.tolist())
        if rng.random() < 0.3:
            results.append(store.append_episode([obs(turn)] * 3, [1, 2], [3, 4], "truncated", {"turn": turn}, seed=1))
    single.close()
    vector.close()
    return results


@pytest.mark.parametrize(
    ("buffer", "turns", "alone"),
    [(3, 2, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 8, False), (5, 12, False)])],
)
def test_a_server_that_is_killed_again_and_again_stores_each_call_once(tmp_path, buffer, turns, alone):
    """A server that has the store alone recovers it at each start, which begins a new epoch of ids."""
    recovery.compile_kernels()  # once, not in every child
    with Store(tmp_path / "local", *SPACES) as local:
        expected = play(local, buffer, turns)
        expected_content, steps = content(local), local.counter("steps")
    with (
        contextlib.nullcontext() if alone else Store(tmp_path / "served", *SPACES),
        MortalStore(tmp_path / "served", *SPACES, node=f"seed {buffer}") as served,
    ):
        results = play(served, buffer, turns, buffer=buffer)
        assert served._link.transport.deaths >= 2 * turns
    assert all(got == wanted or (buffer > 1 and got is None) for got, wanted in zip(results, expected, strict=True))
    with Store(tmp_path / "served") as store:
        assert content(store) == expected_content
        assert store.counter("steps") == steps


@pytest.fixture
def served(tmp_path):
    with NearStore(tmp_path / "served", *SPACES) as store:
        yield store


def test_a_message_that_comes_twice_counts_once(tmp_path, served):
    served._link.transport.repeats = 2
    with Store(tmp_path / "local", *SPACES) as local:
        assert play(served, 0, 20) == play(local, 0, 20)
        assert content(served) == content(local)
    served._link.transport.repeats = 1


def test_steps_of_others_between_a_kill_and_the_retry_are_not_taken_for_ones_own(served):
    transport, first, second = served._link.transport, served.writer(counter="c"), served.writer(counter="c")
    first.reset(obs(0))
    second.reset(obs(10))

    def lose_the_answer(message):
        transport.before = None
        transport.server.handle(*message)
        transport.restart()
        second.step(0, obs(11), 0, False, False)

    transport.before = lose_the_answer
    assert first.step(0, obs(1), 0, False, False) == 0
    first.step(0, obs(2), 0, True, False)
    assert [served.episode(id).observations[:, 0].tolist() for id in (0, 1)] == [[0, 1, 2], [10, 11]]
    assert served.counter("c") == 3


@pytest.mark.parametrize("when", ["before", "between", "both"])
def test_a_compaction_around_a_lost_answer_neither_repeats_nor_drops_a_step(served, when):
    transport, writer = served._link.transport, served.writer(counter="c", buffer=100)

    def leave_a_gap():
        with Store(served.path) as store:
            gone = store.append_episode([obs(-1)] * 51, [0] * 50, [0] * 50)
            store.append_episode([obs(-2)] * 3, [0] * 2, [0] * 2)
            store.delete(gone)

    def compact():
        with Store(served.path) as store:
            head = store._log.state().head
            store.compact()
            assert store._log.state().head != head or store._log.state().tail  # rows have moved

    def lose_the_answer(message):
        transport.before = None
        transport.server.handle(*message)
        transport.restart()
        if when != "before":
            leave_a_gap()
            compact()

    writer.reset(obs(0))
    writer.step(0, obs(1), 0, False, False)
    writer.flush()
    leave_a_gap()
    if when != "between":
        compact()
    for value in (2, 3, 4):
        writer.step(0, obs(value), 0, False, False)
    transport.before = lose_the_answer
    writer.flush()
    writer.step(0, obs(5), 0, True, False)
    writer.close()
    assert served.episode(0).observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert (served.episode(0).ending, served.counter("c")) == ("terminated", 5)


def test_an_episode_evicted_during_a_restart_is_not_joined_to_anything(tmp_path):
    with NearStore(tmp_path / "served", *SPACES, capacity=3) as served:
        writer = served.writer()
        writer.reset(obs(0))
        writer.step(0, obs(1), 0, False, False)
        served._link.transport.restart()
        served.append_episode([obs(9)] * 5, [0] * 4, [0] * 4)
        with pytest.raises(StateError, match=r"evicted.*call reset"):
            writer.step(0, obs(2), 0, False, False)
        writer.reset(obs(2))
        writer.step(0, obs(3), 0, False, False)
        assert served.episode(writer.episode_id).observations[:, 0].tolist() == [2, 3]


def test_a_restarted_server_refuses_another_store_at_its_path(tmp_path):
    served = NearStore(tmp_path / "served", *SPACES)
    served._link.transport.restart()
    (tmp_path / "served").rename(tmp_path / "unmounted")
    with pytest.raises(NotFoundError):
        len(served)
    Store(tmp_path / "served", *SPACES).close()
    with pytest.raises(DamagedError, match="not the store that was being served"):
        len(served)


def test_a_refused_step_stores_nothing_and_can_be_retried(served):
    writer = served.writer()
    with pytest.raises(StateError, match="call reset"):
        writer.step(0, obs(1), 0, False, False)
    writer.reset(obs(0))
    with pytest.raises(InvalidError, match=r"obs must have shape \(2,\)"):
        writer.step(0, np.zeros(3), 0, False, False)
    with pytest.raises(InvalidError, match="can't be sent"):
        writer.step(0, lambda: 1, 0, False, False)
    writer.step(0, obs(1), 0, False, False)
    assert len(served) == 1
    with pytest.raises(InvalidError, match="can't be pickled"):
        pickle.dumps(writer)


def test_a_buffer_copies_at_once_and_commits_when_full(served, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BUFFERED_SECONDS", 1e9)
    writer, reused, held = served.writer(buffer=3), obs(0), []
    writer.reset(reused)
    for _ in range(4):
        reused += 1
        writer.step(0, reused, 0, False, False)
        held.append(len(served))
    writer.close()
    assert held == [0, 0, 3, 3]
    assert served.episode(0).observations[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_a_slow_writers_buffer_is_committed_before_it_is_full(served, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_BUFFERED_SECONDS", -1)
    writer = served.writer(buffer=1000)
    writer.reset(obs(0))
    writer.step(0, obs(1), 0, False, False)
    assert len(served) == 1


def test_after_an_error_in_a_buffer_no_step_joins_the_wrong_observation(served):
    writer = served.writer(buffer=10)
    writer.reset(obs(0))
    with pytest.raises(InvalidError, match="shape"):
        for value in (obs(1), np.zeros(3), obs(3)):
            writer.step(0, value, 0, False, False)
        writer.flush()
    with pytest.raises(StateError, match=r"buffered calls.*get a new one"):
        writer.step(0, obs(4), 0, False, False)
    assert [(episode.length, episode.ending) for episode in served.episodes()] == [(1, "interrupted")]


def test_a_writer_that_was_interrupted_in_mid_request_is_not_used_again(served):
    def interrupt(_):
        served._link.transport.before = None
        raise KeyboardInterrupt

    writer = served.writer()
    served._link.transport.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        writer.reset(obs(0))
    with pytest.raises(StateError, match="may or may not be stored"):
        writer.reset(obs(0))


def test_the_episodes_of_dead_and_dropped_writers_are_interrupted(served):
    transport, kept = served._link.transport, []
    for pulse in ("dies", "drops it", "lives"):
        transport.own_pulse = pulse
        kept.append(served.writer())
        kept[-1].reset(obs(0))
        kept[-1].step(0, obs(1), 0, False, False)
    transport.dead_pulses.add("dies")
    del kept[1]
    gc.collect()
    assert [episode.ending for episode in served.episodes()] == ["interrupted", "interrupted", "open"]


@pytest.mark.parametrize("make", [gym.make, lambda name: gym.make_vec(name, 2, vectorization_mode="sync")])
def test_record_takes_a_served_store(tmp_path, make):
    plain = gym.make("CartPole-v1")
    stores = [
        kind(tmp_path / kind.__name__, plain.observation_space, plain.action_space) for kind in (Store, NearStore)
    ]
    for store in stores:
        env = Record(make("CartPole-v1"), store)
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(60):
            if env.step(env.action_space.sample())[2] is True:
                env.reset()
        env.close()
    assert content(stores[0]) == content(stores[1]) and len(stores[1].episodes()) > 1
    for store in stores:
        store.close()


def test_closing_leaves_a_plain_store(tmp_path, served):
    served.append_episode([obs(0), obs(1)], [0], [1.0])
    served.tag(iter([0]), {"good": True})
    served.close()
    with pytest.raises(StateError, match="is closed"):
        len(served)
    assert not list(tmp_path.rglob("*.receipts"))
    assert Store(tmp_path / "served", readonly=True).episodes()[0].tags == {"good": True}


def test_what_store_refuses_is_refused(tmp_path, served):
    with pytest.raises(InvalidError, match="another kind of store"):
        NearStore(served.path, spaces.Discrete(2), spaces.Discrete(2))
    with pytest.raises(InvalidError, match="must be absolute"):
        NearStore("relative", *SPACES, node="elsewhere")
    for path in ("s3://bucket/replay", None):
        with pytest.raises(InvalidError, match="path of a folder"):
            NearStore(path, *SPACES)
    with pytest.raises(InvalidError, match="buffer"):
        served.writer(buffer=0)
    with pytest.raises(InvalidError, match="counter's name"):
        served.writer(counter="")


def test_without_ray_the_extra_is_named(tmp_path):
    script = (
        "import sys; sys.modules['ray'] = None\n"
        "from replaystore.trainers.distributed import ServedStore\n"
        "assert 'torch' not in sys.modules\n"
        "ServedStore('x')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "MissingExtraError" in done.stderr and "pip install '.[ray]'" in done.stderr
