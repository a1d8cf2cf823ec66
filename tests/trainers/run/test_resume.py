"""Stopping a run and starting it again."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from replaystore.store import DamagedError, InvalidError, Store
from replaystore.store.integrity.repair import repair
from replaystore.trainers import train
from tests.trainers.envs import Clock, Unrepeatable, env_id
from tests.trainers.runs import episodes_of, lines_of, record, same_weights, small, steps_in

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLOCK = env_id(Clock)
PRIORITIZED = {"prioritized_replay": True, "prioritized_replay_beta": [[0, 0.4], [100, 1]], "capacity": 70}
MIXED = {"input": {"data": [[0, 0.7], [100, 0.2]], "sampler": 0.5}, "replay_buffer_config": PRIORITIZED}
OFFLINE = {"input": "data", "replay_buffer_config": {"prioritized_replay": True}}
BURSTS = {"rollout_fragment_length": 7, "training_intensity": 10, "num_envs_per_env_runner": 2}
LSTM = {"fcnet_hiddens": [], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3}
NORMALISED = {"observation_filter": "MeanStdFilter", "normalize_rewards": True, "num_envs_per_env_runner": 3}


def stop_after(moves):
    left = iter(range(moves - 1, -1, -1))
    return lambda run: next(left, 0) or run.stop()


def without_times(run_dir):
    return [line | {"time_total_s": None} for line in lines_of(run_dir)]


class Crash(Exception):
    pass


def crash(config, at):
    """Like a kill, this leaves the store ahead of the checkpoint."""

    def watch(run):
        if run.steps >= at:
            raise Crash

    with pytest.raises(Crash):
        train(config, monitor=watch)


@pytest.mark.parametrize(
    ("algorithm", "env", "moves", "options"),
    [
        ("dqn", "CartPole-v1", 23, MIXED | BURSTS | dict(noisy=True, num_atoms=5, n_step=3, frame_stack=2)),
        ("dqn", "CartPole-v1", 61, dict(optimizer="AdamW", target_network_update_freq=15)),
        ("sac", "Pendulum-v1", 61, MIXED | dict(num_critics=3, policy_delay=2, n_step=2, horizon=30)),
        ("sac", "LunarLanderContinuous-v3", 61, MIXED | dict(replay_buffer_config={"prioritized_replay": True})),
        ("ppo", "CartPole-v1", 3, NORMALISED | dict(model=LSTM, rollout_fragment_length=5, kl_coeff=0.2)),
        ("ppo", "Pendulum-v1", 3, dict(batch_mode="complete_episodes", horizon=20)),
        ("iql", "Pendulum-v1", 77, OFFLINE),
        ("bc", "CartPole-v1", 77, OFFLINE),
    ],
)
def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(algorithm, env, moves, options):
    if "Lunar" in env:
        pytest.importorskip("Box2D")
    record("data", env, 50)
    reports = dict(min_sample_timesteps_per_iteration=40, evaluation_interval=2, evaluation_duration=1)
    config = small(algorithm, env, **reports, **options)
    train(config | {"run_dir": "unbroken"})
    stops = 0
    while train(config, monitor=stop_after(moves)).status == "stopped":
        stops += 1
    assert stops >= 2
    assert same_weights("run", "unbroken")
    assert without_times("run") == without_times("unbroken")


@pytest.mark.parametrize("where", ["step", "update"])
def test_ctrl_c_within_ppos_round_or_update_changes_nothing(where):
    calls = []

    def interrupt(place):
        calls.append(place)
        if place == where and calls.count(place) == 4 and interrupting:
            signal.raise_signal(signal.SIGINT)

    class Interrupted(Clock):
        def step(self, action):
            interrupt("step")
            return super().step(action)

    def loss(batch, run):
        interrupt("update")
        return torch.zeros(())

    config, interrupting = small("ppo", None, model=LSTM, num_epochs=3, num_envs_per_env_runner=3), True
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(config, env=Interrupted, loss=loss)
    finally:
        signal.signal(signal.SIGINT, handler)
    interrupting = False
    assert steps_in() == (6 if where == "step" else 64)
    for run_dir in ("run", "unbroken"):
        train(config | {"run_dir": run_dir}, env=Interrupted, loss=loss)
    assert same_weights("run", "unbroken")


def test_an_episode_goes_on_where_it_was_stopped():
    config = small("dqn", CLOCK, steps=60)
    train(config, monitor=stop_after(5))
    train(config)
    (episode,) = episodes_of()
    assert (episode.ending, episode.observations.ravel().tolist()) == ("terminated", list(range(61)))


def test_an_environment_that_does_not_repeat_itself_begins_a_new_episode_and_says_so(caplog):
    config = small("dqn", env_id(Unrepeatable), steps=65)
    train(config, monitor=stop_after(5))
    train(config)
    assert [(episode.length, episode.ending) for episode in episodes_of()] == [(5, "interrupted"), (60, "terminated")]
    assert "did not repeat step 0" in caplog.text


def test_metrics_have_no_torn_or_repeated_line_after_a_crash():
    config = small("dqn", CLOCK, min_sample_timesteps_per_iteration=10, checkpoint_freq=4)
    crash(config, at=65)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"training_iteration": 7, "ste')
    train(config)
    assert [(line["training_iteration"], line["steps"]) for line in lines_of()] == [(i, 10 * i) for i in range(1, 11)]


@pytest.mark.parametrize(("checkpoint_freq", "runners"), [(0, 0), (2, 0), pytest.param(2, 1, marks=pytest.mark.slow)])
def test_episodes_that_ended_after_the_checkpoint_are_in_the_metrics(checkpoint_freq, runners):
    options = dict(horizon=7, min_sample_timesteps_per_iteration=20, replay_buffer_config={"path": "shared"})
    config = small("dqn", "CartPole-v1", checkpoint_freq=checkpoint_freq, num_env_runners=runners, **options)
    crash(config, at=75)
    record("shared", "CartPole-v1", 100)
    line = train(config).metrics
    ended = [e.total_reward for e in episodes_of("shared") if e.tags and e.ending != "interrupted"]
    assert (line["episodes_total"], line["episode_reward_mean"]) == (len(ended), pytest.approx(np.mean(ended)))


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_run_goes_on_in_its_repaired_store(algorithm):
    config = small(algorithm, CLOCK, steps=70)
    before = train(config).metrics
    os.rename("run/store", "damaged")
    with open("damaged/reward/c.0", "r+b") as rewards:
        rewards.seek(8 * 30)
        rewards.write(b"\1")
    assert repair(Path("damaged"), Path("run/store")).transitions == 68
    after = train(config, ["steps=140"]).metrics
    assert (after["steps"], after["episodes_total"], steps_in()) == (140, 2, 138)
    assert after["updates"] > before["updates"]


def test_a_finished_run_does_nothing_until_steps_is_raised():
    config = small("dqn", CLOCK, steps=40)
    assert [train(config).status for _ in range(2)] == ["finished", "already finished"]
    assert train(config, ["steps=30"]).steps == steps_in() == 40
    assert train(config, ["steps=70", "lr=0.1"]).metrics["updates"] == 51
    assert [episode.length for episode in episodes_of()] == [60, 10]


def test_a_change_that_can_be_resumed_is_logged(caplog):
    train(small("dqn", CLOCK, steps=5, lr=0.5), derived={"length": lambda episode: episode.length})
    train(small("dqn", CLOCK, steps=9, lr=0.25))
    assert "lr was 0.5 and is now 0.25" in caplog.text
    assert "train(derived=...) was given and is now not" in caplog.text


def test_a_finished_run_writes_a_lost_policy_again():
    for run_dir in ("run", "intact"):
        train(small("dqn", CLOCK, run_dir, steps=25))
    os.remove("run/policy.pt")
    assert train(small("dqn", CLOCK, steps=25)).status == "already finished"
    assert same_weights("run", "intact")


def test_a_run_folder_can_be_moved():
    train(small("dqn", CLOCK, "old", steps=40))
    os.rename("old", "run")
    assert train(small("dqn", CLOCK)).steps == steps_in() == 100


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("algorithm=iql", "algorithm was"),
        ("env=CartPole-v1", "env was"),
        ("model.fcnet_hiddens=[3]", "model.fcnet_hiddens"),
        ("optimizer.amsgrad=true", "optimizer.amsgrad was"),
        ("optimizer=SGD", "optimizer.type"),
        ("replay_buffer_config.prioritized_replay=true", "prioritized_replay"),
        ("replay_buffer_config.capacity=10", "capacity"),
        ("replay_buffer_config.path=elsewhere", "replay_buffer_config.path"),
    ],
)
def test_a_change_that_cannot_be_resumed_is_refused_by_name(override, name):
    config = small("dqn", CLOCK, steps=5)
    train(config)
    with pytest.raises(InvalidError, match=name):
        train(config, ["steps=10", override])
    assert train(config, ["steps=10"]).steps == 10


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["learner"]["networks"]["policy.head.weight"]
    content[content.index(weights.numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:999]),
        lambda path: torch.save({"a": Payload()}, path),
    ],
    ids=["bit", "cut", "code"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, caplog):
    config = small("dqn", CLOCK, min_sample_timesteps_per_iteration=30)
    crash(config, at=65)
    damage(max(Path("run/checkpoints").glob("*.pt")))
    assert train(config).steps == steps_in() == 100
    assert "with the checkpoint of step 30" in caplog.text
    assert not Path("ran").exists()


def test_with_every_checkpoint_damaged_the_way_out_works():
    train(small("dqn", CLOCK, steps=30))
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(DamagedError, match="delete that folder"):
        train(small("dqn", CLOCK))
    os.rename("run/checkpoints", "deleted")
    assert train(small("dqn", CLOCK)).steps == steps_in() == 100


def test_a_checkpoint_does_not_grow_with_the_store():
    sizes = []
    for name, held in [("small", 1), ("large", 200_000)]:
        with Store(f"{name}.zarr", Clock.observation_space, Clock().action_space) as store:
            store.append_episode(np.ones((held + 1, 1), np.float32), np.zeros(held, int), np.zeros(held))
        train(small("dqn", CLOCK, name, replay_buffer_config={"path": f"{name}.zarr", "prioritized_replay": True}))
        sizes.append(max(path.stat().st_size for path in Path(name, "checkpoints").iterdir()))
    assert sizes[1] < sizes[0] + 1000
