"""Many processes and threads on one store."""

import contextlib
import json
import multiprocessing
import operator
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from replaystore.sampler import Prioritized, Sampler, Transitions, Uniform
from replaystore.store import BusyError, EmptyError, StateError, Store
from replaystore.store.format import chunks
from replaystore.store.format import frames as frame_files
from replaystore.store.integrity.verify import verify
from replaystore.store.log import handle
from replaystore.store.writing import background_sync
from tests.store.processes import Child, die, in_child, shared_words, wait_for
from tests.store.streams import Stream, append, assert_sound, check_batch, contents, create, obs

pytestmark = pytest.mark.usefixtures("warm")
STEPS, CAPACITY = 3000, 2000


def write(path, number):
    with create(path, capacity=CAPACITY) as store:
        stream = Stream(store, number * 10**6, 20 + number, counter=str(number))
        wait_for(lambda: len(list(Path(path).parent.glob("ready*"))) == 4)
        for count in range(STEPS):
            stream.step()
            if count % 20 == 0:
                time.sleep(0.002)


def sample(path, number):
    with create(path, capacity=CAPACITY) as store:
        sampler = Sampler(store, Prioritized(str(number)) if number % 2 else Uniform(), seed=number)
        with contextlib.suppress(EmptyError):
            sampler.sample(1)
        Path(path).with_name(f"ready{number}").touch()
        wait_for(lambda: len(store))
        writers, named = set(), {}
        while True:
            done = store.num_added == 4 * STEPS
            keys = check_batch(store, batch := sampler.sample(128))
            sampler.update_priorities(batch, np.random.default_rng(number).random(128))
            writers.update((keys // 10**6).tolist())
            for id, transition in zip(batch["id"].tolist(), (keys * 100 + batch["t"]).tolist(), strict=True):
                assert named.setdefault(id, transition) == transition
            if done:
                break
            time.sleep(0.005)
        assert len(writers) > 1


def in_a_new_interpreter(role, path, number):
    script = f"from {__name__} import {role.__name__}; {role.__name__}({str(path)!r}, {number})"
    os.chdir(Path(__file__).parents[3])
    os.execv(sys.executable, [sys.executable, "-c", script])


@pytest.fixture(scope="module")
def warm_sampler(tmp_path_factory):
    with create(tmp_path_factory.mktemp("warm") / "store") as store:
        append(store, 0, 5)
        for selection in (Uniform(), Prioritized()):
            sampler = Sampler(store, selection)
            sampler.update_priorities(sampler.sample(2), [1, 1])
            append(store, 0, 5)
            sampler.sample(2)


@pytest.mark.parametrize("start", [operator.call, pytest.param(in_a_new_interpreter, marks=pytest.mark.slow)])
def test_four_writers_and_four_samplers_create_and_share_an_evicting_store(path, warm_sampler, start):
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(start, role, path, n)) for role in (write, sample) for n in range(4)]
        wait_for(lambda: None not in (codes := [child.wait(os.WNOHANG) for child in children]) or any(codes), 600)
        assert [child.status for child in children] == [0] * 8
    with Store(path) as store:
        assert [store.counter(str(number)) for number in range(4)] == [STEPS] * 4
        assert contents(store)["added"] == 4 * STEPS and len(store) == CAPACITY
    assert_sound(path)


def test_ten_processes_create_one_store(path):
    create(path.with_name("first")).close()
    go = shared_words(1)

    def run(key):
        wait_for(lambda: go[0])
        with create(path) as store:
            append(store, key, 3)

    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(run, key)) for key in range(10)]
        go[0] = 1
        assert [child.wait() for child in children] == [0] * 10
    assert len(Store(path)) == 30 and sorted(os.listdir(path.parent)) == ["first", path.name]


@pytest.mark.parametrize("frames", [False, True])
def test_threads_share_one_store_object(path, monkeypatch, warm_sampler, frames):
    monkeypatch.setattr("replaystore.store.format.schema.MIN_CHUNK_ROWS", 64)
    with create(path, frames=frames, capacity=200) as store, ThreadPoolExecutor(6) as pool:
        append(store, 0, 5)
        writing = [pool.submit(Stream(store, 1000 * number, 30).steps, 500) for number in range(1, 4)]
        writing.append(pool.submit(lambda: [append(store, 7, 10) for _ in range(30)]))

        def read(sampler):
            while not all(future.done() for future in writing):
                check_batch(store, sampler.sample(32))
                store.episodes()

        reading = [pool.submit(read, Sampler(store, selection)) for selection in (Uniform(), Prioritized())]
        assert len({id for future in writing[:3] for id in future.result()}) == 1500
        for future in (*reading, writing[3]):
            future.result()
        assert contents(store)["added"] == 1805
    assert_sound(path)


def test_a_spawned_process_gets_the_store(store):
    process = multiprocessing.get_context("spawn").Process(target=append, args=(store, 1, 5))
    process.start()
    process.join()
    assert process.exitcode == 0 and contents(store)["added"] == 5


def test_a_forked_child_cannot_continue_its_parents_episode(store):
    stream = Stream(store, 1, 4)
    stream.steps(2)

    def run():
        with pytest.raises(StateError, match="reset"):
            stream.step()
        stream.key, stream.t = 2, 0
        stream.steps(4)
        store.close()

    assert in_child(run) == 0
    stream.steps(2)
    assert [(length, ending) for *_, length, ending in contents(store)["episodes"]] == [(4, "terminated")] * 2


def test_a_child_that_outlives_its_killed_parent_blocks_no_one(path, monkeypatch):
    monkeypatch.setattr(handle, "COMMIT_TIMEOUT", 5)
    words = shared_words(3)

    def orphan(store):
        words[0] = 1
        wait_for(lambda: words[1])
        append(store, 3, 2)
        words[2] = 1

    def parent():
        store = create(path)
        Stream(store, 1, 9).steps(3)

        def fork_and_die():
            Child(orphan, store)
            wait_for(lambda: words[0])
            die()

        store._log.sync_lock.run(lambda: store._log.commit_lock.run(fork_and_die))

    try:
        assert in_child(parent) == -signal.SIGKILL
        with Store(path) as store:
            assert store.episodes()[0].ending == "interrupted" and store.live_writers() == []
            append(store, 2, 2)
    finally:
        words[1] = 1
    wait_for(lambda: words[2])
    assert contents(Store(path, readonly=True))["added"] == 7


def test_a_stopped_lock_holder_is_named_and_never_robbed(path, monkeypatch):
    monkeypatch.setattr(handle, "COMMIT_TIMEOUT", 0.2)
    with create(path) as store:
        stream = Stream(store, 1, 9)
        stream.step()

        def hold():
            Store(path)._log.commit_lock.run(lambda: os.kill(os.getpid(), signal.SIGSTOP))

        with Child(hold) as holder:
            assert holder.wait(os.WUNTRACED) is None
            with pytest.raises(BusyError, match=f"process {holder.pid} .* stopped"):
                stream.step()
            assert contents(Store(path, readonly=True))["added"] == len(store) == 1
        stream.steps(2)
        assert contents(store)["added"] == 3


@pytest.mark.parametrize("frames", [False, True])
def test_ctrl_c_never_leaves_the_lock_taken(path, no_periodic_sync, frames):
    def run():
        store = create(path, frames=frames)
        writer, value, rng = store.writer(), obs(store, 0, 0), np.random.default_rng(0)
        writer.reset(value)
        writer.step(0, value, 0, False, False)
        other = Store(path)._log.commit_lock
        other.timeout = 10
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.addaudithook(lambda *_: sum(range(500)))  # as libraries do; Python code then runs inside system calls

        def step_until_interrupted():  # a call of its own, as Python 3.13.0 lets an interrupt in a loop skip `with`
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + rng.random()))
            while signal.getitimer(signal.ITIMER_REAL)[0]:  # Python swallows an interrupt in a finaliser
                writer.step(0, value, 0, False, False)
            time.sleep(0.2)  # the signal may still be on its way

        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                step_until_interrupted()
            other.run(int)
        closing = threading.Thread(target=store.close)
        closing.start()
        closing.join(10)
        assert not closing.is_alive()

    assert in_child(run) == 0
    assert_sound(path)


def churn(path, turns):
    """Each turn writes an episode, and then deletes it, tags it as bad or leaves it. `turns` counts finished ones."""
    background_sync.SYNC_SECONDS = 0.01
    store = Store(path)
    while True:
        id = append(store, key := int(turns[0]), 10)
        if key % 3 == 0:
            store.delete(id)
        elif key % 3 == 1:
            store.tag(id, {"bad": True})
        turns[0] += 1
        time.sleep(0.001)


@pytest.mark.parametrize("selection", [Uniform(), Prioritized("p")], ids=["uniform", "prioritized"])
def test_deletes_and_tags_under_a_live_sampler(path, warm_sampler, selection):
    turns, drawn = shared_words(1), set()
    with create(path, capacity=500) as store, Child(churn, path, turns) as child:
        sampler = Sampler(store, selection, Transitions(), where=lambda episode: "bad" not in episode.tags)
        child.until(lambda: turns[0] > 2)
        while (finished := int(turns[0])) < 300 or len(drawn) < 30:
            keys = check_batch(store, batch := sampler.sample(64))
            sampler.update_priorities(batch, np.arange(64))
            assert (keys[keys < finished] % 3 == 2).all() and child.wait(os.WNOHANG) is None
            drawn.update(keys.tolist())
            time.sleep(0.001)


def test_verify_beside_a_writer_finds_nothing(path, small_chunks):
    turns = shared_words(1)
    create(path, frames=True, capacity=60).close()
    with Child(churn, path, turns) as child:
        child.until(lambda: turns[0] > 20)
        for _ in range(40):
            assert verify(path).problems == []
        assert child.wait(os.WNOHANG) is None


def test_closing_in_the_middle_of_a_commit_is_refused_and_harmless(path, monkeypatch):
    """As a signal handler would."""

    def append_frames(*arguments, append=frame_files.append):
        append(*arguments)
        with pytest.raises(BusyError, match="interrupted"):
            store.close()

    def run():
        monkeypatch.setattr(frame_files, "append", append_frames)
        Stream(store, 1, 9).steps(3)

    with create(path, frames=True) as store:
        assert in_child(run) == 0
        assert contents(store)["added"] == 3


def test_a_signal_handler_can_close_while_the_sync_thread_waits(path, monkeypatch):
    def run():
        monkeypatch.setattr(background_sync, "SYNC_SECONDS", 0.01)
        monkeypatch.setattr(handle, "COMMIT_TIMEOUT", 0.1)
        store = create(path)
        writer = Stream(store, 1, 9)
        with store._log.commit_lock.threads:  # as it is when a step's kernel returns
            writer.step()
            time.sleep(0.05)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            store.close()

    assert in_child(run) == 0
    assert_sound(path)


def steps_that_zarr_shows(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["replaystore"]["transitions"]


def test_a_dropped_store_has_made_its_last_sync_so_its_folder_can_be_deleted(path, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_SECONDS", 60)
    monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.01))
    before = set(threading.enumerate())
    append(create(path), 1, 3)
    assert steps_that_zarr_shows(path) == 3
    assert set(threading.enumerate()) <= before
    shutil.rmtree(path)


@pytest.mark.parametrize("by_the_sync_thread", [False, True])
def test_a_store_that_is_collected_under_a_lock_still_syncs(path, monkeypatch, by_the_sync_thread):
    monkeypatch.setattr(background_sync, "SYNC_SECONDS", 0.05)
    held = [create(path)]
    with held[0]._log.commit_lock.threads:
        append(held[0], 1, 3)
        if by_the_sync_thread:
            monkeypatch.setattr(os, "fsync", lambda descriptor: held.clear())
        else:
            held.clear()
    wait_for(lambda: not held and steps_that_zarr_shows(path) == 3)


def test_a_child_forked_while_another_thread_maps_chunks_can_map_its_own(store, path, monkeypatch):
    append(store, 1, 3)
    inside, forked, mapped = threading.Event(), threading.Event(), chunks.Chunks.keep

    def slowly(*arguments):
        if threading.current_thread() is thread:
            inside.set()
            forked.wait()
        return mapped(*arguments)

    def run():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        Store(path, readonly=True)._log.mapped_view()

    monkeypatch.setattr(chunks.Chunks, "keep", slowly)
    (thread := threading.Thread(target=Store(path, readonly=True)._log.mapped_view)).start()
    try:
        inside.wait()
        assert in_child(run) == 0
    finally:
        forked.set()
        thread.join()
