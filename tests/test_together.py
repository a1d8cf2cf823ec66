"""Features meet: a store with every kind of column goes through upkeep, copies and samplers, and so does a run."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from replaystore.sampler import Balanced, Goals, Mix, Offsets, Packed, Prioritized, Sampler, Transitions
from replaystore.store import InvalidError, Store
from replaystore.store.format import schema
from replaystore.store.integrity.repair import repair
from replaystore.store.offline import export, import_source, merge
from replaystore.trainers import train
from tests.format_2.contents import ADDED, Corridor, action, added, config_of, extras, info, reward
from tests.format_2.model import (
    Held,
    assert_holds,
    assert_observation,
    assert_priorities,
    assert_sound,
    create,
    label,
    play,
    prioritize,
    row,
)
from tests.store.conftest import quick_flushes  # noqa: F401
from tests.trainers.run.recovery.test_backups import wait_for_backup
from tests.trainers.runs import episodes_of, outcome_of, record

THEN = [Held(0, 7, 1), Held(1, 5, 1), Held(2, 6, 0)]
NOW = [Held(0, 7, 2, first_step=3), Held(2, 6, 2), Held(3, 14, 2)]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def store(monkeypatch):
    """It holds NOW, and its snapshot "then" holds THEN. Chunks have 16 rows."""
    monkeypatch.setattr(schema, "MIN_CHUNK_ROWS", 16)
    monkeypatch.setattr(schema, "MAX_CHUNK_ROWS", 16)
    with create("store", capacity=24) as store, store.writer(counter="robot") as writer:
        ids = {e.key: play(writer, e.key, e.length) for e in THEN}
        label(store, 0, ids[0], 1), label(store, 1, ids[1], 1)
        prioritize(store, "errors", 1)
        store.snapshot("then")
        store.backup("backup")
        store.delete(1)
        ids[3] = play(writer, 3, 14)
        for each in NOW:
            label(store, each.key, ids[each.key], 2)
        prioritize(store, "errors", 2)
        yield store


def cameras(store):
    """A picture that was encoded again would differ from these, though not by much."""
    return [store.episode(each.id).observations["camera"].tolist() for each in store.episodes()]


@pytest.mark.parametrize("upkeep", ["none", "compact", "rollback"])
def test_a_backup_follows_upkeep_and_its_restore_goes_back_and_on(store, upkeep):
    if upkeep == "compact":
        store.compact()
    if upkeep == "rollback":
        store.snapshot("now")
        store.rollback("then")
        store.backup("backup")
        store.rollback("now")
    store.backup("backup")
    with Store.restore("backup", "restored") as restored:
        assert_holds(restored, NOW)
        assert_priorities(restored, "errors", 2, 24)
        assert cameras(restored) == cameras(store)
        restored.rollback("then")
        assert_priorities(restored, "errors", 1, 18)
        label(restored, 4, play(restored.writer(counter="robot"), 4, 3), 3)
        restored.backup("backup")
    with Store.restore("backup", "again") as again:
        assert_holds(again, [*THEN, Held(4, 3, 3)])
        assert again.counter("robot") == 21
    assert_sound(store.path, Path("restored"), Path("again"))


@pytest.mark.parametrize("compacted", [False, True])
def test_a_rollback_and_a_fork_bring_back_added_values_and_then_part(store, compacted):
    store.add_column("later", ADDED["latent"])
    store.write_column("later", Sampler(store).all()["id"], np.ones((24, 4)))
    if compacted:
        store.compact()
    with store.fork("then", "fork") as fork:
        store.rollback("then")
        assert not Sampler(store).all()["later"].any()
        ids = Sampler(fork).all()["id"]
        label(fork, 0, ids[:7], 3)
        assert_holds(fork, [Held(0, 7, 3), *THEN[1:]])
        assert Sampler(store).all()["latent"].tolist() == [
            added(e.key, t, e.version)["latent"].tolist() for e in THEN for t in range(e.length)
        ]
    assert_sound(store.path, Path("fork"))


def from_their_first_held_steps(path):
    """A copy numbers an episode's steps from 0, so the one that lost its start is left to other tests."""
    with Store(path) as copy:
        copy.delete(copy.episodes()[0].id)
        assert_holds(copy, NOW[1:])
        return cameras(copy)


@pytest.mark.parametrize("way", ["merge", "import", "parquet", "npz", "d4rl", "minari"])
def test_a_copy_has_every_column(store, way):
    store.compact()
    source = store.path
    if way not in ("merge", "import"):
        export(store, source := Path("out/robot-v0"), format=way)
    if way == "merge":
        merge([source], "copy")
    else:
        import_source(source, "copy")
    assert from_their_first_held_steps("copy") == cameras(store)[1:]
    with create("twin") as twin:  # which has added columns, whatever the copy made of them
        assert merge(["copy"], twin).dropped_extras == []
        assert_holds(twin, NOW[1:])


def test_a_repair_has_every_column(store):
    store.compact()
    store.close()
    repair(Path("store"), Path("repaired"))
    assert from_their_first_held_steps("repaired")


@pytest.fixture
def sources(store):
    """The store, its snapshot, and an import, which has the added columns as extras. Each with what it holds."""
    export(store.snapshot("then"), "then.parquet")
    import_source("then.parquet", "imported")
    store.compact()
    with Store("imported") as imported:
        yield {"now": (store, NOW), "then": (store.snapshot("then"), THEN), "imported": (imported, THEN)}


def drawn_from(sources, size, **options):
    """The windows of a mixed batch, each with its source's episodes by key."""
    mix = Mix({name: (Sampler(store, seed=0, **options), 1) for name, (store, _) in sources.items()})
    batch = mix.sample(size)
    assert np.bincount(batch["source"]).tolist() == [size // len(sources)] * len(sources)
    held = [{each.key: each for each in episodes} for _, episodes in sources.values()]
    return [(row(dict(batch), k), held[batch["source"][k]]) for k in range(size)]


@pytest.mark.parametrize(
    "options",
    [{}, {"selection": Prioritized()}, {"selection": Balanced("tags.key")}, {"where_step": "corrected"}],
    ids=["uniform", "prioritized", "balanced", "where_step"],
)
def test_offsets_on_a_mix(sources, options):
    steps = {"obs": [-1, 2], "info": [0, 1], "action": range(-1, 3), "note": [0, 3], "latent": [-2, 1]}
    windows = drawn_from(sources, 54, window=Offsets(steps), tags=["key"], **options)
    for window, held in windows:
        key, length, version, _, first = held[window["tags"]["key"]]
        for name, offsets in steps.items():
            for k, wanted in enumerate(window["t"] + np.array(offsets)):
                t = int(np.clip(wanted, first, length - (name not in ("obs", "info"))))
                found, mask = row(window[name], k), row(window["mask"][name], k)
                assert set(mask.values() if isinstance(mask, dict) else [mask]) == {t == wanted}
                values = {"info": info(key, t), "action": action(key, t), **extras(key, t), **added(key, t, version)}
                assert_observation(found, key, t) if name == "obs" else np.testing.assert_equal(found, values[name])
        assert "where_step" not in options or added(key, window["t"], version)["corrected"]
    if isinstance(options.get("selection"), Balanced):
        shares = np.unique([(w["source"], w["tags"]["key"]) for w, _ in windows], axis=0, return_counts=True)[1]
        assert shares.tolist() == [6] * 9


@pytest.mark.parametrize("options", [{}, {"selection": Balanced("tags.key")}, {"where_step": "corrected"}], ids=str)
def test_packed_on_a_mix(sources, options):
    for window, held in drawn_from(sources, 12, window=Packed(12), tags=["key"], **options):
        per_step = {name: values for name, values in window.items() if name not in ("weight", "source")}
        for k in range(12):
            found = row(per_step, k)
            (key, length, version, *_), t = held[found["tags"]["key"]], int(found["t"])
            assert (found["is_first"], found["is_last"]) == (t == 0, t == length)
            assert k == 0 or t == (0 if window["is_last"][k - 1] else window["t"][k - 1] + 1)
            assert_observation(found["obs"], key, t)
            step = {"action": action(key, t), **extras(key, t), **added(key, t, version)}
            if t == length:
                step = {name: "" if name == "note" else np.zeros_like(value) for name, value in step.items()}
            step |= {"info": info(key, t), "reward": reward(key, t - 1) if t else 0}
            np.testing.assert_equal({name: found[name] for name in step}, step)
        assert "where_step" not in options or window["corrected"][0]


def test_goals_and_sums_on_a_mix(sources):
    window = Transitions(n_step=2, gamma=0.5, sums=["cost"], goals=Goals(future=1))
    for found, held in drawn_from(sources, 30, window=window, tags=["key"]):
        (key, length, *_), t = held[found["tags"]["key"]], int(found["t"])
        assert found["cost"] == sum(0.5**k * info(key, t + k + 1)["cost"] for k in range(min(2, length - t)))
        assert_observation(found["goal"], key, t + int(found["goal_distance"]))


def test_a_mirror_has_cameras_depth_and_infos_through_a_rollback(store):
    keys = ["obs.joints", "next_obs.camera", "next_obs.depth", "next_info.cost", "t"]
    sampler = Sampler(store, keys=keys, device="cpu", resident=True, seed=0)
    for held in (NOW, THEN):
        batch, plain = sampler.sample(200), Sampler(store, keys=keys).all()
        places = {(int(key), int(t)): k for k, (key, t, _) in enumerate(plain["obs"]["joints"])}
        drawn = [(int(key), int(t)) for key, t, _ in batch["obs"]["joints"]]
        assert set(drawn) == {(e.key, t) for e in held for t in range(e.first_step, e.length)}
        assert batch["next_info"]["cost"].tolist() == [info(key, t + 1)["cost"] for key, t in drawn]
        for name, frames in batch["next_obs"].items():
            assert (frames.to(torch.int32).numpy() == plain["next_obs"][name][[places[each] for each in drawn]]).all()
        store.rollback("then")


@pytest.mark.parametrize("key", ["obs.task", "latent"])
def test_a_mirror_names_a_column_that_it_cannot_hold(store, key):
    with pytest.raises(InvalidError, match=key.removeprefix("obs.")):
        Sampler(store, keys=["action", key], device="cpu", resident=True)


class Crash(Exception):
    pass


def crash_at(step):
    def monitor(run):
        wait_for_backup()
        if run.steps >= step:
            raise Crash

    return monitor


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
def test_a_run_with_wrappers_is_redone_moved_and_branched_as_if_unbroken(name, caplog):
    record("demos", config_of(name)["env"], 20, continuous=True)
    train(config_of(name, run_dir="unbroken"))
    config = config_of(name, backup="backup", backup_interval_s=0)
    for step, is_lost in ((27, False), (43, True), (59, False), (70, True)):
        with pytest.raises(Crash):
            train(config, monitor=crash_at(step))
        if is_lost:
            shutil.rmtree(name)
    train(config)
    train(config_of(name, run_dir="branch", from_checkpoint=f"{name}@32"))
    assert outcome_of(name) == outcome_of("unbroken")
    assert outcome_of("branch") | {"kept": None} == outcome_of("unbroken") | {"kept": None}
    assert "exact" not in caplog.text
    episodes = episodes_of(f"{name}/store")
    assert np.concatenate([e.rewards for e in episodes]).tolist() == [count / 8 for count in range(1, 81)]
    for episode in episodes if name != "sac" else ():
        allowed = [Corridor.seen_at(t)[1]["allowed"].tolist() for t in range(episode.length + 1)]
        assert episode.infos["allowed"].tolist() == allowed
