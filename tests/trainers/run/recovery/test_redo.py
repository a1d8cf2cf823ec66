"""A run that was killed goes through its stored steps again, and ends as an unbroken one."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from replaystore.store import Store, pins
from replaystore.store.format import schema
from replaystore.trainers import train
from replaystore.trainers.run.recovery import redo
from tests.trainers.envs import Clock, Cue, Unrepeatable, env_id
from tests.trainers.run.test_resume import BURSTS, LSTM, MIXED, NORMALISED, OFFLINE, Crash, crash, without_times
from tests.trainers.runs import ROOT, episodes_of, lines_of, record, same_weights, small, steps_in

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLOCK = env_id(Clock)
TINY_STORE = {"replay_buffer_config": {"prioritized_replay": True, "capacity": 25}}
MIRRORED = {"replay_buffer_config": TINY_STORE["replay_buffer_config"] | {"resident": True}}


class Fuse:
    """Makes environments that count their calls, and crash in place of a chosen step."""

    def __init__(self, env, **options):
        self._env, self._options = env, options
        self.steps = self.resets = 0
        self.at = self._store = None

    def stored(self):
        self._store = self._store or Store("run/store", readonly=True)
        return self._store.num_added

    def __call__(self):
        fuse = self

        class Fused(gym.Wrapper):
            def reset(self, **options):
                fuse.resets += 1
                return self.env.reset(**options)

            def step(self, action):
                fuse.steps += 1
                if fuse.at is not None and fuse.stored() == fuse.at:
                    raise Crash
                return self.env.step(action)

        return Fused(gym.make(self._env, **self._options))


def crash_after(steps, config, fuse, **code):
    fuse.at = steps
    with pytest.raises(Crash):
        train(config, env=fuse, **code)
    fuse.at = None
    assert steps_in() == steps


def outcome(run_dir):
    """All that must be as in an unbroken run."""
    found = {"metrics": without_times(run_dir)}
    checkpoint = torch.load(max(Path(run_dir, "checkpoints").glob("*.pt")), weights_only=True)
    found["networks"] = {name: tensor.tolist() for name, tensor in checkpoint["learner"]["networks"].items()}
    if Path(run_dir, "store").exists():
        found["episodes"] = [
            (e.id, e.seed, e.ending, e.first_step, [part.tolist() for part in parts])
            for e in episodes_of(f"{run_dir}/store")
            for parts in [(e.observations, e.actions, e.rewards, *e.extras.values())]
        ]
        with Store(f"{run_dir}/store", readonly=True) as store:
            found["priorities"] = [store.priorities(name)["priority"].tolist() for name in store.priority_sets()]
            found["pins"] = pins.pin_names(store)
    return found


def warnings_in(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("dqn", "CartPole-v1", MIXED | BURSTS | dict(noisy=True, n_step=3, frame_stack=2, clip_rewards=0.5)),
        ("dqn", "CartPole-v1", TINY_STORE | dict(checkpoint_freq=0, num_envs_per_env_runner=3, horizon=5)),
        ("sac", "Pendulum-v1", TINY_STORE | dict(n_step=2, horizon=45)),
        ("dqn", "CartPole-v1", MIRRORED | dict(input={"sampler": 0.5, "data": 0.5}, n_step=2)),
        ("ppo", "CartPole-v1", NORMALISED | dict(model=LSTM, rollout_fragment_length=5, checkpoint_freq=2)),
        ("ppo", "Pendulum-v1", dict(batch_mode="complete_episodes", horizon=9, num_envs_per_env_runner=2)),
        pytest.param("iql", "Pendulum-v1", MIXED | dict(horizon=30), marks=pytest.mark.slow),
    ],
)
def test_a_run_that_crashes_again_and_again_ends_as_an_unbroken_one(algorithm, env, options, caplog):
    record("data", env, 50)
    config, fuse = small(algorithm, None, min_sample_timesteps_per_iteration=30, **options), Fuse(env)
    train(config | {"run_dir": "unbroken"}, env=fuse)
    for steps in (1, 29, 47, 50, 88):
        crash_after(steps, config, fuse)
    train(config, env=fuse)
    assert outcome("run") == outcome("unbroken")
    assert not [line for line in warnings_in(caplog) if "exact" in line]


@pytest.mark.parametrize("writes", [False, True])
def test_a_redo_keeps_an_added_columns_values_and_says_if_they_changed(writes, caplog):
    def label(run):
        run.store.add_column("seen", gym.spaces.Discrete(2))
        if writes:
            run.store.write_column("seen", run.batch["id"], torch.ones_like(run.batch["id"]))

    config, fuse = small("dqn", None, min_sample_timesteps_per_iteration=30), Fuse("CartPole-v1")
    crash_after(47, config, fuse, callbacks=[label])
    before = np.concatenate([episode.added["seen"] for episode in episodes_of("run/store")])
    train(config, env=fuse)
    after = np.concatenate([episode.added["seen"] for episode in episodes_of("run/store")])
    assert before.any() == writes and after[:47].tolist() == before.tolist()
    assert any("column 'seen' of its store has been written" in line for line in warnings_in(caplog)) == writes


def test_a_run_that_only_reads_files_ends_as_an_unbroken_one():
    record("data", "CartPole-v1", 50)
    config = small("bc", "CartPole-v1", min_sample_timesteps_per_iteration=20, checkpoint_freq=2, **OFFLINE)
    train(config | {"run_dir": "unbroken"})
    for steps in (30, 70):
        crash(config, at=steps)
    train(config)
    assert outcome("run") == outcome("unbroken")


def test_frames_derived_columns_and_a_callbacks_own_sampler_see_the_store_as_it_was():
    def look(run):
        run.log(held=len(run.store), added=run.store.num_added, episodes=len(run.store.episodes()))

    code = dict(derived={"length": lambda episode: episode.total_reward + episode.length}, callbacks=look)
    code["loss"] = lambda batch, run: (batch["length"][:, None] * run.policy(batch["obs"])).mean()
    config = small("dqn", None, frame_stack=2, checkpoint_freq=2, min_sample_timesteps_per_iteration=15)
    config["replay_buffer_config"], fuse = {"capacity": 20}, Fuse(env_id(Cue), view="image", delay=3)
    train(config | {"run_dir": "unbroken"}, env=fuse, **code)
    for steps in (27, 58):
        crash_after(steps, config, fuse, **code)
    train(config, env=fuse, **code)
    assert outcome("run") == outcome("unbroken")


def test_steps_whose_chunks_were_evicted_since_the_checkpoint_are_redone(monkeypatch):
    monkeypatch.setattr(schema, "MIN_CHUNK_ROWS", 16)
    monkeypatch.setattr(schema, "MAX_CHUNK_ROWS", 16)
    options = dict(steps=150, rollout_fragment_length=10, checkpoint_freq=0, **TINY_STORE)
    config, fuse = small("dqn", None, epsilon=1.0, **options), Fuse(CLOCK, length=20)
    train(config | {"run_dir": "unbroken"}, env=fuse)
    crash_after(135, config, fuse)
    with Store("run/store", readonly=True) as store:
        assert store.snapshot_bytes() > 0
    train(config, env=fuse)
    assert outcome("run") == outcome("unbroken")
    assert sorted(os.listdir("run/store/index")) == sorted(os.listdir("unbroken/store/index"))


def test_only_the_open_episodes_are_played_again():
    config, fuse = small("dqn", None, steps=77, num_envs_per_env_runner=2), Fuse(CLOCK, length=10)
    crash_after(76, config, fuse)
    fuse.steps = fuse.resets = 0
    train(config, env=fuse)
    assert (fuse.steps, fuse.resets) == (8 + 8 + 1, 2)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_redo_can_be_stopped_and_can_crash_and_loses_no_progress(algorithm):
    config = small(algorithm, "CartPole-v1", checkpoint_freq=0, steps=200, replay_buffer_config={"capacity": 40})
    config["replay_buffer_config"] |= {"prioritized_replay": True} if algorithm == "dqn" else {}
    train(config | {"run_dir": "unbroken"})
    crash(config, at=160)
    stopped = train(config, monitor=lambda run: run.steps >= 64 and run.stop())
    assert (stopped.status, stopped.steps, steps_in()) == ("stopped", 64, 160)
    crash(config, at=96)
    seen = []
    train(config, monitor=lambda run: seen.append((run.steps, run.redo_until)))
    assert (seen[0], seen[-1]) == ((64, 160), (200, 0))
    assert outcome("run") == outcome("unbroken")


def test_a_long_redo_says_how_far_it_is(caplog, monkeypatch):
    monkeypatch.setattr(redo, "_SECONDS_BETWEEN_NOTES", -1)
    crash(config := small("dqn", CLOCK, steps=12), at=10)
    with caplog.at_level(logging.INFO):
        train(config)
    assert "Redone 4 of 10 steps" in caplog.text


@pytest.mark.parametrize(
    "config",
    [
        small("dqn", "CartPole-v1", n_step=2, **TINY_STORE),
        pytest.param(small("ppo", "CartPole-v1", model=LSTM, train_batch_size=16), marks=pytest.mark.slow),
        pytest.param(small("sac", "Pendulum-v1", horizon=25, **TINY_STORE), marks=pytest.mark.slow),
    ],
)
def test_a_really_killed_run_ends_as_an_unbroken_one(config):
    config = config | dict(min_sample_timesteps_per_iteration=20, num_envs_per_env_runner=2, steps=64)
    command = [sys.executable, "-m", "tests.trainers.run.lives", json.dumps(config)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 5
    assert outcome("run") == outcome("unbroken")


def compact(store):
    store.delete(1)
    store.compact()


def roll_back(store):
    store.snapshot("now")
    store.rollback("now")


def damage_the_newest_checkpoint(store):
    max(Path("run/checkpoints").glob("*.pt")).write_bytes(b"")


def drop_the_pin(store):
    """As in a checkpoint of the first release."""
    for name in pins.pin_names(store):
        pins.release_pin(store, name)
    checkpoint = torch.load(path := max(Path("run/checkpoints").glob("*.pt")), weights_only=True)
    del checkpoint["pin"], checkpoint["collector"]["runner"]["frames"], checkpoint["collector"]["runner"]["actions"]
    torch.save(checkpoint, path)


def add_an_episode(store):
    store.append_episode(np.zeros((51, 1), np.float32), np.zeros(50, int), np.zeros(50))


CAUSES = {
    "compacted": compact,
    "rolled back": roll_back,
    "edited": lambda store: store.delete(1),
    "been edited": lambda store: store.tag(2, {"good": True}),
    "has been edited": lambda store: store.resize(5000),
    "not kept its past": damage_the_newest_checkpoint,
    "has not kept": drop_the_pin,
    "another writer": add_an_episode,
    "no checkpoint": lambda store: shutil.rmtree("run/checkpoints"),
}


def watched(config, *overrides):
    """For each update: the step that it follows, and for PPO the steps that it learns from."""
    seen = []

    def watch(run):
        seen.append((run.steps, sorted(run.batch["t"].tolist()) if config["algorithm"] == "ppo" else None))

    train(config, overrides, callbacks=watch)
    return seen


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("algorithm", [pytest.param("dqn", marks=pytest.mark.slow), "ppo"])
def test_a_redo_that_cannot_be_exact_says_why_and_makes_every_update(algorithm, cause, caplog):
    options = dict(train_batch_size=8, min_sample_timesteps_per_iteration=8, checkpoint_freq=4, steps=72)
    config = small(algorithm, CLOCK, env_config={"length": 7}, **options) | (BURSTS if algorithm == "dqn" else {})
    unbroken = watched(config | {"run_dir": "unbroken"})
    config["replay_buffer_config"] = {"path": "shared"}
    crash(config, at=70 if algorithm == "dqn" else 56)
    with Store("shared") as store:
        CAUSES[cause](store)
    caplog.clear()
    seen = watched(config)
    redone = [update for update in seen if update[0] <= 56]
    if cause in ("edited", "compacted"):  # the deleted steps cannot be learned from
        assert [steps for steps, _ in seen] == [steps for steps, _ in unbroken[-len(seen) :]]
    else:
        assert redone == unbroken[-len(seen) :][: len(redone)]
    assert [(line["steps"], line["updates"]) for line in lines_of()] == [
        (line["steps"], line["updates"]) for line in lines_of("unbroken")
    ]
    (line,) = [line for line in warnings_in(caplog) if "not exact" in line]
    assert cause in line
    with Store("shared", readonly=True) as store:
        assert not pins.pin_names(store)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(algorithm="dqn", rollout_fragment_length=4),
        dict(algorithm="ppo", train_batch_size=16),
    ],
)
def test_runner_processes_lose_no_update(options, caplog):
    config = small(env=CLOCK, checkpoint_freq=0, **options)
    unbroken = watched(config | {"run_dir": "unbroken"})
    crash(config | {"num_env_runners": 1}, at=64)
    train(config | {"num_env_runners": 1}, monitor=lambda run: run.steps >= 32 and run.stop())
    assert [line for line in warnings_in(caplog) if "not exact, as its env runners are processes" in line]
    seen = watched(config)
    assert [steps for steps, _ in seen] == [steps for steps, _ in unbroken if steps >= 32]
    assert (lines_of()[-1]["updates"], steps_in()) == (len(unbroken), 100)


def test_ppo_makes_its_updates_even_if_their_steps_are_gone():
    config = small("ppo", CLOCK, checkpoint_freq=0, steps=192, replay_buffer_config={"capacity": 40})
    crash(config, at=160)
    with Store("run/store") as store:
        store.tag(2, {"good": True})
    assert [(steps, len(batch)) for steps, batch in watched(config)] == [(32 * k, 32) for k in range(1, 7)]


def test_a_round_of_whole_episodes_is_redone_as_one():
    config = small("ppo", CLOCK, env_config={"length": 21}, batch_mode="complete_episodes", checkpoint_freq=0)
    config["steps"] = 168
    unbroken = watched(config | {"run_dir": "unbroken"})
    crash(config, at=126)
    shutil.rmtree("run/checkpoints")
    assert watched(config) == unbroken


@pytest.mark.parametrize(
    ("env", "override", "cause"),
    [
        (env_id(Unrepeatable), "steps=100", "did not repeat step 0"),
        ("CartPole-v1", "epsilon=1.0", "chooses other actions"),
        ("CartPole-v1", "num_envs_per_env_runner=2", "no state for these environments"),
    ],
)
def test_another_environment_or_other_options_are_noticed(env, override, cause, caplog):
    config = small("dqn", env, epsilon=0.0, training_intensity=16)
    crash(config, at=55)
    result = train(config, [override])
    assert (result.metrics["updates"], steps_in()) == (80, 100)
    assert [cause in line for line in warnings_in(caplog) if "not exact" in line] == [True]


@pytest.mark.parametrize("change", [lambda store: store.delete(0), add_an_episode, None], ids=["lost", "grown", "same"])
def test_an_input_that_has_changed_is_named(change, caplog):
    record("data", CLOCK, 50)
    crash(config := small("dqn", CLOCK, **MIXED), at=55)
    if change:
        with Store("data") as store:
            change(store)
    assert train(config).steps == 100
    assert ["its input data" in line for line in warnings_in(caplog) if "not exact" in line] == [True] * bool(change)


def test_a_damaged_copy_of_the_priorities_is_not_used(caplog):
    crash(config := small("dqn", CLOCK, min_sample_timesteps_per_iteration=30, **TINY_STORE), at=55)
    (leaves,) = Path("run/store/control").glob("*.leaves")
    leaves.write_bytes(leaves.read_bytes()[:-1] + b"\1")
    assert train(config).metrics["updates"] == 81
    assert ["damaged" in line for line in warnings_in(caplog) if "not exact" in line] == [True]


def test_turns_that_differ_from_the_stored_ones_end_the_runners_part(caplog):
    config = small("ppo", CLOCK, num_envs_per_env_runner=2, rollout_fragment_length=16, checkpoint_freq=0)
    crash(config, at=64)
    assert [steps for steps, _ in watched(config, "fewest_episodes=true")] == [32, 64, 96]
    assert [line for line in warnings_in(caplog) if "took other turns" in line]


def test_a_stopped_or_finished_run_pins_nothing():
    config, held = small("dqn", CLOCK, min_sample_timesteps_per_iteration=10, **TINY_STORE), set()

    def stop(run):
        held.add(len(pins.pin_names(run.store)))
        if run.steps == 35:
            run.stop()

    train(config, monitor=stop)
    assert (held, outcome("run")["pins"]) == ({1}, [])
    train(config)
    with Store("run/store") as store:  # as a kill just after the last checkpoint leaves it
        assert not pins.pin_names(store)
        pins.take_pin(store, f"checkpoint-{json.loads(Path('run/run.json').read_text())['id']}-0")
    assert train(config).status == "already finished"
    assert outcome("run")["pins"] == []
    assert not list(Path("run/store/control").glob("*.leaves"))


def test_a_stopped_run_goes_on_exactly_in_an_episode_that_is_longer_than_its_store():
    config = small("sac", "Pendulum-v1", **TINY_STORE)
    train(config | {"run_dir": "unbroken"})
    train(config, monitor=lambda run: run.steps == 60 and run.stop())
    train(config)
    assert same_weights("run", "unbroken")
