"""What serving costs, beside a local store and an empty Ray call. docs/distributed.md has the results.

    python -m tests.isolation benchmarks/distributed.py

It starts two Ray nodes on loopback, so no real network is measured. Each figure is the median of five bursts, and the
output is that page's table.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray
from gymnasium.spaces import Box

from replaystore.sampler import Prioritized, Sampler, Uniform
from replaystore.store import Store
from replaystore.trainers.distributed import ServedStore, ShardedSampler
from tests.trainers.distributed.nodes import TwoNodes

SPACES = Box(-np.inf, np.inf, (17,)), Box(-1, 1, (6,))
FRAMES = Box(0, 255, (84, 84), np.uint8), SPACES[1]
TRANSITIONS = 200_000
BURST_SECONDS = 0.3


@ray.remote(num_cpus=0, resources={"far": 0.01})
class Empty:
    def pid(self) -> int:
        return os.getpid()


def processor_seconds(pids: Sequence[int]) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # Linux's clock for another process


def server_of(store: ServedStore) -> int:
    return store._ask("live_writers")[0]


def rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def measure(name: str, action: Callable[[], Any], units: int = 1, servers: Sequence[int] = ()) -> None:
    def burst() -> tuple[float, float, float]:
        wall, own, theirs, done = time.perf_counter(), time.process_time(), processor_seconds(servers), 0
        while not done or time.perf_counter() < wall + BURST_SECONDS:
            action()
            done += units
        spent = time.process_time() - own, processor_seconds(servers) - theirs
        return done / (time.perf_counter() - wall), 1e6 * spent[0] / done, 1e6 * spent[1] / done

    action()
    rate, own, theirs = map(statistics.median, zip(*(burst() for _ in range(5)), strict=True))
    print(f"| {name} | {rounded(rate)} | {rounded(own)} | {rounded(theirs) if servers else ''} |", flush=True)


def stepping(writer: Any, obs: np.ndarray, steps: int) -> Callable[[], None]:
    action = np.zeros((*obs.shape[:-1], 6) if obs.dtype.kind == "f" else 6, np.float32)
    reward, flag = (0.0, False) if action.ndim == 1 else (np.zeros(len(obs)), np.zeros(len(obs), bool))
    writer.reset(obs)

    def run() -> None:
        for _ in range(steps):
            writer.step(action, obs, reward, flag, flag)

    return run


def episode(length: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return rng.random((length + 1, 17), np.float32), rng.random((length, 6), np.float32), rng.random(length)


def learning(sampler: Sampler, size: int) -> Callable[[], None]:
    errors = np.random.default_rng(0).random(size)
    return lambda: sampler.update_priorities(sampler.sample(size), errors)


def stores(folder: Path) -> None:
    empty = Empty.remote()
    print("| for each | a second | µs in the caller | µs in all servers |\n| --- | --- | --- | --- |")
    measure("empty Ray call, for comparison", lambda: ray.get(empty.pid.remote()), 1, [ray.get(empty.pid.remote())])
    with contextlib.ExitStack() as stack:
        local = stack.enter_context(Store(folder / "local", *SPACES, capacity=TRANSITIONS))
        far, near = (
            stack.enter_context(ServedStore(folder / node, *SPACES, node=node, capacity=TRANSITIONS))
            for node in ("far", "near")
        )
        images = stack.enter_context(ServedStore(folder / "images", *FRAMES, node="far", capacity=20_000))
        for store, _ in itertools.product((local, far, near), range(TRANSITIONS // 1000)):
            store.append_episode(*episode(1000))
        pids = [server_of(far), server_of(near)]

        for name, selection, size in [
            ("uniform batch of 256", Uniform, 256),
            ("prioritized batch of 256 and its update", Prioritized, 256),
            ("prioritized batch of 4,096 and its update", Prioritized, 4096),
        ]:
            measure(f"{name}, local", learning(Sampler(local, selection()), size))
            for label, shards in (("one shard", [far]), ("two shards", [far, near])):
                with ShardedSampler(shards, selection()) as sampler:
                    measure(f"the same, {label}", learning(sampler, size), 1, pids[: len(shards)])

        obs, whole = np.zeros(17, np.float32), episode(1000)
        measure("step, local", stepping(local.writer(), obs, 256), 256)
        measure("step, served", stepping(far.writer(), obs, 1), 1, pids[:1])
        measure("step, served, `buffer=256`", stepping(far.writer(buffer=256), obs, 256), 256, pids[:1])
        vector = stepping(far.vector_writer(64), np.zeros((64, 17), np.float32), 1)
        measure("step, served, vector writer of 64", vector, 64, pids[:1])
        measure("step, served, `append_episode` of 1,000", lambda: far.append_episode(*whole), 1000, pids[:1])
        frame = np.random.default_rng(0).integers(256, size=(21, 21), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
        filming = stepping(images.writer(buffer=256), frame, 256)
        measure("step of an 84x84 frame, served, `buffer=256`", filming, 256, [server_of(images)])


def main() -> None:
    with contextlib.closing(TwoNodes()), tempfile.TemporaryDirectory() as folder:
        stores(Path(folder))
        print(f"Ray {ray.__version__}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
