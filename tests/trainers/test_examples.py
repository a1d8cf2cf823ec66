"""Every training example, cut short. benchmarks/training.py runs them to their end."""

import re
import runpy

import pytest
import torch
import yaml

from replaystore.store import Store
from replaystore.trainers import evaluate, train
from tests.trainers.runs import EXAMPLES, episodes_of, lines_of, steps_in, training_process, wait_for

pytestmark = pytest.mark.usefixtures("in_tmp_path")

EARLY = ["num_steps_sampled_before_learning_starts=20", "steps=24"]
SHORTENED = {
    "atari_dqn": [*EARLY, "horizon=10", "train_batch_size=2"],
    "cartpole_dqn": ["num_steps_sampled_before_learning_starts=250", "steps=260"],
    "cartpole_dqn_adamw": EARLY,
    "cartpole_ppo": ["steps=256"],
    "cartpole_recurrent_ppo": ["steps=256"],
    "lunarlander_sac": [*EARLY, "num_env_runners=0", "evaluation_num_workers=0"],
    "pendulum_iql": ["steps=5"],
    "pendulum_rlpd": [*EARLY, "steps=21"],
    "pendulum_sac": EARLY,
    "ppo_fragments": ["steps=3200", "num_env_runners=0", "num_epochs=1"],
    "taxi_dqn": EARLY,
    "taxi_ppo": ["steps=32", "train_batch_size=32"],
}
NEEDS = {"atari_dqn": "ale_py", "lunarlander_sac": "Box2D"}


@pytest.mark.parametrize("name", SHORTENED)
def test_a_configuration_trains(name):
    pytest.importorskip(NEEDS.get(name, "gymnasium"))
    if name in ("pendulum_iql", "pendulum_rlpd"):
        train(EXAMPLES / "pendulum_sac.yaml", ["steps=30", "evaluation_interval=null"])
    result = train(EXAMPLES / f"{name}.yaml", [*SHORTENED[name], "evaluation_duration=1"])
    assert result.status == "finished"
    assert result.metrics["updates"] > 0
    if name == "atari_dqn":
        assert episodes_of("runs/atari_dqn/store")[0].observations.shape == (11, 84, 84)


def test_the_adamw_example_uses_adamw(monkeypatch):
    groups = []
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self, closure: groups.append(self.param_groups[0]))
    train(EXAMPLES / "cartpole_dqn_adamw.yaml", EARLY)
    assert [(group["lr"], group["eps"]) for group in groups] == [(1e-4, 1e-7)] * 5


def test_the_velocities_are_hidden():
    train(EXAMPLES / "cartpole_recurrent_ppo.yaml", ["steps=20", "evaluation_duration=1"])
    observations = episodes_of("runs/cartpole_recurrent_ppo/store")[0].observations
    assert observations.all(0).tolist() == observations.any(0).tolist() == [True, False, True, False]


@pytest.mark.slow
def test_lunarlander_with_its_five_runners_and_its_evaluation_worker():
    pytest.importorskip("Box2D")
    result = train(EXAMPLES / "lunarlander_sac.yaml", ["steps=18100", "evaluation_duration=1"])
    assert result.metrics["updates"] == 50  # one for every two steps past `training_starts`
    with Store("runs/lunarlander_sac/store") as store:
        assert {episode.tags["runner"] for episode in store.episodes()} == set(range(5))
        assert len(store.priority_sets()) == 1


@pytest.mark.slow
def test_cartpole_is_solved():
    result = train(EXAMPLES / "cartpole_dqn.yaml")
    assert evaluate(result.run_dir, 20)["episode_reward_mean"] >= 450


@pytest.mark.slow
def test_cartpole_is_solved_on_a_mix_with_an_rllib_file_though_killed_twice(offline_samples):
    shares = {str(offline_samples / "rllib-json" / "repo-cartpole-large-b.json"): 0.5, "sampler": 0.5}
    config = yaml.safe_load((EXAMPLES / "cartpole_dqn.yaml").read_text()) | {"run_dir": "run", "input": shares}
    for kill_at in (1500, 3500):
        with training_process(config) as process:
            wait_for(lambda: steps_in() >= kill_at, process)  # noqa: B023
    assert train(config).steps == steps_in()
    assert evaluate("run", 20)["episode_reward_mean"] >= 450


def test_the_episode_loss_example_learns_from_its_demonstrations():
    main = runpy.run_path(str(EXAMPLES / "episode_loss.py"))["main"]
    main(["steps=500", "min_sample_timesteps_per_iteration=50", "evaluation_interval=null"])
    imitation = [line["custom"]["imitation"] for line in lines_of("runs/episode_loss")[4:]]
    assert imitation[-1] < 0.9 * imitation[0]
    assert steps_in("runs/episode_loss/store") == 500


@pytest.mark.slow
def test_the_world_model_learns_and_its_stored_latents_carry_the_speed(capsys):
    runpy.run_path(str(EXAMPLES / "world_model.py"))["main"](300)
    still, untrained, *_, trained, from_latents, from_zeros = map(
        float, re.findall(r"\d\.\d+", capsys.readouterr().out)
    )
    assert trained < min(still, untrained) / 20
    assert from_latents < from_zeros / 10


def test_the_dynamics_model_sees_the_whole_buffer_as_it_grows(capsys):
    main = runpy.run_path(str(EXAMPLES / "dynamics_model.py"))["main"]
    for steps in (500, 1000):
        main([f"steps={steps}", "rollout_fragment_length=50"])
    (first, error), (second, later_error) = re.findall(r"all (\S+) transitions.* (\S+)", capsys.readouterr().out)
    assert (first, second) == ("500", "1,000")
    assert float(later_error) < float(error)
