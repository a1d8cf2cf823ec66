"""The examples, cut short. RLlib's is in rllib_cases.py."""

import re
import runpy
import subprocess
import sys

import pytest
import torch

from replaystore.store import Store
from tests.isolation import ROOT


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_sb3_finds_its_steps_and_takes_them_as_demonstrations(capsys, tmp_path):
    pytest.importorskip("stable_baselines3")
    main = main_of("sb3_sac")
    main(steps=60)
    main(steps=1)
    main(steps=103, folder=tmp_path / "other", demos="runs/sb3_sac/store")
    assert re.findall(r"starts with (\d+)", capsys.readouterr().out) == ["0", "60", "0"]
    assert len(Store("other/store")) == 103


def test_torchrl_trains_on_what_its_collector_records():
    pytest.importorskip("torchrl")
    main_of("torchrl_dqn")(steps=100)
    store = Store("runs/torchrl_dqn/store")
    assert len(store) == 100
    assert len(set(store.priorities("dqn")["priority"])) > 50


def test_pettingzoo_records_each_agent():
    pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies")
    main_of("pettingzoo_dqn")(games=2, max_cycles=5)
    episodes = Store("runs/pettingzoo_dqn/store").episodes()
    assert [(episode.length, episode.ending) for episode in episodes] == [(5, "truncated")] * 8


def test_cleanrl_goes_on_with_its_steps_and_its_optimizer():
    main = main_of("cleanrl_dqn")
    for steps in (30, 50):
        main(total_steps=steps, learning_starts=21)
    assert len(Store("runs/cleanrl_dqn/store")) == 50
    assert torch.load("runs/cleanrl_dqn/checkpoint.pt")["optimizer"]["state"][0]["step"] == 15


@pytest.mark.slow
def test_cleanrl_learns_through_a_kill():
    command = [sys.executable, ROOT / "examples" / "cleanrl_dqn.py", "--total-steps", "30000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 10,000"))
        process.kill()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print(output)
    assert int(re.search(r"Starting at step ([\d,]+)", output)[1].replace(",", "")) >= 10_000
    assert len(Store("runs/cleanrl_dqn/store")) == 30_000
    assert max(map(int, re.findall(r"mean return (\d+)", output))) >= 200
