"""The Zarr metadata. zarr-python writes it once; a sync then only updates shapes and the root's attributes."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from replaystore.store.errors import DamagedError, InvalidError, NotFoundError
from replaystore.store.files import sync_file, sync_folder, write_atomically
from replaystore.store.layout import FORMAT_VERSION, State
from replaystore.store.schema import Array, Schema

METADATA = "zarr.json"
CONTROL = "control"  # an empty array, because Zarr warns about stray files anywhere but in an array's folder
DERIVED_PREFIXES = ("derived.", "computed.")


def create_array(folder: Path, array: Array) -> None:
    import zarr
    from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec

    serializer: Any = BytesCodec()
    if array.codec != "raw":
        blosc = BloscCodec(cname=array.codec, shuffle="noshuffle" if array.dtype.itemsize == 1 else "shuffle")  # type: ignore[arg-type]
        serializer = ShardingCodec(
            chunk_shape=(1, *array.shape),
            codecs=[BytesCodec(), blosc],
            index_codecs=[BytesCodec()],
            index_location="start",
        )
    zarr.create_array(
        zarr.storage.LocalStore(folder),
        shape=(0, *array.shape),
        chunks=(array.chunk_rows, *array.shape),
        dtype=array.dtype,
        serializer=serializer,
        compressors=None,
        chunk_key_encoding={"name": "default", "separator": "."},
        zarr_format=3,
    )
    sync_file(folder / METADATA)
    sync_folder(folder)


def create_group(root: Path, schema: Schema, state: State) -> None:
    for array in [*schema.arrays, Array(CONTROL, (), np.dtype("uint8"), 1)]:
        create_array(root / array.name, array)
    _write_root(root, schema, state, {})


def _fingerprint(description: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(description, sort_keys=True).encode())


def _write_root(root: Path, schema: Schema, state: State, others: Mapping[str, Any]) -> None:
    attributes = {
        "format_version": FORMAT_VERSION,
        "transitions": state.held,
        "tail": state.tail,
        "head": state.head,
        "episode_tail": state.episode_tail,
        "episode_head": state.episode_head,
        "note_tail": state.note_tail,
        "note_head": state.note_head,
        "schema": schema.description,
        "schema_crc32": _fingerprint(schema.description),
    }
    group = {"zarr_format": 3, "node_type": "group", "attributes": {**others, "replaystore": attributes}}
    if group["attributes"] != others:
        write_atomically(root / METADATA, json.dumps(group, indent=1).encode(), root / CONTROL / "root.new")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError, FileNotFoundError) as error:
        raise DamagedError(f"{path} is damaged ({error}); restore it from a copy") from None


def read_schema(root: Path) -> Schema:
    path = root / METADATA
    if not path.is_file():
        if (root / CONTROL / "durable").is_file():
            raise DamagedError(f"{path} is missing; restore it from a copy")
        if root.is_file() or (root.is_dir() and any(root.iterdir())):
            raise InvalidError(f"{root} exists and is not a store; use another path, or `replaystore import` it")
        raise NotFoundError(f"there is no store at {root}; give observation_space and action_space to create one")
    group = read_json(path)
    try:
        if "replaystore" not in group.get("attributes", {}) and not (root / CONTROL / "durable").is_file():
            raise InvalidError(f"{root} is Zarr but not a store; use another path, or `replaystore import` it")
        attributes = group["attributes"]["replaystore"]
        if (version := attributes["format_version"]) != FORMAT_VERSION:
            raise InvalidError(
                f"{root} has format version {version}, and this replaystore reads version {FORMAT_VERSION}; "
                "upgrade replaystore"
            )
        if _fingerprint(attributes["schema"]) != attributes["schema_crc32"]:
            raise DamagedError(f"the schema in {path} fails its checksum; restore the file from a copy")
        return Schema(attributes["schema"])
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is damaged ({error!r}); restore it from a copy") from None


def read_array(folder: Path) -> Array:
    """An uncompressed array that the schema doesn't list, as its own metadata describes it."""
    entry = read_json(folder / METADATA)
    try:
        rows, *shape = (int(size) for size in entry["chunk_grid"]["configuration"]["chunk_shape"])
        array = Array(folder.name, tuple(shape), np.dtype(entry["data_type"]), rows)
        if array.dtype.kind not in "biuf" or min(rows, *shape, 1) < 1 or rows != 1 << array.shift:
            raise ValueError("impossible type or chunk shape")
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{folder / METADATA} is damaged ({error!r}); drop the column and derive it again") from None
    return array


def derived_arrays(root: Path) -> list[Array]:
    return [read_array(folder) for folder in sorted(root.iterdir()) if folder.name.startswith(DERIVED_PREFIXES)]


def derived_names(root: Path) -> list[str]:
    return sorted(unquote(path.name.removeprefix(DERIVED_PREFIXES[0])) for path in root.glob(f"{DERIVED_PREFIXES[0]}*"))


def describe_state(root: Path, schema: Schema, arrays: Iterable[Array], state: State) -> None:
    """Show `state` to other Zarr readers. The library itself never trusts these numbers."""
    for array in arrays:
        path = root / array.name / METADATA
        entry, shape = read_json(path), [array.span(state)[1], *array.shape]
        if entry.get("shape") != shape:
            write_atomically(path, json.dumps({**entry, "shape": shape}, indent=1).encode())
    _write_root(root, schema, state, read_json(root / METADATA).get("attributes", {}))
