from types import SimpleNamespace

import pytest

from replaystore.store import Store
from replaystore.tools.commands import backups
from tests.store import streams


@pytest.fixture
def store(tmp_path):
    with streams.create(tmp_path / "replay.zarr") as store:
        streams.append(store, 0, 5)
        yield store


def test_backup_and_restore(cli, store, tmp_path):
    place, new = tmp_path / "backup", tmp_path / "new"
    assert "Backed up 5 transitions" in cli("backup", store.path, place).out
    again = cli("backup", store.path, place, "--json").json
    assert (again["number"], again["sent_bytes"]) == (2, 0)
    assert cli("restore", place, new, "--json").json == {"path": str(new), "transitions": 5, "snapshots": []}
    refused = cli("restore", place, new)
    assert refused.code and "replaces nothing" in " ".join(refused.err.split())


@pytest.mark.parametrize("source", ["grid", "grid/seed=0"])
def test_a_backup_is_not_read_as_offline_files(cli, store, tmp_path, source):
    (tmp_path / "grid").mkdir()
    cli("backup", store.path, place := tmp_path / "grid" / "seed=0")
    for command in (["info"], ["import", tmp_path / "new"]):
        refusal = cli(command[0], tmp_path / source, *command[1:])
        assert refusal.code and f"replaystore restore {place} STORE" in " ".join(refusal.err.split())
    assert not (tmp_path / "new").exists()


def test_files_beside_a_backup_are_imported(cli, store, tmp_path):
    (folder := tmp_path / "data").mkdir()
    cli("export", store.path, folder / "steps.npz"), cli("backup", store.path, folder / "kept")
    result = cli("import", folder, tmp_path / "new")
    assert "Added 5 transitions" in result.out
    assert "no offline data: kept" in " ".join((result.out + result.err).split())


def test_every_outlasts_an_outage_and_ends_at_ctrl_c(cli, store, tmp_path, monkeypatch, caplog):
    (disk := tmp_path / "disk").mkdir()

    def events():
        disk.rename(tmp_path / "unmounted")
        streams.append(store, 1, 5)
        yield
        assert not disk.exists()
        (tmp_path / "unmounted").rename(disk)
        yield
        raise KeyboardInterrupt

    turns = events()
    monkeypatch.setattr(backups, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda seconds: next(turns)))
    outcome = cli("backup", store.path, disk / "backup", "--every", 60)
    assert (outcome.code, outcome.out.count("Backed up")) == (130, 2)
    assert "No backup was made" in outcome.err + caplog.text
    with Store.restore(disk / "backup", tmp_path / "new") as other:
        assert len(other) == 10


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_every_must_be_a_time(cli, store, tmp_path, seconds):
    assert "--every takes" in cli("backup", store.path, tmp_path / "backup", f"--every={seconds}").err
    assert not (tmp_path / "backup").exists()


def test_progress_reaches_its_total_both_ways(store, tmp_path):
    sent, fetched = [], []
    store.backup(tmp_path / "backup", progress=lambda *told: sent.append(told))
    Store.restore(tmp_path / "backup", tmp_path / "new", progress=lambda *told: fetched.append(told)).close()
    for told in (sent, fetched):
        assert told == sorted(told) and told[0][0] < told[-1][0] == told[-1][1]
