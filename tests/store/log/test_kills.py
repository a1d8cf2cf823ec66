"""Real processes, killed with SIGKILL: between every two writes of an operation, and at random instants."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import time

import pytest

from replaystore.store import Store
from replaystore.store.format.commit_records import Live
from replaystore.store.format.frames import _offsets as remembered_offsets
from replaystore.store.kernels import commit
from replaystore.store.log.budget import Growth
from replaystore.store.store import write_access_of
from replaystore.store.writing import background_sync
from replaystore.store.writing import compaction as compacting
from tests.store.processes import (
    Child,
    die,
    in_child,
    kill_after_store,
    kill_at_line,
    lines_that_write,
    shared_words,
    traced,
)
from tests.store.streams import Stream, append, assert_sound, check_episode, contents, create

pytestmark = pytest.mark.usefixtures("warm")

# A killed writer's commit is settled by a process that has the store open, or else recovered by the next to open it.
# The quick run takes turns at the two, and the slow run takes the other turns.
TURNS = [0, pytest.param(1, marks=pytest.mark.slow)]


def everything(store):
    snapshots = {name: contents(store.snapshot(name)) for name in store.snapshots()}
    return {**contents(store), "counts": [store.counter("a"), store.counter("b")], "snapshots": snapshots}


class Scene:
    """A full store just short of a chunk's end. `prepare(store)` returns the action that is to be cut short."""

    def __init__(self, folder, prepare, frames=False):
        self.path, self.template, self.prepare = folder / "store", folder / "template", prepare
        with create(self.template, frames=frames, told=frames, capacity=20) as store:
            for key in range(4):
                append(store, key, 6, counter="b")
            Stream(store, 4, 9, counter="a").steps(2)
        self.outcomes = []
        for acts in (False, True):
            self.reset()
            with Store(self.path) as store:
                act = prepare(store)
                if acts:
                    act()
                with Store(self.path, readonly=True) as reader:  # the action may have closed the store
                    self.outcomes.append(everything(reader))
        self.seen = []

    def reset(self):
        shutil.rmtree(self.path, ignore_errors=True)
        shutil.copytree(self.template, self.path)

    def start(self):
        remembered_offsets.clear()  # or earlier trials would decide which lines a text takes
        return self.prepare(Store(self.path))

    @contextlib.contextmanager
    def trial(self, with_survivor):
        self.reset()
        survivor = Store(self.path) if with_survivor else None
        yield
        with Store(self.path, readonly=True) as reader:
            assert everything(reader) in self.outcomes
        assert_sound(self.path)
        with survivor or Store(self.path) as store:
            store.delete([])  # a commit of nothing, which settles what the dead writer left
            found = everything(store)
            assert found in self.outcomes
            self.seen.append(self.outcomes.index(found))
            Stream(store, 100, 5).steps(7)
            assert contents(store)["added"] == found["added"] + 7
        assert_sound(self.path)


def first_step(store):
    return Stream(store, 10, 9, counter="a").step


def later_step(store):
    stream = Stream(store, 4, 9, counter="a")
    stream.writer.resume(4)
    stream.t = 2
    stream.step()
    return stream.step


def long_episode(store):
    store.writer()
    return lambda: append(store, 10, 21, counter="a")


def sync(store):
    append(store, 10, 30)
    return store.sync


def close(store):
    append(store, 10, 3)
    return store.close


def ending_by_hand(store):
    stream = Stream(store, 10, 9)
    stream.step()
    return lambda: stream.writer.end("truncated", {"success": True})


def discarding(store):
    stream = Stream(store, 10, 9)
    stream.steps(3)
    return stream.writer.discard


def deletion(store):
    store.writer()
    return lambda: store.delete([1, 3])


def compaction(store):
    store.delete(2)
    return store.compact


def second_compaction(store):
    store.delete(2), store.compact(), append(store, 10, 3), store.snapshot("kept"), store.delete(3)
    return store.compact


def rewriting_notes(store):
    for round in range(3):
        store.tag([1, 3], {"round": round})
    append(store, 10, 3)
    return store.compact


def shrinking(store):
    store.writer()
    return lambda: store.resize(3)


def snapshot(store):
    append(store, 10, 3)
    return lambda: store.snapshot("kept")


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(
    ("prepare", "frames"),
    [
        (later_step, True),
        *(pytest.param(prepare, "jpeg", marks=pytest.mark.slow) for prepare in (later_step, discarding)),
        *(pytest.param(prepare, False, marks=pytest.mark.slow) for prepare in (sync, long_episode, compaction)),
        *(
            pytest.param(prepare, True, marks=pytest.mark.slow)
            for prepare in (
                long_episode,
                ending_by_hand,
                close,
                shrinking,
                snapshot,
                second_compaction,
                rewriting_notes,
            )
        ),
    ],
)
def test_a_kill_after_each_line_that_writes(tmp_path, small_chunks, no_periodic_sync, prepare, frames, turn):
    scene = Scene(tmp_path, prepare, frames)
    for number, with_survivor in enumerate((True, False)):
        scene.reset()
        with Store(scene.path) if with_survivor else contextlib.nullcontext():
            lines = lines_that_write(scene.start, scene.path)
        for line in lines[::-1][(number + turn) % 2 :: 2]:
            with scene.trial(with_survivor):
                kill_at_line(scene.start, line)
    assert len(scene.seen) >= 4 and (turn or scene.outcomes[0] == scene.outcomes[1] or set(scene.seen) == {0, 1})


@pytest.mark.parametrize("with_survivor", [False, True])
@pytest.mark.parametrize("call", ["allocate", "sync_folder", "write_durable", "publish"])
def test_a_kill_at_each_stage_of_a_compaction(tmp_path, small_chunks, no_periodic_sync, call, with_survivor):
    scene = Scene(tmp_path, compaction)

    def run():
        act = scene.start()
        if call == "publish":
            Live.publish = lambda live, state, real=Live.publish: die() if state.record_shift else real(live, state)
        else:
            setattr(compacting, call, lambda *arguments, **named: die())
        act()

    with scene.trial(with_survivor):
        assert in_child(run) == -signal.SIGKILL
    assert not (scene.path / "control" / "compacting").exists()
    with Store(scene.path) as store:
        assert (store._log.state().moved_below > 0) == (call == "publish")
        assert len(list(scene.path.glob("index/c.*"))) <= 3


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(
    "prepare",
    [deletion, *(pytest.param(other, marks=pytest.mark.slow) for other in (first_step, later_step, ending_by_hand))],
)
def test_a_kill_after_each_instruction_that_writes(tmp_path, no_periodic_sync, prepare, turn):
    scene = Scene(tmp_path, prepare)

    def run():
        store = Store(scene.path)
        act, writing = prepare(store), write_access_of(store).appender()
        writing._make_room(Growth(rows=1))
        if prepare in (first_step, later_step):
            writing._kernel = traced(writing._kernel)
        else:
            commit.replay = traced(commit.replay)
        act()

    for count in itertools.count(1):
        with scene.trial((count + turn) % 2):
            reached = kill_after_store(run, [scene.path / "control" / "live", *scene.path.glob("*/c.*")], count)
        if not reached:
            break
    assert count > 10 and scene.seen == sorted(scene.seen) and scene.seen[-1] == 1


@pytest.mark.slow
def test_a_kill_at_each_point_of_creation(tmp_path):
    create(tmp_path / "first").close()  # imports zarr
    path = (folder := tmp_path / "folder") / "store"

    def start():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return lambda: create(path, capacity=10)

    existed = []
    for line in lines_that_write(start, folder):
        kill_at_line(start, line)
        existed.append(path.exists())
        with create(path, capacity=10) as store:
            append(store, 1, 3)
        assert_sound(path)
        assert os.listdir(folder) == ["store"]
    assert len(existed) > 30 and existed == sorted(existed) and existed[-1] and not existed[0]


@pytest.mark.slow
def test_a_kill_at_each_point_of_recovery(path, small_chunks, no_periodic_sync):
    def crash():
        store = create(path, frames=True, capacity=20)
        append(store, 0, 10)
        store.sync()
        Stream(store, 1, 9).steps(25)
        die()

    def start():
        shutil.rmtree(path, ignore_errors=True)
        in_child(crash)
        return lambda: Store(path)

    create(path, frames=True, capacity=20).close()
    for line in (lines := lines_that_write(start, path))[:12]:  # the rest are a sync's
        kill_at_line(start, line)
        with Store(path) as store:
            assert contents(store)["episodes"][-1] == (3, {"key": 3}, 0, 7, "interrupted")
            assert (len(store), store.num_added) == (20, 35)
        assert_sound(path)
    assert len(lines) > 12


def test_reopening_neither_doubles_nor_joins(path):
    def crash():
        Stream(create(path), 0, 95).steps(100)
        die()

    assert in_child(crash) == -signal.SIGKILL
    for readonly in (True, False, False):
        with Store(path, readonly=readonly) as store:
            assert len(store) == store.num_added == 100
    with Store(path) as store:
        Stream(store, 2, 3).steps(3)
        found = [(length, ending) for *_, length, ending in contents(store)["episodes"]]
    assert found == [(95, "terminated"), (5, "interrupted"), (3, "terminated")]


def write_until_killed(path, name, key, returned):
    """Steps and whole episodes of 5. `returned` has the count so far, and then what the call under way would add."""
    background_sync.SYNC_SECONDS = 0.01
    store = Store(path)
    stream = Stream(store, key, 7, counter=name)
    for turn in itertools.count():
        returned[1] = returned[0] + (5 if turn % 9 == 8 else 1)
        append(store, key + 500_000 + turn, 5, counter=name) if turn % 9 == 8 else stream.step()
        returned[0] = returned[1]


@pytest.mark.parametrize(
    ("kills", "frames"),
    [(20, False), (20, True), *(pytest.param(500, frames, marks=pytest.mark.slow) for frames in (False, True))],
)
def test_kills_at_random_instants(path, monkeypatch, kills, frames):
    monkeypatch.setattr("replaystore.store.format.schema.MIN_CHUNK_ROWS", 64)
    create(path, frames=frames, told=frames, capacity=300).close()
    rng, returned = random.Random(kills), dict(zip("ab", shared_words(4).reshape(2, 2), strict=True))
    for round in range(kills // 2):
        start = sum(int(words[0]) for words in returned.values())
        with contextlib.ExitStack() as stack:
            children = [
                stack.enter_context(Child(write_until_killed, path, name, (2 * round + place) * 10**6, words))
                for place, (name, words) in enumerate(returned.items())
            ]
            if rng.random() < 0.8:  # otherwise they die while they open and recover the store
                children[0].until(lambda: returned["a"][0] + returned["b"][0] > start)  # noqa: B023
            for child in rng.sample(children, 2):
                time.sleep(rng.random() * 0.03)
                assert child.kill() == -signal.SIGKILL
        with Store(path, readonly=rng.random() < 0.5) as store:
            for name, words in returned.items():
                assert store.counter(name) in words
                words[:] = store.counter(name)
            assert store.num_added == returned["a"][0] + returned["b"][0] and len(store) == min(store.num_added, 300)
            for episode in store.episodes():
                check_episode(store, store.episode(episode.id))
                assert episode.ending != "open" and (episode.tags["key"] % 10**6 < 500_000 or episode.length == 5)
        assert_sound(path)
    assert returned["a"][0] and returned["b"][0]
