"""Reads large gzip datasets of an HDF5 file in several threads. HDF5 itself inflates one chunk at a time."""

import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

import numpy as np

from replaystore.store.offline.limits import MiB

_DEFLATE = 1  # HDF5's number for the filter
_THREADS = min(os.cpu_count() or 1, 4)
_MIN_BYTES = 4 * MiB
_MAX_BAND_BYTES = 48 * MiB


def inflating(dataset: Any) -> Any:
    """Something that slices by row as the dataset does: a quicker reader where there is one, or else the dataset."""
    if dataset.nbytes < _MIN_BYTES or not dataset.chunks or dataset.dtype.kind not in "biuf":
        return dataset
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    chunks = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    is_plain = filters == [_DEFLATE] and dataset.id.get_type().get_size() == dataset.dtype.itemsize
    band_bytes = dataset.nbytes // dataset.shape[0] * dataset.chunks[0]
    fits = is_plain and band_bytes <= _MAX_BAND_BYTES and dataset.nbytes // chunks >= 4096
    return _Bands(dataset) if fits and dataset.id.get_num_chunks() == chunks else dataset


class _Bands:
    """A band is the chunks that share their rows. The last one is kept, since blocks seldom end where a band does."""

    def __init__(self, dataset: Any) -> None:
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self._dataset, self._chunks = dataset, dataset.chunks
        self._kept: dict[int, np.ndarray] = {}

    def __getitem__(self, rows: slice) -> np.ndarray:
        height, stop = self._chunks[0], min(rows.stop, self.shape[0])
        tops = range(rows.start - rows.start % height, stop, height)
        new = {top: np.empty((height, *self.shape[1:]), self.dtype) for top in tops if top not in self._kept}
        across = [range(0, size, chunk) for size, chunk in zip(self.shape[1:], self._chunks[1:], strict=True)]
        chunks = [(corner, self._dataset.id.read_direct_chunk(corner)) for corner in product(new, *across)]

        def work(first: int) -> None:
            for corner, (unfiltered, data) in chunks[first::_THREADS]:
                self._place(corner, data if unfiltered else self._inflate(data), new[corner[0]])

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(work, range(_THREADS)))
        bands = self._kept | new
        self._kept = {tops[-1]: bands[tops[-1]]}
        return np.concatenate([bands[top][max(rows.start - top, 0) : stop - top] for top in tops])

    def _inflate(self, data: bytes) -> bytes:
        inflater = zlib.decompressobj()
        data = inflater.decompress(data, math.prod(self._chunks) * self.dtype.itemsize + 1)
        if not inflater.eof:
            raise ValueError(f"a chunk of {self._dataset.name} is cut off or larger than its shape")
        return data

    def _place(self, corner: tuple[int, ...], data: bytes, band: np.ndarray) -> None:
        chunk = np.frombuffer(data, self.dtype).reshape(self._chunks)
        target = band[:, *(slice(start, start + size) for start, size in zip(corner[1:], chunk.shape[1:], strict=True))]
        target[...] = chunk[tuple(map(slice, target.shape))]
