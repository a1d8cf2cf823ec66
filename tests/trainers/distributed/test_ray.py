"""Whatever starts Ray, each in a network namespace of its own."""

import importlib.util
from pathlib import Path

import pytest

from tests.isolation import run_pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

HERE = Path(__file__).parent


@pytest.mark.slow
def test_shards_on_two_nodes():
    assert "1 passed" in run_pytest(HERE / "on_two_nodes.py")


@pytest.mark.slow
def test_deaths_and_training_on_two_nodes():
    assert "4 passed" in run_pytest(HERE / "on_two_nodes.py", "-m", "slow", timeout=1800)


@pytest.mark.slow
def test_the_example_and_the_manual_on_one_machine():
    assert "3 passed" in run_pytest(HERE / "on_one_machine.py", timeout=900)
