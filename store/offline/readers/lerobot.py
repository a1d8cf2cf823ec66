"""LeRobot v2 and v3: frames in Parquet, camera features in MP4, and the episodes under meta/."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.store.errors import InvalidError
from replaystore.store.offline.checking import make_steps
from replaystore.store.offline.metadata import natural, read_json
from replaystore.store.offline.naming import Naming, find_naming, text_of
from replaystore.store.offline.options import ImportOptions
from replaystore.store.offline.parts import guarded
from replaystore.store.offline.protocol import EPISODE, Facts, Key, Part, Steps, Stream
from replaystore.store.offline.readers import arrow
from replaystore.store.offline.readers.lines import open_text
from replaystore.store.offline.readers.video import Video

_PREFIX = "observation."


def read(paths: Mapping[Path, Path], options: ImportOptions) -> Iterator[Stream]:
    (root,) = paths
    info = read_json(root / "meta" / "info.json")
    version = str(info["codebase_version"])
    if version[:2] not in ("v2", "v3"):
        raise InvalidError(f"LeRobot {version} is not supported. Convert it to v2.1 or v3.0 with LeRobot")
    observed = [name for name in info["features"] if name.startswith(_PREFIX)]
    names: dict[Key, str] = {(name,): name for name in info["features"] if name != "index"}
    if "obs" not in options.mapping:
        names = {key: name for key, name in names.items() if name not in observed}
        names |= {("obs", name.removeprefix(_PREFIX))[: 1 + (len(observed) > 1)]: name for name in observed}
    naming = find_naming(names, {"episode": ("episode_index",), "t": ("frame_index",)} | options.mapping)
    # A camera that was not chosen as the observation would cost its decoding, and its decoder, for an extra.
    unused = [name for name in naming.of("extra") if info["features"][names[name]]["dtype"] == "video"]
    dataset = _Dataset(root, info, _episodes(root), names, naming.without(unused), [text_of(name) for name in unused])
    assumed = [] if "obs" in options.mapping else [f"The observation is {', '.join(observed)} (--column obs=NAME)."]
    yield Stream(f"lerobot-{version}", root, dataset.parts, bounded=True, assumed=assumed)


def _episodes(root: Path) -> dict[int, dict[str, Any]]:
    if (root / "meta" / "episodes.jsonl").is_file():
        with open_text(root / "meta" / "episodes.jsonl") as lines:
            rows = [json.loads(line) for line in lines if line.strip()]
        return {row["episode_index"]: row for row in rows}
    episodes: dict[int, dict[str, Any]] = {}
    for path in (root / "meta" / "episodes").rglob("*.parquet"):
        with arrow.open_parquet(path) as file:
            wanted = [
                n for n in file.schema_arrow.names if n in ("episode_index", "tasks", "length") or n[:7] == "videos/"
            ]
            for batch in file.iter_batches(4096, columns=wanted):
                episodes |= {row["episode_index"]: row for row in batch.to_pylist()}
    return episodes


@dataclass
class _Dataset:
    root: Path
    info: dict[str, Any]
    episodes: dict[int, dict[str, Any]]
    names: dict[Key, str]
    naming: Naming
    left_out: list[str]

    def parts(self) -> Iterator[Part]:
        used = [self.names[name] for names in self.naming.sources.values() for name in names]
        features = {name: self.info["features"][name] for name in used}
        videos = {name: Video() for name, feature in features.items() if feature["dtype"] == "video"}
        pixels = sum(math.prod(f["shape"]) for f in features.values() if f["dtype"] in ("video", "image"))
        files = sorted((self.root / "data").rglob("*.parquet"), key=natural)
        try:
            for path in files:
                yield from guarded(path, partial(arrow.parquet_parts, path, partial(self._steps, videos), pixels))
        finally:
            for video in videos.values():
                video.close()
        self._check_lengths(files)

    def _check_lengths(self, files: Sequence[Path]) -> None:
        found: Counter[int] = Counter()
        for path in files:
            try:
                with arrow.open_parquet(path) as file:
                    for batch in file.iter_batches(columns=["episode_index"], use_threads=False):
                        numbers, counts = np.unique(batch.column(0).to_numpy(), return_counts=True)
                        found.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
            except (OSError, ValueError):
                return  # that file has been reported
        wrong = [number for number, episode in self.episodes.items() if found[number] != episode["length"]]
        if wrong:
            stated = self.episodes[wrong[0]]["length"]
            others = f", and {len(wrong) - 1:,} more episodes differ" if len(wrong) > 1 else ""
            raise ValueError(f"episode {wrong[0]} has {found[wrong[0]]:,} frames under data/, not {stated:,}{others}")

    def _steps(self, videos: dict[str, Video], batch: Any, _: int) -> list[Steps]:
        found, nulls = arrow.columns_of(batch)
        numbers = found[("episode_index",)].reshape(-1)

        def column(key: Key) -> np.ndarray:
            name = self.names[key]
            feature = self.info["features"][name]
            if name in videos:
                return self._frames(videos[name], name, numbers, found[("timestamp",)].reshape(-1))
            if (name,) in nulls:
                raise InvalidError(f"{name} has no value")
            values = found[(name,)]
            is_shaped = feature["dtype"] != "image" and values.dtype.kind in "biuf" and key in vectors
            return values.reshape(len(values), *feature["shape"]) if is_shaped else values

        vectors = self.naming.of("obs", "action")
        columns = self.naming.apply(column)
        facts = {str(number): self._facts(number) for number in np.unique(numbers).tolist() if number in self.episodes}
        columns[EPISODE] = numbers
        return [make_steps(self.root, columns, facts, self.left_out, columns.components)]

    def _facts(self, number: int) -> Facts:
        tasks = [str(task) for task in self.episodes[number].get("tasks") or ()]
        return Facts(length=int(self.episodes[number]["length"]), tags={"task": "; ".join(tasks)} if tasks else {})

    def _frames(self, video: Video, name: str, numbers: np.ndarray, times: np.ndarray) -> np.ndarray:
        frames = []
        for number, time in zip(numbers.tolist(), times.tolist(), strict=True):
            path, start = self._video_of(name, number)
            frames.append(video.frame(path, start + time, tolerance=0.5 / self.info["fps"]))
        return np.stack(frames)

    def _video_of(self, name: str, number: int) -> tuple[Path, float]:
        """The file, and the second at which the episode begins in it."""
        episode = self.episodes.get(number, {})
        fields = {"video_key": name, "episode_index": number, "episode_chunk": number // self.info["chunks_size"]}
        fields |= {key: episode.get(f"videos/{name}/{key}") for key in ("chunk_index", "file_index")}
        # Not str.format, whose fields can reach attributes.
        relative = re.sub(
            r"\{(\w+)(?::(\d{1,2}d))?\}", lambda m: format(fields[m[1]], m[2] or ""), self.info["video_path"]
        )
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise InvalidError(f"the video {relative!r} lies outside the dataset")
        return self.root / relative, episode.get(f"videos/{name}/from_timestamp") or 0.0
