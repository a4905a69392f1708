"""The logic that Parquet and tar shards share: assignment to splits by path, and one index over many shards."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.image_set import ImageSet, Splits, check_class_count, encode_labels, hash_column_values
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.data.sources.shard_series import group_by_split, require_complete_series, select_series
from vitproof.errors import InputError, format_truncated_list
from vitproof.runtime.console import show_progress

logger = logging.getLogger(__name__)

# Increment this whenever the index of a shard changes.
_INDEX_VERSION = 1

type ColumnReader = Callable[[], np.ndarray]
"""Returns `hash_scalars` of one metadata column of a shard. It must be picklable."""


@dataclass(frozen=True, eq=False)
class Shard:
    """The index and the reader of one shard of N images.

    Attributes:
        signature: File signature of the shard.
        name_buffer: The N image names, as `pack_names` returns them.
        class_names: The classes that occur in this shard.
        labels: (N,) indices into `class_names`.
        reader: Returns the encoded image in a row of this shard.
        column_readers: The reader of each metadata column, by name.
    """

    signature: int
    name_buffer: bytes
    class_names: list[str]
    labels: np.ndarray
    reader: Callable[[int], bytes]
    column_readers: Mapping[str, ColumnReader]

    @classmethod
    def from_index(
        cls,
        signature: int,
        index: disk_cache.Arrays,
        reader: Callable[[int], bytes],
        read_column: Callable[[str], np.ndarray],
    ) -> Self:
        """Create a shard from the `index` that `build_shard_index` returned. `read_column` takes a column name."""
        column_readers = {
            name: functools.partial(read_column, name) for name in json.loads(index["column_names"].tobytes())
        }
        class_names = json.loads(index["class_names"].tobytes())
        return cls(signature, index["names"].tobytes(), class_names, index["labels"], reader, column_readers)


@dataclass(frozen=True)
class ShardFormat:
    """A sharded file format, defined by two functions of a shard's path."""

    has_labels: Callable[[Path], bool]
    load_shard: Callable[[Path], Shard]

    def open_shards(self, root: Path, paths: list[Path]) -> Splits:
        """Group `paths` into splits by the last split name in each path below `root`.

        Raises:
            InputError: If the shards of one split are in several directories.
        """
        paths_by_split = group_by_split(root, paths)
        if "all" in paths_by_split and len(paths_by_split) > 1:
            ignored_paths = paths_by_split.pop("all")
            logger.warning(f"Ignoring {format_truncated_list(ignored_paths, 3)}: not named train, validation or test.")
        for split, split_paths in paths_by_split.items():
            if len(directories := sorted({path.parent for path in split_paths})) > 1:
                raise InputError(
                    f"{root} contains several {split} sets ({format_truncated_list(directories)}). "
                    "Pass one of these directories."
                )
        # Some published test splits omit their labels.
        test_paths = paths_by_split.get("test")
        if test_paths and len(paths_by_split) > 1 and not any(map(self.has_labels, test_paths)):
            logger.warning(f"Ignoring the test split of {root}: it has no labels.")
            del paths_by_split["test"]
        return {
            split: functools.partial(self._read_split, root, split, split_paths)
            for split, split_paths in paths_by_split.items()
        }

    def _read_split(self, root: Path, split: str, paths: list[Path]) -> ImageSet:
        if split in ("val", "test"):
            paths = select_series(paths, split)
        require_complete_series(paths)
        return self.read_shards(str(root) if split == "all" else f"{root} ({split})", paths)

    def read_shards(self, origin: str, paths: list[Path]) -> ImageSet:
        """Index the shards `paths`, in order, as one set named `origin`. Raise InputError if a shard is invalid."""
        readers, signatures, name_buffers, class_ids_by_shard, column_readers = [], [], [], [], []
        id_by_name: dict[str, int] = {}
        with show_progress(f"indexing {origin}", len(paths)) as advance:
            for path in paths:
                shard = self.load_shard(path.absolute())
                readers.append(shard.reader)
                column_readers.append(shard.column_readers)
                signatures.append(shard.signature)
                name_buffers.append(shard.name_buffer)
                class_ids = [id_by_name.setdefault(name, len(id_by_name)) for name in shard.class_names]
                class_ids_by_shard.append(np.array(class_ids, np.int64)[shard.labels])
                check_class_count(len(id_by_name), origin)
                advance(1)
        class_names, label_by_id = encode_labels(id_by_name, origin)
        labels = label_by_id[np.concatenate(class_ids_by_shard)]
        row_offsets = np.cumsum([0, *map(len, class_ids_by_shard)])
        reader = _MultiShardReader(readers, np.array(signatures), row_offsets, f"{paths[0].resolve()} of {len(paths)}")
        names = PackedNames.from_buffer(b"".join(name_buffers))
        images = ImageSet.from_label_indices(origin, reader, names, class_names, labels)
        columns = _MultiShardColumns(column_readers, np.diff(row_offsets).tolist())
        return dataclasses.replace(images, metadata_columns=columns)


def load_shard_index(
    namespace: str, path: Path, signature: int, build_index: Callable[[Path], disk_cache.Arrays]
) -> disk_cache.Arrays:
    """Return the cached result of `build_index(path)`."""
    return disk_cache.load_or_compute(namespace, path, signature ^ _INDEX_VERSION, lambda: build_index(path))


def build_shard_index(
    path: Path, names: Iterable[str], label_names: Iterable[str], column_names: Iterable[str]
) -> disk_cache.Arrays:
    """Return the cacheable index of the shard `path`. `label_names` is exhausted before the others are read."""
    class_names, labels = encode_labels(label_names, path)
    return {
        "names": disk_cache.to_byte_array(pack_names((f"{path.name}#{name}" for name in names), "utf-8")),
        "class_names": disk_cache.to_byte_array(json.dumps(class_names).encode()),
        "column_names": disk_cache.to_byte_array(json.dumps(list(column_names)).encode()),
        "labels": labels.astype(np.int32),
    }


def read_byte_range(path: Path, offset: int, size: int) -> bytes:
    """Read `size` bytes at `offset`. Each call opens `path`, so threads and forked workers share no file position."""
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def hash_scalars(values: Iterable[object]) -> np.ndarray:
    """Return `hash_column_values` of the text that a CSV would have for `values`. None and NaN are empty."""

    def format_scalar(value: object) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    return hash_column_values(map(format_scalar, values))


class _MultiShardColumns(Mapping[str, np.ndarray]):
    """The metadata columns of concatenated shards, read on first lookup. A shard without a column has empty values."""

    def __init__(self, readers_by_shard: Sequence[Mapping[str, ColumnReader]], row_counts: Sequence[int]) -> None:
        self._readers_by_shard, self._row_counts = readers_by_shard, row_counts
        self._columns: dict[str, np.ndarray | None] = {name: None for readers in readers_by_shard for name in readers}

    def __getitem__(self, name: str) -> np.ndarray:
        if (column := self._columns[name]) is None:
            column = self._columns[name] = np.concatenate(
                [
                    readers[name]() if name in readers else np.zeros(row_count, np.uint64)
                    for readers, row_count in zip(self._readers_by_shard, self._row_counts, strict=True)
                ]
            )
        return column

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


@dataclass(frozen=True, eq=False)
class _MultiShardReader:
    """A `CacheableReader` over concatenated shards. Shard i has the rows from `row_offsets[i]` to the next offset."""

    readers: Sequence[Callable[[int], bytes]]
    shard_signatures: np.ndarray
    row_offsets: np.ndarray
    cache_key: str

    def __len__(self) -> int:
        return int(self.row_offsets[-1])

    def __call__(self, row: int) -> bytes:
        shard_index = int(self.row_offsets.searchsorted(row, "right")) - 1
        return self.readers[shard_index](int(row - self.row_offsets[shard_index]))

    def get_signatures(self, rows: np.ndarray) -> np.ndarray:
        shard_indices = self.row_offsets.searchsorted(rows, "right") - 1
        return self.shard_signatures[shard_indices] ^ (rows - self.row_offsets[shard_indices])
