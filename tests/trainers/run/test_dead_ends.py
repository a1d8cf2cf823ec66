"""Whatever stops a run says what it was, and there is a way to go on."""

import ctypes
import errno
import fcntl
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from replaystore.store import ReadOnlyError, StateError, Store
from replaystore.store.system import filesystems
from replaystore.tools.cli import main
from replaystore.trainers import evaluate, train
from tests.store.conftest import mount  # noqa: F401
from tests.trainers.envs import Clock, env_id
from tests.trainers.run.recovery.test_identity import npz
from tests.trainers.runs import ROOT, episodes_of, same_weights, small, steps_in, training_process, wait_for

pytestmark = pytest.mark.usefixtures("in_tmp_path")

CLOCK = env_id(Clock)


class Spoiled(Clock):
    """Gives a NaN at one step of the episode with the first seed that it ever saw, however often that is played."""

    def __init__(self, part, at):
        super().__init__()
        self._part, self._at = part, at

    def reset(self, *, seed=None, options=None):
        if not Path("seed").exists():
            Path("seed").write_text(str(seed))
        self._is_spoiled = Path("seed").read_text() == str(seed)
        return super().reset(seed=seed)

    def step(self, action):
        outcome = list(super().step(action))
        if self._is_spoiled and self._t == self._at + 1:
            outcome[self._part] *= np.nan
        return tuple(outcome)


class Hanging(Clock):
    def __init__(self, where):
        super().__init__()
        self._where = where

    def step(self, action):
        if self._t == 5:
            Path("hanging").touch()
            lock = ctypes.create_string_buffer(64)
            while True:
                if self._where == "python":
                    time.sleep(1)
                else:  # the second call deadlocks, holding the interpreter's lock
                    ctypes.PyDLL(None).pthread_mutex_lock(lock)
        return super().step(action)


class Slow(Clock):
    """Gets a signal twice, and then takes longer than a run that is stuck is given."""

    def __init__(self, when):
        super().__init__()
        self._when = when
        if when == "made" and not Path("signalled").exists():
            self._linger(signal.SIGUSR1, 0.3)

    def step(self, action):
        if self._when == "stepping" and self._t == 5:
            self._linger(signal.SIGTERM, 0)
        return super().step(action)

    def _linger(self, number, gap):
        Path("signalled").touch()
        signal.raise_signal(number)
        time.sleep(gap)
        signal.raise_signal(number)
        time.sleep(4)


for kind in (Spoiled, Hanging, Slow):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)


@pytest.mark.parametrize(
    ("algorithm", "part", "at", "runners"),
    [("dqn", 1, 30, 0), ("dqn", 0, 0, 0), ("ppo", 1, 40, 0), pytest.param("dqn", 1, 30, 1, marks=pytest.mark.slow)],
)
def test_a_nan_from_the_environment_is_named_and_never_stored(algorithm, part, at, runners):
    config = small(algorithm, f"{__name__}:Spoiled-v0", env_config={"part": part, "at": at}, num_env_runners=runners)
    place = f"step {at} of {'episode 0' if at else 'a new episode'}"
    with pytest.raises(StateError, match=f"{['observation', 'reward'][part]} .* nan at {place}.*same command again"):
        train(config)
    assert train(config).metrics["updates"] == {"dqn": 81, "ppo": 3}[algorithm]
    assert steps_in() == 100
    assert all(np.isfinite([*e.rewards, *e.observations.ravel()]).all() for e in episodes_of())


@pytest.mark.parametrize(("column", "options"), [("rewards", {"n_step": 3}), ("observations", {"input": "my data"})])
def test_a_stored_nan_is_named_with_the_command_that_removes_it(column, options):
    with Store("my data", Clock.observation_space, Clock().action_space) as store:
        for spoiled in (False, True):
            episode = dict(observations=np.ones((6, 1), np.float32), actions=[0] * 5, rewards=np.ones(5))
            episode[column][3] = np.nan if spoiled else 1
            store.append_episode(**episode)
    config = small("dqn", CLOCK, steps=40, replay_buffer_config={"path": "my data"}, **options)
    with pytest.raises(StateError, match=r"Episode 1 of .*my data has an? \w+ of nan at step 3") as refusal:
        train(config)
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(re.search("`replaystore (.*)`", str(refusal.value))[1]))
    assert train(config).status == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "status"),
    [("python", 128 + signal.SIGTERM), ("compiled code", -signal.SIGKILL)],
)
def test_a_second_signal_ends_a_run_whose_environment_hangs(where, status):
    with training_process(small("dqn", f"{__name__}:Hanging-v0", env_config={"where": where})) as process:
        wait_for(Path("hanging").exists, process)
        process.terminate()
        time.sleep(2)
        assert process.poll() is None
        process.terminate()
        assert process.wait(120) == status
        assert "Traceback" not in process.stdout.read()
    assert steps_in() == 5


@pytest.mark.slow
@pytest.mark.parametrize(("when", "outcome"), [("stepping", "stopped 1"), ("made", "finished 2")])
def test_neither_an_echo_nor_signals_that_the_caller_handles_kill_a_slow_run(when, outcome):
    program = f"""
import signal
from replaystore.trainers import train
handled = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: handled.append(1))
print(train({small("dqn", f"{__name__}:Slow-v0", env_config={"when": when}, steps=10)}).status, len(handled))
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == outcome


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_and_its_echo_stop_the_run_with_a_checkpoint(number):
    def send_twice(run):
        for _ in range(2 * (run.steps == 50)):
            signal.raise_signal(number)

    config, delivered = small("dqn", "CartPole-v1"), []
    previous = signal.signal(number, lambda *_: delivered.append(max(os.listdir("run/checkpoints"))))
    try:
        assert train(config, callbacks=send_twice).status == "stopped"
    finally:
        signal.signal(number, previous)
    assert delivered == ["000002.pt"]  # the first is from the start
    for run_dir in ("run", "unbroken"):
        train(config | {"run_dir": run_dir})
    assert same_weights("run", "unbroken")


@pytest.mark.parametrize("room", [0, 1 << 13, 1 << 19])
def test_a_full_disk_is_one_line_with_the_path(mount, room, capsys):  # noqa: F811
    folder = mount("small", "-t", "tmpfs", "-o", "size=30m", "tmpfs")
    disk = os.statvfs(folder)
    with open(folder / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, disk.f_bavail * disk.f_frsize - room)
    arguments = ["train", "my.yaml", f"run_dir={folder}/run", "steps=30"]
    Path("my.yaml").write_text("algorithm: dqn\nenv: CartPole-v1")
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    output = capsys.readouterr().err
    assert "Traceback" not in output
    assert re.fullmatch(rf"error: .*{folder}/run\S*: No space left.*", output.splitlines()[-1])
    (folder / "ballast").unlink()
    with pytest.raises(SystemExit, match="0"):
        main(arguments)


@pytest.fixture
def nfs(monkeypatch):
    """A folder that calls itself NFS, and that locks a file exclusively only if it is open for writing."""
    (folder := Path("nfs").resolve()).mkdir()
    real_kind, real_lock = filesystems.of, fcntl.flock

    def kind(path):
        return filesystems.FileSystem("NFS") if Path(path).resolve().is_relative_to(folder) else real_kind(path)

    def lock(descriptor, how):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if (
            how & fcntl.LOCK_EX
            and is_read_only
            and Path(f"/proc/self/fd/{descriptor}").resolve().is_relative_to(folder)
        ):
            raise OSError(errno.EBADF, "Bad file descriptor")
        return real_lock(descriptor, how)

    monkeypatch.setattr(filesystems, "of", kind)
    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setenv("REPLAYSTORE_CACHE", str(folder / "cache"))


def test_a_run_and_the_cache_may_be_on_nfs_and_the_store_is_told_where_to_go(nfs):
    npz("d.npz", [1, 2])
    config = small("dqn", CLOCK, "nfs/run", input=["d.npz", "sampler"], steps=30)
    with pytest.raises(ReadOnlyError, match=r"on NFS.*replay_buffer_config\.path=FOLDER"):
        train(config)
    for steps in (30, 60):
        assert train(config, ["replay_buffer_config.path=local", f"steps={steps}"]).steps == steps_in("local")


def test_the_callers_generators_are_left_as_they_were(monkeypatch):
    def states():
        on_torch = [generator.get_state().tolist() for generator in (torch.default_generator, on_gpu)]
        return on_torch, np.random.get_state()[1].tolist(), random.getstate()

    on_gpu = torch.Generator().manual_seed(123)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", on_gpu.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [on_gpu.get_state()])
    monkeypatch.setattr(torch.cuda, "set_rng_state_all", lambda saved: [on_gpu.set_state(state) for state in saved])
    before = states()
    train(small("dqn", "CartPole-v1", steps=25))
    evaluate("run", 1)
    assert states() == before
