from pathlib import Path

import numpy as np
import pytest
import yaml

from replaystore.store import InvalidError, NotFoundError
from replaystore.trainers.config.reader import read_trials
from replaystore.trainers.config.value_types import value_at
from tests.trainers import options_page

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DQN = "algorithm: dqn\nenv: CartPole-v1\n"


def trials(text, *overrides):
    Path("my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_trials("my.yaml", overrides)


def config(text, *overrides):
    (trial,) = trials(text, *overrides)
    return trial.config


@pytest.mark.parametrize(
    ("typed", "name", "value"),
    [
        ("lr: 3e-4", "lr", 0.0003),
        ("lr: '3e-4'", "lr", 0.0003),
        ("steps: 1e5", "steps", 100_000),
        ("steps: 100_000", "steps", 100_000),
        ("seed: 010", "seed", 10),
        ("training_intensity: None", "training_intensity", None),
        ("double_q: False", "double_q", False),
        ("td_error_loss_fn: MSE", "td_error_loss_fn", "mse"),
        ("run_dir: 2024", "run_dir", "2024"),
        ("input: demos.json", "input", {"demos.json": 1}),
        ("input: [a.json, sampler]", "input", {"a.json": 1, "sampler": 1}),
        ("num_workers: 3", "num_env_runners", 3),
        ("stop: {timesteps_total: 500}", "steps", 500),
        ("stop: {env_runners/episode_return_mean: 9}", "stop", {"episode_reward_mean": 9}),
        ("replay_buffer_config: {training_starts: 18000}", "num_steps_sampled_before_learning_starts", 18000),
        ("", "run_dir", "runs/my"),
    ],
)
def test_values_are_read_as_their_author_meant(typed, name, value):
    assert getattr(config(DQN + typed), name) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    assert config((DQN + "lr: 1e-3\n").replace("\n", "\r\n").encode(encoding)) == config(DQN + "lr: 1e-3\n")


@pytest.mark.parametrize(
    ("buffer", "prioritized"),
    [
        ("{type: MultiAgentReplayBuffer}", False),
        ("{type: MultiAgentReplayBuffer, prioritized_replay: true}", True),
        ("{type: PrioritizedEpisodeReplayBuffer}", True),
        ("{type: PrioritizedEpisodeReplayBuffer, prioritized_replay: false}", False),
    ],
)
def test_prioritized_replay_wins_over_type(buffer, prioritized):
    assert config(f"{DQN}replay_buffer_config: {buffer}").replay_buffer_config.prioritized is prioritized


def test_overrides_reach_nested_options_and_win_under_any_name():
    text = DQN + "replay_buffer_config: {alpha: 0.1, capacity: 50}\nnum_env_runners: 1\ninput: {a.json: 1}"
    read = config(text, "replay_buffer_config.alpha=0.7", "num_workers=2", "input.b.json=3", "run_dir=1e3")
    assert (read.replay_buffer_config.prioritized_replay_alpha, read.replay_buffer_config.capacity) == (0.7, 50)
    assert (read.num_env_runners, read.input, read.run_dir) == (2, {"a.json": 1, "b.json": 3}, "1e3")


def test_an_overriding_group_wins_for_the_options_that_live_outside_it():
    text = DQN + "replay_buffer_config: {training_starts: 500}\nstop: {timesteps_total: 900}"
    read = config(text, "replay_buffer_config={training_starts: 20}", "stop={timesteps_total: 70}")
    assert (read.num_steps_sampled_before_learning_starts, read.steps) == (20, 70)
    grid = trials(DQN + "model: {fcnet_hiddens: [7]}", "hiddens.grid_search=[[1], [2]]")
    assert [trial.config.model.fcnet_hiddens for trial in grid] == [[7], [7]]
    with pytest.raises(InvalidError, match="Keep one"):
        config(text, "replay_buffer_config={training_starts: 20, learning_starts: 30}")


def test_a_file_that_plain_yaml_has_read_gives_the_same():
    text = DQN + "run_dir: a\nlr: 1e-4\noptimizer: {type: AdamW, adam_epsilon: 1e-7, betas: [9e-1, 0.99]}"
    assert read_trials(yaml.safe_load(text))[0].config == config(text)


def test_a_mapping_may_hold_paths_and_numpy_numbers_and_is_left_alone():
    options = {"algorithm": "DQN", "run_dir": Path("here"), "seed": np.int64(3), "num_workers": 2}
    (trial,) = read_trials(options, {"model.fcnet_hiddens": (8, 8)})
    assert (trial.config.run_dir, trial.config.seed, trial.config.model.fcnet_hiddens) == ("here", 3, [8, 8])
    assert list(options) == ["algorithm", "run_dir", "seed", "num_workers"]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("exploration_config: {epsilone_timesteps: 5}", "epsilone_timesteps is not an option. Did you mean epsilon_t"),
        ("gama: 0.9", "Did you mean gamma?"),
        ("capacity: 10", "Did you mean replay_buffer_config.capacity?"),
        ("model.use_lstm: true", "write this as `model: {use_lstm"),
        ("max_episode_steps: 200", "Set it in input_config"),
        ("twin_q: true", "an option of sac, iql"),
        ("framework: tf2", "framework: the trainers are written in torch"),
        ("gamma: 1.5", "gamma: expected less than or equal to 1"),
        ("gamma: 0,99", "gamma: expected a number"),
        ("steps: 10.5", "steps: expected a valid integer"),
        ("steps: true", "steps: expected a number"),
        ("lr: .inf", "lr: expected a number"),
        ("lr: [[10, 1], [0, 2]]", "must rise"),
        ("lr: 1\nlr: 2", "line 4: not valid YAML: lr is given twice"),
        ("model:\n\tuse_lstm: true", "Indent with spaces"),
        ("model: 3", "model: expected a group of options"),
        ("model: {use_lstm: true}", "only ppo is recurrent"),
        ("num_workers: 1\nnum_env_runners: 2", "another name for num_env_runners"),
        ("input: {a: 0, sampler: [[0, 1], [9, 0]]}", "no source has a share above 0 at step 9"),
        ("stop: {episode_reward_meen: 1}", "Did you mean episode_reward_mean?"),
        ("stop: {evaluation/episode_reward_mean: 1}", "Set evaluation_interval"),
        ("lr: {grid_search: []}", "at least one value"),
        ("lr: {grid_search: [1, -1]}", "lr: expected a number of 0 or more"),
        ("env_config: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("env_config: &a {b: *a}", "nests more than"),
        ("env_config: " + "[" * 2000 + "]" * 2000, "nests more than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(typed, message):
    with pytest.raises(InvalidError) as refusal:
        config(DQN + typed)
    assert message in str(refusal.value)


def test_every_mistake_is_reported_at_once():
    with pytest.raises(InvalidError, match=r"(?s)gamma: .*\n.*Did you mean noisy"):
        config(DQN + "gamma: 2\nnoisey: true")


@pytest.mark.parametrize(
    ("text", "message"),
    [("algoritm: dqn", "Did you mean algorithm"), ("algorithm: dgn", "Did you mean dqn"), ("", "must hold options")],
)
def test_the_algorithm_is_needed(text, message):
    with pytest.raises(InvalidError, match=message):
        config(text)


def test_a_missing_file_and_a_malformed_override():
    with pytest.raises(NotFoundError, match=r"absent\.yaml"):
        read_trials("absent.yaml")
    with pytest.raises(InvalidError, match="not KEY=VALUE"):
        config(DQN, "lr")


def test_ppo_says_why_it_takes_no_offline_input():
    with pytest.raises(InvalidError, match="on-policy"):
        config("algorithm: ppo\ninput: {a.json: 0.5, sampler: 0.5}")


def test_a_grid_gives_each_combination_a_folder_inside_run_dir():
    grid = trials(DQN + "lr: {grid_search: [1e-4, 1e-3]}\nenv_config: {x: {grid_search: [../a, ../b, ..\\a]}}")
    assert {(trial.config.lr, trial.config.env_config["x"]) for trial in grid} == {
        (lr, x) for lr in (1e-4, 1e-3) for x in ("../a", "../b", "..\\a")
    }
    folders = {Path(trial.config.run_dir) for trial in grid}
    assert len(folders) == 6
    assert {folder.parent for folder in folders} == {Path("runs/my")}


def test_a_schedule_is_linear_between_its_knots_and_level_outside():
    lr = config(DQN + "lr: [[100, 1], [200, 3]]").lr
    assert [value_at(lr, step) for step in (0, 100, 150, 200, 999)] == [1, 1, 2, 3, 3]


def test_the_page_of_options_is_current():
    assert options_page.PAGE.read_text() == options_page.render(), "run: python -m tests.trainers.options_page"
