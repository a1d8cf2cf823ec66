"""No option is accepted and then ignored: the run reads it, refuses it, or names it in a warning."""

import json
import sys
from pathlib import Path

import pytest
import torch

from replaystore.store import InvalidError
from replaystore.trainers import load_agent, train
from replaystore.trainers.config.mistakes import fields_of
from replaystore.trainers.config.options import CONFIGS
from replaystore.trainers.config.reader import read_trials
from replaystore.trainers.config.value_types import Options
from tests.trainers.config.test_config import DQN, config
from tests.trainers.envs import Clock, env_id
from tests.trainers.runs import episodes_of, record, small

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLOCK = env_id(Clock)
# Those with one value, and those that are read only in the trouble that they settle.
NEVER_READ = {
    "framework",
    "checkpoint_at_end",
    "exploration_config.type",
    "replay_buffer_config.replay_sequence_length",
}
NEVER_READ |= {"accept_changed_input", "accept_lost_steps"}
# A value for each option whose default asks for nothing.
ASKING = {
    "actions_in_input_normalized": True,
    "input_config": {"max_episode_steps": 7},
    "training_intensity": 16,
    "clip_rewards": True,
    "kl_coeff": 0.1,
    "num_env_runners": 1,
    "evaluation_num_workers": 1,
    "model.vf_share_layers": True,
    "model.conv_filters": [[2, 2, 2]],
    "model.head_fcnet_activation": "elu",
    "replay_buffer_config.path": "shared",
}
NOT_THE_RUN = ("pydantic", "run/unused_options", "config/mistakes", "config/reader", "run/folder")


@pytest.mark.parametrize(
    ("algorithm", "collects"), [*((name, True) for name in CONFIGS), ("dqn", False), ("sac", False), ("bc", False)]
)
def test_every_option_that_is_given_is_read_by_the_run_or_named(algorithm, collects, monkeypatch, caplog):
    task = {"continuous": algorithm == "sac"}
    sources = ["sampler"] * collects + [record("data", CLOCK, 9, **task)] * (algorithm == "bc" or not collects)
    fields = dict(fields_of(CONFIGS[algorithm]))
    given = {name: field.default for name, field in fields.items() if not field.default_factory and field.default}
    given |= {name: value for name, value in ASKING.items() if name in fields}
    given |= small(algorithm, CLOCK, steps=33, input=sources, env_config=task) | {"model.fcnet_hiddens": [4]}
    given |= {"num_env_runners": int(not collects), "min_sample_timesteps_per_iteration": 10}
    given |= {"target_network_update_freq": 5} if "tau" in fields else {}
    del given["model"]
    read, plain = set(), Options.__getattribute__

    def noting(options, name):
        caller = sys._getframe(1).f_code
        if not any(part in caller.co_filename for part in NOT_THE_RUN) and not caller.co_name.startswith("_check_"):
            read.add(name.rstrip("_"))
        return plain(options, name)

    monkeypatch.setattr(Options, "__getattribute__", noting)
    train({}, given)
    named = {word.rstrip(",.") for word in caplog.text.split()}
    asked = {name for name, value in given.items() if value} - NEVER_READ - {"replay_buffer_config.type"}
    assert {name for name in asked if name.rpartition(".")[2] not in read} - named == set()


@pytest.mark.parametrize(
    ("algorithm", "options", "unused"),
    [
        ("dqn", {"replay_buffer_config": {"type": "ReplayBuffer", "alpha": 0.6}}, "replay_buffer_config.prioritized"),
        ("dqn", {"sigma0": 0.1}, "sigma0"),
        ("dqn", {"v_max": 500}, "v_max"),
        ("dqn", {"num_atoms": 3, "td_error_loss_fn": "mse"}, "td_error_loss_fn"),
        ("dqn", {"epsilon": 0.1, "exploration_config": {"final_epsilon": 0}}, "exploration_config.final_epsilon"),
        ("dqn", {"lr": 0.1, "lr_schedule": [[0, 1], [9, 1]]}, "lr"),
        ("iql", {"lr": 0.1, "actor_lr": 0.2, "critic_lr": 0.2}, "lr"),
        ("bc", {"gamma": 0.5, "input": "data"}, "gamma"),
        ("ppo", {"model": {"max_seq_len": 5}}, "model.max_seq_len"),
    ],
)
def test_an_option_that_another_makes_idle_is_named(algorithm, options, unused, caplog):
    record("data", CLOCK, 3)
    train(small(algorithm, CLOCK, steps=1, **options))
    assert f"Going on without {unused}" in caplog.text


def test_what_a_resumed_run_cannot_take_up_is_named_or_refused(caplog):
    run = small("dqn", CLOCK, steps=5)
    train(run, loss=lambda batch, run: torch.zeros(()))
    with pytest.raises(InvalidError, match=r"train\(loss=...\) was given"):
        train(run, ["steps=9"])
    with pytest.raises(InvalidError, match="capacity of 1,000,000, not null"):
        train(run, ["steps=9", "replay_buffer_config.capacity=null"], loss=lambda batch, run: torch.zeros(()))
    train(run, ["steps=25", "stop.custom/mine=1"], loss=lambda batch, run: torch.zeros(()))
    assert "stop.custom/mine cannot end the run" in caplog.text


def test_options_of_priorities_with_no_type_prioritize_a_new_run_and_leave_an_old_one(caplog):
    def weights(run_dir, steps, **buffer):
        seen = set()
        options = small("dqn", CLOCK, run_dir, steps=steps, replay_buffer_config=buffer)
        train(options, callbacks=lambda run: seen.update(run.batch["weight"].tolist()))
        return seen

    assert all(len(weights("new", steps, alpha=0.6, beta=0.4)) > 1 for steps in (30, 40))
    assert "Going on without" not in caplog.text and "Since the last start, replay" not in caplog.text
    weights("old", 30)
    saved = json.loads(Path("old/run.json").read_text())
    saved["config"]["replay_buffer_config"]["prioritized_replay"] = None  # as the first release wrote it
    Path("old/run.json").write_text(json.dumps(saved))
    assert weights("old", 40, alpha=0.6, beta=0.4) == {1}
    assert "as prioritized_replay is off" in caplog.text


def test_epsilon_is_a_number_or_a_schedule():
    frozen = dict(lr=0, env_config={"tick": 0, "length": 200}, steps=200)
    train(small("dqn", CLOCK, "falling", epsilon=[(0, 1), (99, 1), (100, 0)], **frozen))
    train(small("dqn", CLOCK, "greedy", epsilon=0, **frozen))
    falling, greedy = (episodes_of(f"{name}/store")[0].actions for name in ("falling", "greedy"))
    assert [len(set(actions)) for actions in (falling[:100], falling[100:], greedy)] == [2, 1, 1]
    with pytest.raises(InvalidError, match="between 0 and 1"):
        config(DQN + "epsilon: 2")


def test_rllibs_names_for_the_model_shape_the_network():
    model = {"fcnet_hiddens": [7], "post_fcnet_hiddens": [6], "post_fcnet_activation": "tanh"}
    train({"algorithm": "dqn", "env": CLOCK, "run_dir": "run", "steps": 1, "model_config": model, "hiddens": [5]})
    layers = [layer for layer in load_agent("run").policy.trunk.modules() if not list(layer.children())][1:]
    assert [getattr(layer, "out_features", str(layer)[:4]) for layer in layers] == [7, "ReLU", 6, "Tanh", 5, "Tanh"]
    read = config(
        DQN + "model: {fcnet_activation: elu}\nmodel_config: {fcnet_hiddens: [3]}", "model_config.fcnet_hiddens=[2]"
    )
    assert (read.model.fcnet_activation, read.model.fcnet_hiddens) == ("elu", [2])


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ({"env": "CartPole-v1", "clip_rewards": None}, "clip_rewards", False),
        ({"env": "ale_py:ALE/Pong-v5", "clip_rewards": None}, "clip_rewards", True),
        ({"clip_rewards": (-1, 1)}, "clip_rewards", 1.0),
        ({"lr": 0.1, "lr_schedule": [[0, 1], [5, 2]]}, "lr", [(0, 1), (5, 2)]),
        ({"lr": 0.1, "lr_schedule": None}, "lr", 0.1),
        ({"optimization": {"actor_learning_rate": 0.1}}, "actor_lr", 0.1),
        ({"target_entropy": None}, "target_entropy", "auto"),
    ],
)
def test_rllibs_values_mean_what_they_do_there(options, name, value):
    found = getattr(read_trials({"algorithm": "sac", **options})[0].config, name)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    "name", ["num_cpus_per_env_runner", "evaluation_config", "model.conv_activation", "grad_clip_by"]
)
def test_an_option_that_only_looks_like_one_of_ours_gets_no_hint(name):
    with pytest.raises(InvalidError, match=r"is not an option\. docs"):
        config(DQN, f"{name}=1")


def test_importance_weights_are_relative_to_the_batch_unless_the_store_is_asked_for():
    largest = {"batch": set(), "store": set()}
    for rule, seen in largest.items():
        options = small("dqn", "CartPole-v1", rule, replay_buffer_config={"prioritized_replay_normalize": rule})
        train(options, callbacks=lambda run: seen.add(run.batch["weight"].max().item()))  # noqa: B023
    assert largest["batch"] == {1} and min(largest["store"]) < 1


def test_a_run_that_has_begun_does_not_pass_for_one_from_another_initial_policy():
    for name in ("first", "second", "plain"):
        train(small("dqn", CLOCK, name, steps=1))
    train(small("dqn", CLOCK, steps=1, initial_policy="first"))
    train(small("dqn", CLOCK, steps=2))
    for run_dir, steps in (("run", 2), ("run", 3), ("plain", 3)):
        with pytest.raises(InvalidError, match="cannot start from initial_policy second"):
            train(small("dqn", CLOCK, run_dir, steps=steps, initial_policy="second"))
    assert train(small("dqn", CLOCK, steps=3, initial_policy=str(Path("first").resolve()))).steps == 3
    Path("first").rename("moved")
    assert train(small("dqn", CLOCK, steps=4, initial_policy="moved")).steps == 4


def test_a_kl_target_that_rllib_would_steer_to_is_refused_until_the_penalty_is_settled():
    with pytest.raises(InvalidError, match=r"kl_coeff: 0\.2"):
        train(small("ppo", CLOCK, steps=1, kl_target=0.02))
    assert train(small("ppo", CLOCK, steps=1, kl_target=0.02, kl_coeff=0)).steps == 1


def test_a_grid_search_over_an_option_that_no_trial_uses_is_refused():
    grid = small("dqn", CLOCK, steps=1, sigma0={"grid_search": [0.1, 0.2]})
    with pytest.raises(InvalidError, match="over sigma0 would repeat one run, as noisy is off"):
        train(grid)
    assert len(train(grid | {"noisy": {"grid_search": [False, True]}}).trials) == 4
