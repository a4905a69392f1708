"""The cache of decoded images that training, validation and audits use."""

import os
import tempfile
from collections.abc import Hashable
from typing import IO, NamedTuple

import numpy as np


class _SpilledImage(NamedTuple):
    offset: int
    shape: tuple[int, ...]


class DecodedImageCache:
    """Stores uint8 arrays in memory up to a byte budget, and never evicts them.

    Every epoch reads every image, so an eviction policy could not raise the hit rate.

    Args:
        max_memory_bytes: The memory budget.
        spill_to_disk: Whether images beyond the budget go to a temporary file instead of being dropped. A cache that
            spills must be used from a single thread, and closed.
    """

    def __init__(self, max_memory_bytes: int, spill_to_disk: bool = False) -> None:
        self._free_bytes = max_memory_bytes
        self._spill_to_disk = spill_to_disk
        self._entries: dict[Hashable, np.ndarray | _SpilledImage] = {}
        self._spill_file: IO[bytes] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> np.ndarray:
        """Return the image stored under `key`, which the caller must not modify."""
        entry = self._entries[key]
        if isinstance(entry, np.ndarray):
            return entry
        assert self._spill_file is not None
        self._spill_file.seek(entry.offset)
        return np.frombuffer(self._spill_file.read(int(np.prod(entry.shape))), np.uint8).reshape(entry.shape)

    def store_image(self, key: Hashable, image: np.ndarray, replica_count: int = 1) -> None:
        """Store a copy of the uint8 `image` under `key`, if the budget or the spill file allows.

        `replica_count` is the number of worker processes that each fill their own replica of this cache. They divide
        the budget equally.
        """
        if key in self._entries:
            return
        if image.nbytes * replica_count <= self._free_bytes:
            self._free_bytes -= image.nbytes * replica_count
            # A view would retain a reference to its batch, and a batch from a worker holds a file descriptor open.
            self._entries[key] = image.copy()
        elif self._spill_to_disk:
            self._spill_file = self._spill_file or tempfile.TemporaryFile()  # noqa: SIM115
            self._entries[key] = _SpilledImage(self._spill_file.seek(0, os.SEEK_END), image.shape)
            self._spill_file.write(image.tobytes())

    def close(self) -> None:
        """Drop all images, and delete the spill file."""
        self._entries.clear()
        if self._spill_file is not None:
            self._spill_file.close()
