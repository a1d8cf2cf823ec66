"""How `written.tar.xz` was made: `python -m tests.format_1.write FILE`.

The archive stands for what users have on their disks, so it is never written again. A new format gets a new folder.
"""

import contextlib
import json
import os
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Discrete

from replaystore.sampler import Prioritized, Sampler
from replaystore.store import Store
from replaystore.store.offline import import_source
from replaystore.trainers import load_agent, train
from tests.format_1.contents import (
    ACTIONS,
    CODECS,
    EXTRAS,
    FINISHED,
    OBSERVATIONS,
    ROLLED_EPISODES,
    ROLLED_OBSERVATIONS,
    RUNS,
    STOPPED_AT,
    Pull,
    action,
    computed_by,
    extras,
    observation,
    reward,
    rolled_observation,
    to_go,
)
from tests.store.processes import Child
from tests.trainers.runs import record


def play(writer, episode, start, stop, terminated=False, truncated=False, **labels):
    if start == 0:
        writer.reset(observation(episode, 0), **labels)
    for t in range(start, stop):
        flags = (terminated, truncated) if t == stop - 1 else (False, False)
        writer.step(action(episode, t), observation(episode, t + 1), reward(episode, t), *flags, extras(episode, t))


def prioritize(store, name, **options):
    sampler = Sampler(store, Prioritized(name, alpha=0.5, eps=0), **options)
    batch = sampler.all()
    sampler.update_priorities(batch, 1 + batch["t"])
    return sampler


def first_life():
    store = Store("store", OBSERVATIONS, ACTIONS, capacity=400, extras=EXTRAS, codecs=CODECS)
    slow, one, other = store.writer(), store.writer({"by": "one"}, counter="One é"), store.writer(counter="other")
    play(slow, 0, 0, 2)
    play(one, 1, 0, 600, truncated=True, seed=7)
    play(slow, 0, 2, 5, terminated=True)  # its last observation has been evicted
    for t in range(4):
        play(one, 2, t, t + 1, terminated=t == 3, group="game", seed=2**62)
        play(other, 3, t, t + 1, group="game", tags={"agent": "é", "nested": {"a": [1, 2.5, None]}})
    other.end("truncated", tags={"success": True})
    play(one, 4, 0, 3, terminated=True)
    store.snapshot("Before/after")
    store.delete(4)
    store.tag(2, {"checked": True}, remove=["by"])
    play(one, 5, 0, 2)
    os.kill(os.getpid(), signal.SIGKILL)


def second_life():
    store = Store("store")
    store.resize(40, max_bytes=50_000_000)
    writer = store.writer(counter="One é")
    writer.resume(5)
    play(writer, 5, 2, 4, terminated=True)
    columns = ([value(6, t) for t in range(3)] for value in (observation, action, reward))
    log_probs = {"log_prob": [extras(6, t)["log_prob"] for t in range(3)]}
    store.append_episode(*columns, "truncated", extras=log_probs, has_final_observation=False)
    Sampler(store, derived={"to_go": to_go, "length": lambda episode: episode.length}).all()
    prioritize(store, "Closed").close()
    store.sync()
    play(writer, 7, 0, 3)  # only the chain of checksums tells of these
    _ = prioritize(store, "killed")
    os.kill(os.getpid(), signal.SIGKILL)


def write_rolled():
    """Long enough that every array has lost chunks, the held rows lie in two, and the priorities' ring has wrapped."""
    with Store("rolled", ROLLED_OBSERVATIONS, Discrete(4), capacity=402, codecs={"obs.packed": "lz4"}) as store:
        with store.writer() as writer:
            for episode in range(ROLLED_EPISODES):
                writer.reset(rolled_observation(episode, 0), group=episode // 2, tags={"n": episode})
                for t in range(4):
                    writer.step(t, rolled_observation(episode, t + 1), reward(episode, t), False, False)
                if episode < ROLLED_EPISODES - 1:
                    writer.end("terminated")
        Sampler(store, derived={"to_go": to_go}).all()
        prioritize(store, "wrapped").close()


def write_runs():
    record("demos", RUNS["bc"]["env"], 30)
    for name, options in RUNS.items():
        config = {"algorithm": name, "run_dir": name, **options}
        Path(f"{name}.yaml").write_text(json.dumps(config))
        train(config, callbacks=lambda run: run.stop() if run.steps >= STOPPED_AT else None)

    pull, mine = Pull(), torch.nn.Linear(1, 1)
    train(FINISHED, loss=pull, callbacks=lambda run: run.keep("mine", mine))
    computed = {name: computed_by(name, load_agent(name).policy) for name in [*RUNS, "finished"]}
    Path("computed.json").write_text(json.dumps(computed | {"level": pull.level.item(), "mine": mine.bias.item()}))


def write_everything():
    for life in (first_life, second_life):
        with Child(life) as child:
            assert child.wait() == -signal.SIGKILL

    steps = np.arange(6, dtype=np.float32)[:, None]
    flat = {"observations": steps, "next_observations": steps + 1, "actions": -steps, "rewards": steps[:, 0]}
    np.savez("file.npz", **flat, terminals=steps[:, 0] == 2, timeouts=steps[:, 0] == 5)
    import_source("file.npz", "imported")
    write_rolled()
    write_runs()


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as top, contextlib.chdir(top):
        write_everything()
        for name in sorted(os.listdir()):
            archive.add(name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
