"""robomimic's HDF5: one group for each demonstration."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaystore.store.offline.metadata import natural
from replaystore.store.offline.options import ImportOptions
from replaystore.store.offline.parts import guarded
from replaystore.store.offline.protocol import EPISODE, Columns, Facts, Part, Stream
from replaystore.store.offline.readers import hdf5
from replaystore.store.offline.readers.flat import array_parts


def has_demos(file: Any) -> bool:
    data = hdf5.child(file, "data") if "data" in file else None
    return isinstance(data, hdf5.h5py().Group) and isinstance(data.get(next(iter(data), "-")), hdf5.h5py().Group)


def read(paths: Mapping[Path, Path], options: ImportOptions) -> Iterator[Stream]:
    (path,) = paths

    def parts() -> Iterator[Part]:
        with hdf5.open_file(path) as file:
            data, splits = hdf5.child(file, "data"), _splits(file)
            shared = {}
            with contextlib.suppress(ValueError, LookupError, TypeError):
                shared["env"] = str(json.loads(data.attrs["env_args"])["env_name"])
            size = path.stat().st_size / len(data)
            for name in sorted(data, key=natural):
                tags = shared | ({"splits": splits[name]} if name in splits else {})
                yield from guarded(f"{path}, {name}", partial(_demo, path, data, name, tags, size, options))

    assumed = ["A demonstration is done if `dones` is 1 on its last step, else it has no end (--column done=none)."]
    with hdf5.open_file(path) as file:
        first = hdf5.child(file, "data")[next(iter(file["data"]))]
        if "obs" not in options.mapping:
            keys = f"every key of obs ({', '.join(first['obs'])})" if "obs" in first else "the simulator's states"
            assumed.append(f"The observation is {keys} (--column obs=NAME).")
    yield Stream("robomimic", path, parts, bounded=True, assumed=assumed)


def _splits(file: Any) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for key, names in (hdf5.arrays(hdf5.child(file, "mask")) if "mask" in file else {}).items():
        for name in names[: len(file["data"])]:
            splits.setdefault(hdf5.text(name), []).append(str(key[0]))
    return splits


def _demo(
    path: Path, data: Any, name: str, tags: dict[str, Any], size: float, options: ImportOptions
) -> Iterator[Part]:
    arrays = hdf5.arrays(hdf5.child(data, name))
    length = len(arrays[("actions",)])

    def more(columns: Columns, start: int, stop: int) -> dict[str, Facts]:
        if ("done",) in columns:  # it may mark success on any step, which is worth keeping
            columns["extra", "dones"] = columns[("done",)]
        columns[EPISODE] = np.full(stop - start, name[:256])
        return {name[:256]: Facts(length=length, tags=tags)}

    return array_parts(path, f"{path}, {name}", arrays, size, options.mapping, more)
