import importlib.util
from pathlib import Path

import pytest

from tests.isolation import run_pytest

CASES = Path(__file__).with_name("rllib_cases.py")

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@pytest.mark.slow
def test_rllib():
    run_pytest(CASES)


@pytest.mark.slow
def test_rllib_with_more_processes():
    run_pytest(CASES, "-m", "slow", timeout=1800)
