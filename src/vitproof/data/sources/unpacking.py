"""Random access to a shard through a cache file that concatenates the shard's encoded images."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.sources.shards import read_byte_range
from vitproof.errors import InputError

type ImageIteratorFactory = Callable[[], Iterable[bytes]]


@dataclass(frozen=True, eq=False)
class UnpackedShardReader:
    """Reads the N images of a shard from its unpacked file.

    Attributes:
        shard_path: The original shard.
        iterate_images: Yields the encoded images of the original shard, in row order.
        unpacked_path: The file of concatenated images.
        offsets: (N + 1,) byte offset of each image in `unpacked_path`, followed by the file size.
        checksums: (N,) CRC-32 of each image.
    """

    shard_path: Path
    iterate_images: ImageIteratorFactory
    unpacked_path: Path
    offsets: np.ndarray
    checksums: np.ndarray

    def __call__(self, row: int) -> bytes:
        """Return the encoded image `row`. Unpack the shard again if the unpacked file is missing or corrupt.

        Raises:
            InputError: If the shard has changed since it was indexed.
        """
        if (content := self._read_verified_row(row)) is None:
            _write_unpacked_file(self.unpacked_path, self.iterate_images)
            if (content := self._read_verified_row(row)) is None:
                raise InputError(f"{self.shard_path} changed while it was in use. Run the command again.")
        return content

    def _read_verified_row(self, row: int) -> bytes | None:
        start, end = self.offsets[row : row + 2].tolist()
        with contextlib.suppress(OSError):
            if zlib.crc32(content := read_byte_range(self.unpacked_path, start, end - start)) == self.checksums[row]:
                return content
        return None


def unpack_shard(shard_path: Path, signature: int, iterate_images: ImageIteratorFactory) -> UnpackedShardReader:
    """Return a reader of `shard_path`, and unpack `iterate_images()` unless a copy with `signature` is cached.

    If the cache is not writable, the unpacked file is temporary and is deleted when this process exits.

    Raises:
        InputError: If neither the cache nor the temporary directory is writable.
    """
    cache_path = disk_cache.get_entry_path("unpacked", shard_path.resolve())
    try:
        index = disk_cache.load_or_compute(
            "offsets", shard_path, signature, lambda: _write_unpacked_file(cache_path, iterate_images)
        )
        if not (cache_path.is_file() and cache_path.stat().st_size == index["offsets"][-1]):
            index = _write_unpacked_file(cache_path, iterate_images)
        return UnpackedShardReader(shard_path, iterate_images, cache_path, **index)
    except OSError as cache_error:
        try:
            temporary_path = _get_temporary_directory() / "unpacked" / cache_path.name
            index = _write_unpacked_file(temporary_path, iterate_images)
        except OSError:
            raise InputError(
                f"Cannot unpack {shard_path} into {cache_path.parent}: {cache_error.strerror}. "
                "Set XDG_CACHE_HOME to a writable directory with enough free space for the images."
            ) from None
        return UnpackedShardReader(shard_path, iterate_images, temporary_path, **index)


def _write_unpacked_file(path: Path, iterate_images: ImageIteratorFactory) -> disk_cache.Arrays:
    """Concatenate the images into `path`, and return their offsets and checksums."""
    sizes, checksums = array("q", [0]), array("I")
    with disk_cache.write_entry_atomically(path) as file:
        for content in iterate_images():
            sizes.append(file.write(content))
            checksums.append(zlib.crc32(content))
    return {"offsets": np.cumsum(sizes), "checksums": np.array(checksums)}


@functools.cache
def _get_temporary_directory() -> Path:
    directory, owner_pid = Path(tempfile.mkdtemp(prefix="vitproof-")), os.getpid()

    @atexit.register
    def remove_directory() -> None:
        if os.getpid() == owner_pid:  # A forked worker must not remove a directory that its parent still uses.
            shutil.rmtree(directory, ignore_errors=True)

    return directory
