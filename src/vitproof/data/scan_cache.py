"""Cached scan results: one record per image, keyed by its file signature."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.decoding import get_decoder_signature
from vitproof.data.image_set import ImageSet
from vitproof.data.similarity.descriptors import DESCRIPTOR_DTYPE

SCAN_RECORD_DTYPE = np.dtype(
    [("content_hash", np.uint64), ("image_size", np.int32), ("bit_depth", np.uint8), ("descriptor", DESCRIPTOR_DTYPE)]
)
"""`image_size` is max(width, height), or 0 for an image that has not been read."""


@runtime_checkable
class CacheableReader(Protocol):
    """An image reader that detects changes to a row without reading the row."""

    @property
    def cache_key(self) -> str:
        """An identifier of the storage that is stable across processes."""

    def __len__(self) -> int: ...

    def get_signatures(self, rows: np.ndarray) -> np.ndarray:
        """Return an int64 for each of `rows` that changes whenever the row's content does."""


@dataclass(frozen=True, eq=False)
class ScanCache:
    """The cached scan results of the N images of one `ImageSet`.

    Attributes:
        path: The cache file, or None if the set's reader is not a `CacheableReader`.
        signatures: (N,) current signature of each image.
        covers_all_rows: Whether the set contains every row of its storage, so that other entries are stale.
    """

    path: Path | None
    signatures: np.ndarray
    covers_all_rows: bool

    @classmethod
    def from_image_set(cls, images: ImageSet) -> Self:
        """Locate the cache file of `images` and compute their current signatures."""
        if not isinstance(reader := images.reader, CacheableReader):
            return cls(None, np.full(len(images), disk_cache.NO_SIGNATURE), covers_all_rows=False)
        path = disk_cache.get_entry_path("scans", reader.cache_key)
        return cls(path, reader.get_signatures(images.rows), covers_all_rows=len(images) == len(reader))

    def load_records(self) -> np.ndarray:
        """Return the (N,) records of `SCAN_RECORD_DTYPE`. That of a cache miss is zero."""
        records = np.zeros(len(self.signatures), SCAN_RECORD_DTYPE)
        if table := self._load_table():
            order = np.argsort(self.signatures)  # searchsorted is several times faster on sorted queries.
            table_rows = table["signatures"].searchsorted(self.signatures[order]).clip(max=len(table["signatures"]) - 1)
            is_hit = table["signatures"][table_rows] == self.signatures[order]
            _view_as_bytes(records)[order[is_hit]] = table["records"][table_rows[is_hit]]
        return records

    def save_records(self, records: np.ndarray) -> None:
        """Store the (N,) `records`. Omit images of size 0, so that every scan retries them."""
        is_cacheable = (records["image_size"] > 0) & (self.signatures != disk_cache.NO_SIGNATURE)
        if self.path is None or not is_cacheable.any():
            return
        table = {"signatures": self.signatures[is_cacheable], "records": _view_as_bytes(records)[is_cacheable]}
        if not self.covers_all_rows and (previous_table := self._load_table()):
            table = {name: np.concatenate([column, previous_table[name]]) for name, column in table.items()}
        _, order = np.unique(table["signatures"], return_index=True)
        disk_cache.save_arrays(self.path, _get_cache_version(), {name: column[order] for name, column in table.items()})

    def _load_table(self) -> disk_cache.Arrays | None:
        return disk_cache.load_arrays(self.path, _get_cache_version()) if self.path else None


def _get_cache_version() -> tuple[str, str]:
    return get_decoder_signature(), str(SCAN_RECORD_DTYPE)


def _view_as_bytes(records: np.ndarray) -> np.ndarray:
    """Return `records` as one row of bytes each, which NumPy copies many times faster than nested fields."""
    return records.view(np.uint8).reshape(-1, SCAN_RECORD_DTYPE.itemsize)
