import importlib
import subprocess
import sys

import pytest

from replaystore.store import MissingExtraError

LIBRARIES = {"sb3": "stable_baselines3", "rllib": "ray.rllib", "torchrl": "torchrl", "pettingzoo": "pettingzoo"}


@pytest.mark.parametrize("extra", LIBRARIES)
def test_a_missing_library_is_named_by_its_extra(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, LIBRARIES[extra], None)
    monkeypatch.delitem(sys.modules, f"replaystore.trainers.adapters.{extra}", raising=False)
    with pytest.raises(MissingExtraError, match=f"`{extra}` extra"):
        importlib.import_module(f"replaystore.trainers.adapters.{extra}")


@pytest.mark.parametrize(
    "extra", ["pettingzoo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sb3", "torchrl"))]
)
def test_an_adapter_imports_no_other_library_and_no_training_loop(extra):
    pytest.importorskip(LIBRARIES[extra])
    script = f"import sys, replaystore.trainers.adapters.{extra}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert set(LIBRARIES.values()) & set(modules) == {LIBRARIES[extra]}
    assert {name.split(".")[2] for name in modules if name.startswith("replaystore.trainers.")} == {"adapters"}
