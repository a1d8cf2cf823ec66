"""Someone else's run folder runs no code until the user names it."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from replaystore.store import InvalidError
from replaystore.trainers import load_agent, train
from tests.trainers.runs import small

THEIRS = "their_module:CartPole-v1"


@pytest.fixture(autouse=True)
def _their_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    Path("their_module.py").write_text("open('ran', 'w').close()")
    yield
    sys.modules.pop("their_module", None)


def change(**options):
    saved = json.loads(Path("run/run.json").read_text())
    saved["config"] |= options
    Path("run/run.json").write_text(json.dumps(saved))


@pytest.mark.parametrize("command", ["evaluate run --episodes 1", "collect run data --steps 1"])
def test_a_module_is_imported_only_when_it_is_named_again(cli, command):
    train(small("dqn", "CartPole-v1", steps=1))
    change(env=THEIRS)
    refusal = cli(*command.split())
    assert (refusal.code, f"--env {THEIRS}" in refusal.err) == (1, True)
    assert load_agent("run").act(np.zeros(4)) in (0, 1)
    assert cli("info", "run").code == 0
    assert not Path("ran").exists()
    assert cli(*command.split(), "--env", THEIRS).code == 0
    assert Path("ran").exists()


@pytest.mark.parametrize("command", ["info run", "render run 0", "view run --port 0", "plot run --episode 0"])
def test_nor_do_the_options_of_its_input_import_one(cli, command):
    if command.startswith("view"):
        pytest.importorskip("flask")
    steps = np.zeros((3, 4), np.float32)
    np.savez("d.npz", observations=steps, actions=[0, 1, 0], rewards=[1, 1, 1], terminals=[False, False, True])
    train(small("bc", "CartPole-v1", input="d.npz", steps=1))
    change(input_config={"env": THEIRS})
    assert f"--env {THEIRS}" in cli(*command.split()).err
    assert not Path("ran").exists()
    assert "no recorded seed" in cli("render", "run", 0, "--env", THEIRS).err


def test_the_working_folder_is_searched_only_for_a_module_that_is_named(cli):
    train(small("dqn", "CartPole-v1", steps=1))
    sys.path.remove(os.getcwd())
    assert cli("evaluate", "run", "--episodes", 1).code == cli("collect", "run", "data", "--steps", 1).code == 0
    assert os.getcwd() not in sys.path


THEIR_CLASSES = """
open("ran", "w").close()
from tests.trainers.own_code import Homemade as Theirs, Novelty as Sticky
"""


def test_nor_is_its_algorithm_or_its_wrapper(cli):
    Path("their_module.py").write_text(THEIR_CLASSES)
    train(small("their_module:Theirs", "CartPole-v1", steps=30, wrappers=["their_module:Sticky"]))
    Path("ran").unlink()
    del sys.modules["their_module"]
    for command in ("info run", "stats run", "episodes run", "plot run -o curves.png"):
        assert cli(*command.split()).code == 0
    with pytest.raises(InvalidError, match="algorithm='their_module:Theirs'"):
        load_agent("run")
    assert "--wrapper their_module:Sticky" in cli("evaluate", "run").err
    assert "--wrapper their_module:Sticky" in cli("collect", "run", "data", "--steps", 1).err
    assert "has no algorithm" in cli("evaluate", "run", "--algorithm", "their_module:Other").err
    assert not Path("ran").exists()
    named = ["--algorithm", "their_module:Theirs", "--wrapper", "their_module:Sticky"]
    assert cli("evaluate", "run", *named).code == cli("collect", "run", "data", "--steps", 1, *named).code == 0


@pytest.mark.parametrize("options", [{"algorithm": "os:system"}, {"wrappers": [{"subprocess:Popen": {"args": "x"}}]}])
def test_nor_is_anything_else_called_that_is_imported_already(cli, options):
    train(small("dqn", "CartPole-v1", steps=1))
    change(**options)
    assert re.search("has no class|is not a subclass", cli("evaluate", "run").err)


def test_one_refusal_names_all_that_is_needed(cli):
    Path("their_classes.py").write_text("from tests.trainers.own_code import Homemade, Novelty")
    train(small("their_classes:Homemade", "CartPole-v1", steps=30, wrappers=["their_classes:Novelty"]))
    del sys.modules["their_classes"]
    change(env=THEIRS)
    flags = re.search("yourself: (.*), or ", " ".join(cli("evaluate", "run").err.split()))[1]
    assert not Path("ran").exists() and "their_classes" not in sys.modules
    change(env=None)
    assert "--env MODULE:ID --algorithm their_classes:Homemade" in " ".join(cli("evaluate", "run").err.split())
    assert cli("evaluate", "run", "--episodes", 1, *flags.split()).code == 0
    del sys.modules["their_classes"]
