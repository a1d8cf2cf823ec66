import pytest


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Runs, stores and converted files all go to the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(tmp_path / "cache"))
