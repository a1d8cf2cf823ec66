import io
import json
from typing import NamedTuple

import pytest

from replaystore.tools.cli import main
from tests.tools import stores


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process: `cli("info", path, "--json").json`."""
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(tmp_path / "cache"))

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def answer(monkeypatch):
    """Types a line for the next question: `answer("y")`."""
    return lambda line: monkeypatch.setattr("sys.stdin", io.StringIO(line))


@pytest.fixture
def vectors(tmp_path):
    return stores.vectors(tmp_path / "vectors")


@pytest.fixture
def robot(tmp_path):
    return stores.robot(tmp_path / "robot")
