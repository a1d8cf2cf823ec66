"""Which reader takes which input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from replaystore.store.errors import InvalidError
from replaystore.store.offline.options import ImportOptions
from replaystore.store.offline.parts import damage
from replaystore.store.offline.protocol import Damage, Reader, Stream
from replaystore.store.offline.readers import (
    d3rlpy,
    diffusion_policy,
    flat,
    hdf5,
    json_lines,
    lerobot,
    minari,
    parquet,
    robomimic,
    sb3,
    store,
    text_table,
)
from replaystore.store.offline.sources import Input


def _read_hdf5(paths: Mapping[Path, Path], options: ImportOptions) -> Iterable[Stream]:
    (path,) = paths
    with hdf5.open_file(path) as file:
        if "num_episodes" in file and "columns" in file:
            reader: Reader = d3rlpy.read
        elif "episode_0" in file:
            reader = minari.read
        else:
            reader = robomimic.read if robomimic.has_demos(file) else flat.read_hdf5
    return reader(paths, options)


_ONE_AT_A_TIME: dict[str, Reader] = {
    "arrays": flat.read_arrays,
    "hdf5": _read_hdf5,
    "lerobot": lerobot.read,
    "minari": minari.read,
    "pickle": sb3.read,
    "store": store.read,
    "zarr": diffusion_policy.read,
}
# Episodes may cross these files, so the reader is given all of them.
_TOGETHER: dict[str, Reader] = {"json": json_lines.read, "parquet": parquet.read, "text": text_table.read}


def streams_of(inputs: Sequence[Input], options: ImportOptions) -> Iterator[Stream | Damage]:
    """A dataset that cannot even be opened is Damage."""
    kinds = list(dict.fromkeys(found.kind for found in inputs))
    for kind, group in groupby(sorted(inputs, key=lambda found: kinds.index(found.kind)), lambda found: found.kind):
        paths = {found.path: found.folder for found in group}
        if kind in _TOGETHER:
            yield from _TOGETHER[kind](paths, options)
            continue
        for path, folder in paths.items():
            try:
                yield from _ONE_AT_A_TIME[kind]({path: folder}, options)
            except InvalidError as error:
                if not options.skip_damaged:  # it is refused rather than damaged, so skipping is no advice
                    raise InvalidError(f"{damage(str(path), error).message}.") from error
                yield damage(str(path), error)
            except Exception as error:
                yield damage(str(path), error)
