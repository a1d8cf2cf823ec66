"""Real Atari frames, with priorities and a stack of 4: bytes on disk, heap and speed, beside peers' memory."""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from rich.progress import track
from workload import machine, mean_microseconds, memory_megabytes, print_table

from replaystore.sampler import Prioritized, Sampler, Transitions
from replaystore.store import Record, Store

BATCH, STACK, FRAME = 32, 4, (84, 84)
PEER_STEPS = 20_000  # their memory is in proportion to their capacity, and a million may not fit


def record(path: Path, frames: int, frame_skip: int) -> None:
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Seaquest-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=frame_skip)
    with Store(path, env.observation_space, env.action_space, capacity=frames) as store:
        env = Record(env, store)
        env.reset(seed=0), env.action_space.seed(0)
        for _ in track(range(frames - len(store)), "Playing Seaquest"):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()


def ours(path: Path, frames: int) -> list[object]:
    store, window, errors = Store(path), Transitions(frame_stack=STACK), np.random.default_rng(0).random(BATCH)
    with Store(path.with_name("small"), store.observation_space, store.action_space, capacity=9) as small:
        small.append_episode(np.zeros((2, *FRAME), np.uint8), [0], [0])
        sampler = Sampler(small, Prioritized(), window)  # loads the kernels
        sampler.update_priorities(sampler.sample(BATCH), errors)
    heap, sampler = memory_megabytes("RssAnon"), Sampler(store, Prioritized("benchmark"), window)
    cost = min(mean_microseconds(lambda: sampler.update_priorities(sampler.sample(BATCH), errors), 1) for _ in range(6))
    disk = sum(file.stat().st_size for file in path.rglob("*")) / 2**20
    print(f"on disk: {disk * 2**20 / (frames * np.prod(FRAME)):.1%} of the raw single frames")
    return ["replaystore", disk, memory_megabytes("RssAnon") - heap, cost / 1e3, 1e6 / cost]


def stacked_steps(path: Path) -> object:
    sampler = Sampler(Store(path, readonly=True), window=Transitions(frame_stack=STACK))
    for batch, _ in zip(sampler.sweep(100), range(PEER_STEPS // 100), strict=False):
        yield from zip(batch["obs"], batch["next_obs"], batch["terminated"], strict=True)


def cpprb(path: Path, frames: int) -> list[object]:
    from cpprb import PrioritizedReplayBuffer

    next(stacked_steps(path))
    heap, errors = memory_megabytes("RssAnon"), np.random.default_rng(0).random(BATCH)
    layout = {"obs": {"shape": (*FRAME, STACK), "dtype": np.uint8}, "action": {}, "reward": {}, "done": {}}
    buffer = PrioritizedReplayBuffer(PEER_STEPS, layout, next_of="obs", stack_compress="obs")
    for obs, next_obs, done in stacked_steps(path):
        buffer.add(obs=obs.transpose(1, 2, 0), next_obs=next_obs.transpose(1, 2, 0), action=0, reward=0, done=done)
        if done:
            buffer.on_episode_end()
    cost = min(
        mean_microseconds(lambda: buffer.update_priorities(buffer.sample(BATCH)["indexes"], errors)) for _ in range(6)
    )
    return [
        "cpprb, each frame once",
        "",
        (memory_megabytes("RssAnon") - heap) * frames / PEER_STEPS,
        cost / 1e3,
        1e6 / cost,
    ]


def stable_baselines3(path: Path, frames: int) -> list[object]:
    from stable_baselines3.common.buffers import ReplayBuffer

    next(stacked_steps(path))
    heap, spaces = memory_megabytes("RssAnon"), (Box(0, 255, (STACK, *FRAME), np.uint8), Discrete(18))
    buffer = ReplayBuffer(PEER_STEPS, *spaces, "cpu", optimize_memory_usage=True, handle_timeout_termination=False)
    for obs, next_obs, done in stacked_steps(path):
        buffer.add(obs, next_obs, np.zeros(1), np.zeros(1), done, [])
    cost = min(mean_microseconds(lambda: buffer.sample(BATCH)) for _ in range(6))
    return [
        "Stable-Baselines3, no priorities",
        "",
        (memory_megabytes("RssAnon") - heap) * frames / PEER_STEPS,
        cost / 1e3,
        1e6 / cost,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--frame-skip", type=int, default=4)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the recording for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        record(path := Path(options.keep or folder, "frames"), options.frames, options.frame_skip)
        print(machine())
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            rows = [pool.apply(contender, (path, options.frames)) for contender in (ours, cpprb, stable_baselines3)]
    print_table([f"{options.frames:,} frames", "disk, MB", "heap, MB", "ms a batch of 32", "batches a second"], rows)


if __name__ == "__main__":
    main()
