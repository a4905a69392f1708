"""A cache of arrays in the user's cache directory. A missing, corrupt or unwritable entry is a cache miss."""

import contextlib
import hashlib
import os
import time
import uuid
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vitproof import __version__

type Arrays = dict[str, np.ndarray]

NO_SIGNATURE = 0

# Increment this whenever the stored arrays or the indexing of a source format change.
_LAYOUT_VERSION = 5
_NANOSECONDS_PER_SECOND = 10**9


def get_entry_path(namespace: str, entry_id: object) -> Path:
    """Return the path of the entry `entry_id` in the cache's subdirectory `namespace`."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    file_name = hashlib.blake2b(ascii(entry_id).encode(), digest_size=16).hexdigest()
    # Path.expanduser raises in a container whose user has no home directory.
    return Path(os.path.expanduser(cache_home), "vitproof", namespace, file_name).absolute()  # noqa: PTH111


def load_arrays(path: Path, key: object) -> Arrays | None:
    """Return the arrays at `path`, or None if the entry is missing, is corrupt or was saved with another `key`."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        return arrays if arrays.pop("key").item() == _format_versioned_key(key) else None
    except Exception:  # The archive's checksums detect corruption, which can raise almost any exception type.
        return None


def save_arrays(path: Path, key: object, arrays: Arrays) -> None:
    """Write `arrays` and `key` to `path` atomically. Do nothing if `path` is not writable."""
    contents: dict[str, Any] = {"key": _format_versioned_key(key), **arrays}
    with contextlib.suppress(OSError), write_entry_atomically(path) as file:
        np.savez(file, **contents)


def load_or_compute(
    namespace: str, source_path: Path, signature: int, compute: Callable[[], Arrays], part: object = None
) -> Arrays:
    """Return the cached result of `compute` for the file `source_path`. Recompute it if `signature` has changed.

    Each `part` of one file has its own entry.
    """
    entry_id = source_path.resolve() if part is None else (source_path.resolve(), part)
    entry_path, key = get_entry_path(namespace, entry_id), (source_path.name, signature)
    arrays = load_arrays(entry_path, key)
    if arrays is None:
        arrays = compute()
        save_arrays(entry_path, key, arrays)
    return arrays


@contextlib.contextmanager
def write_entry_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. Several processes may write `path` concurrently."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_file_signature(path: Path) -> int:
    """Return a hash of the metadata of `path` that changes whenever the file does, or `NO_SIGNATURE`."""
    return int(get_file_signatures(os.fsencode(path.absolute().parent), [os.fsencode(path.name)])[0])


def get_file_signatures(directory: bytes, names: Iterable[bytes]) -> np.ndarray:
    """Return the int64 signature of each of `names`, which are absolute or relative to `directory`.

    A file on which `stat` fails has the signature `NO_SIGNATURE`.
    """
    signatures, latest_ctime_ns, prefix = array("q"), 0, directory + b"/"
    for name in names:
        try:
            stat = os.stat(name if name[:1] == b"/" else prefix + name)  # noqa: PTH116 - pathlib is 3 times slower
        except OSError:
            signatures.append(NO_SIGNATURE)
            continue
        # The inode and ctime also detect a copy or a move that preserves the size and mtime.
        ctime_ns = stat.st_ctime_ns
        signatures.append(hash((zlib.crc32(name), stat.st_size, stat.st_mtime_ns, stat.st_ino, ctime_ns)))
        if ctime_ns > latest_ctime_ns:
            latest_ctime_ns = ctime_ns
    _wait_for_timestamp_resolution(latest_ctime_ns)
    return np.frombuffer(signatures, np.int64)


def to_byte_array(content: bytes) -> np.ndarray:
    """Return a uint8 view of `content`, which `save_arrays` can store without pickling."""
    return np.frombuffer(content, np.uint8)


def _wait_for_timestamp_resolution(ctime_ns: int) -> None:
    """Sleep until the file system's clock has advanced past `ctime_ns`.

    Two writes within one clock period have the same signature, so a file must not be read before that period ends.
    """
    has_coarse_timestamps = ctime_ns % _NANOSECONDS_PER_SECOND == 0
    resolution_ns = 2 * _NANOSECONDS_PER_SECOND if has_coarse_timestamps else _NANOSECONDS_PER_SECOND // 50
    if (delay_ns := min(ctime_ns + resolution_ns - time.time_ns(), resolution_ns)) > 0:
        time.sleep(delay_ns / _NANOSECONDS_PER_SECOND)


def _format_versioned_key(key: object) -> str:
    return ascii((_LAYOUT_VERSION, __version__, key))
