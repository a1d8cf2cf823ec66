"""Batch sizes, filters, and the slowest appends and batches while the periodic sync runs."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from stores import SPACES, full_store, prioritized, sample_and_update, stepping
from workload import BATCH, EPISODE, columns, episodes, machine, mean_microseconds, print_table

from replaystore.sampler import Sampler
from replaystore.store import Store

SIZE = 1_000_000


def interleaved(*works: object) -> list[float]:
    rounds = [[mean_microseconds(work, 0.1) for work in works] for _ in range(6)]
    return np.median(rounds[1:], axis=0).tolist()


def batch_sizes(store: Store) -> None:
    arrays, rng, rows = list(columns(SIZE).values()), np.random.default_rng(0), []
    uniform, weighted = Sampler(store), prioritized(store)
    for size in (32, 128, 256, 1024, 4096):
        errors = rng.exponential(size=size)

        def take(size: int = size) -> object:
            places = rng.integers(SIZE, size=size)
            return [array.take(places, axis=0) for array in arrays]

        limit, plain, learning = interleaved(
            take,
            lambda size=size: uniform.sample(size),
            lambda size=size, errors=errors: weighted.update_priorities(weighted.sample(size), errors),
        )
        rows.append([size, limit, plain, plain / limit, learning])
    print_table(["batch", "numpy.take, µs", "uniform, µs", "ratio", "prioritized + update, µs"], rows)


def filters(store: Store) -> None:
    samplers = [Sampler(store, where=lambda episode, k=k: episode.id % k == 0) for k in (2, SIZE // EPISODE)]
    half, rare = interleaved(*(lambda sampler=sampler: sampler.sample(BATCH) for sampler in samplers))
    print_table(["filter matches half, µs", "0.1%, µs", "ratio"], [[half, rare, rare / half]])


def small_pages(path: Path, store: Store) -> None:
    """A store that is filled slowly gets no large pages. Opening it anew every 16 episodes stands in for that."""
    with Store(path, *SPACES, capacity=SIZE):
        pass
    for number, episode in enumerate(episodes(SIZE)):
        if number % 16 == 0:
            slow = Store(path)
        slow.append_episode(*episode)
    samplers = [Sampler(store), Sampler(slow)]
    large, small = interleaved(*(lambda sampler=sampler: sampler.sample(BATCH) for sampler in samplers))
    print_table(["uniform, filled quickly, µs", "filled slowly, µs", "ratio"], [[large, small, small / large]])


def tails(store: Store, seconds: float) -> None:
    step, uniform, learn = stepping(store), Sampler(store), sample_and_update(prioritized(store))
    turn = [("append one step", step)] * 8 + [
        ("uniform sample", lambda: uniform.sample(BATCH)),
        ("prioritized + update", learn),
    ]
    times: dict[str, list[int]] = {name: [] for name, _ in turn}
    for _, work in turn * 100:
        work()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, work in turn:
            start = time.perf_counter_ns()
            work()
            times[name].append(time.perf_counter_ns() - start)
    rows = [[name, len(ns), *(np.percentile(ns, [50, 99, 100]) / 1e3).tolist()] for name, ns in times.items()]
    print_table(["while syncing, µs", "calls", "median", "99th percentile", "worst"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--folder", default=".")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, full_store(Path(folder, "s"), SIZE) as store:
        batch_sizes(store)
        filters(store)
        small_pages(Path(folder, "slow"), store)
        tails(store, options.seconds)


if __name__ == "__main__":
    main()
