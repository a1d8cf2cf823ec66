"""Real processes: killed learners, signals, env runners and evaluation workers."""

import copy
import os
import re
import signal
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from replaystore.store import BusyError, StateError
from replaystore.trainers import train
from tests.trainers.envs import Clock, Fatal, env_id
from tests.trainers.runs import episodes_of, lines_of, same_weights, small, steps_in, training_process, wait_for

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def started_pids():
    return [int(pid) for pid in re.findall(r"as process (\d+)", Path("run/train.log").read_text())]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@pytest.mark.slow
def test_a_run_that_is_killed_three_times_ends_with_exactly_its_steps():
    options = dict(steps=9000, rollout_fragment_length=20, replay_buffer_config={"prioritized_replay": True})
    config = small("dqn", env_id(Clock), **options)
    for kill_at in (700, 3300, 6100):
        with training_process(config) as process:
            wait_for(lambda: steps_in() >= kill_at, process)  # noqa: B023
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(BusyError, match="already training"):
                train(config)
    assert train(config).steps == steps_in() == 9000
    assert all(episode.observations.ravel().tolist() == list(range(episode.length + 1)) for episode in episodes_of())
    lines = lines_of()
    assert [line["training_iteration"] for line in lines] == list(range(1, len(lines) + 1))
    assert [line["steps"] for line in lines] == sorted({line["steps"] for line in lines})


@pytest.mark.slow
def test_sigterm_leaves_a_checkpoint_that_resumes_bit_for_bit():
    config = small("dqn", "CartPole-v1", steps=None, rollout_fragment_length=4)
    with training_process(config) as process:
        wait_for(lambda: steps_in() > 100, process)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
        assert "Traceback" not in process.stdout.read()
    config["steps"] = steps_in() + 100
    train(config)
    train(config | {"run_dir": "unbroken"})
    assert same_weights("run", "unbroken")


def test_runners_share_the_steps_exactly_and_play_the_latest_weights():
    def make_env():  # a closure, which plain pickle could not send
        from tests.trainers.envs import Cue

        return Cue()

    options = dict(num_env_runners=2, num_envs_per_env_runner=2, rollout_fragment_length=3, training_intensity=8)
    evaluation = dict(evaluation_num_workers=1, evaluation_interval=1, min_sample_timesteps_per_iteration=200)
    exploration = {"epsilon_timesteps": 100, "final_epsilon": 0}
    config = small("dqn", None, steps=403, lr=1e-2, exploration_config=exploration, **options, **evaluation)
    result = train(config, env=make_env)
    episodes = episodes_of()
    assert len(episodes) == 403
    assert result.metrics["updates"] == (403 - 20) * 8 // 16
    assert {episode.tags["runner"] for episode in episodes} == {0, 1}
    assert len({episode.seed for episode in episodes}) == 403
    assert [episode.total_reward for episode in episodes[-30:]] == [1] * 30
    assert result.metrics["evaluation"]["episode_reward_mean"] == 1
    assert len(started_pids()) == 3
    assert not any(map(is_running, started_pids()))


@pytest.mark.slow
def test_runners_lag_by_one_update_at_most_and_batches_hold_what_their_environments_gave():
    policies, batches = {}, []

    def note(run):
        for weights in run.policy.parameters():  # so that no two rounds' policies agree for long
            torch.nn.init.normal_(weights)
        policies[run.steps] = copy.deepcopy(run.policy)
        batches.append({key: value.numpy().copy() for key, value in run.batch.items()})

    greedy = {"initial_epsilon": 0, "final_epsilon": 0}
    options = dict(num_env_runners=2, rollout_fragment_length=1, training_intensity=None, n_step=1, gamma=0.5)
    train(small("dqn", "CartPole-v1", steps=300, exploration_config=greedy, **options), callbacks=note)

    env, rounds, transitions, fits = gym.make("CartPole-v1"), [0, 0], {}, []
    for episode in episodes_of():
        obs, runner = env.reset(seed=episode.seed)[0], episode.tags["runner"]
        for t, action in enumerate(episode.actions):
            if (steps := 2 * rounds[runner]) - 4 in policies:
                values = [policies[steps - 2 * lag](torch.from_numpy(obs[None])) for lag in range(3)]
                fits.append([each.argmax() == action for each in values])
            next_obs, reward, terminated, _, _ = env.step(action)
            transitions[episode.id, t] = (obs, action, reward, next_obs, 0 if terminated else 0.5)
            obs, rounds[runner] = next_obs, rounds[runner] + 1
    assert all(latest or previous for latest, previous, _ in fits)
    assert not all(older for _, _, older in fits)
    for batch in batches:
        expected = [transitions[place] for place in zip(batch["episode_id"], batch["t"], strict=True)]
        for column, key in enumerate(["obs", "action", "reward", "next_obs", "discount"]):
            np.testing.assert_array_equal(batch[key], [row[column] for row in expected])


def fuses(count):
    Path("fuses").mkdir()
    for fuse in range(count):
        Path("fuses", str(fuse)).touch()
    return {"folder": os.path.abspath("fuses")}


@pytest.mark.slow
def test_a_runner_that_dies_is_restarted_and_ppos_batch_is_still_filled():
    sizes = []
    config = small("ppo", env_id(Fatal), env_config=fuses(1), num_env_runners=1, steps=64)
    train(config, callbacks=lambda run: sizes.append(len(run.batch["t"])))
    assert sizes == [32, 32]
    assert [(episode.length, episode.ending) for episode in episodes_of()[:2]] == [
        (7, "interrupted"),
        (10, "terminated"),
    ]


@pytest.mark.slow
def test_a_runner_that_keeps_dying_ends_the_run():
    with pytest.raises(StateError, match="died 5 times in a row"):
        train(small("ppo", env_id(Fatal), env_config=fuses(9), num_env_runners=1))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_no_runner_outlives_its_run(number):
    options = dict(steps=None, num_env_runners=1, rollout_fragment_length=10**9)
    with training_process(small("dqn", env_id(Clock), **options)) as process:
        wait_for(lambda: steps_in() > 0, process)
        (runner,) = started_pids()
        assert is_running(runner)
        process.send_signal(number)
        wait_for(lambda: not is_running(runner))
