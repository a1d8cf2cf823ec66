import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def offline_samples():
    """A folder of real offline files that is kept outside the project."""
    folder = Path(os.environ.get("REPLAYSTORE_SAMPLES", Path(__file__).parents[2] / "shared" / "offline"))
    if not folder.is_dir():
        pytest.skip("the sample offline files are absent")
    return folder
