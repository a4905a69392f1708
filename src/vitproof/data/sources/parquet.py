"""Parquet files in the Hugging Face layouts: shards of images, and the metadata table of an image directory."""

import functools
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vitproof.data import disk_cache
from vitproof.data.decoding import UnreadableImageError
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.data.sources.shards import Shard, ShardFormat, build_shard_index, hash_scalars, load_shard_index
from vitproof.data.sources.table import Table, create_record_table
from vitproof.data.sources.unpacking import unpack_shard
from vitproof.errors import InputError, format_truncated_list
from vitproof.label_map import resolve_class_list
from vitproof.seeding import derive_seed

# In descending order of priority.
_IMAGE_COLUMN_NAMES = ("image", "img")
_LABEL_COLUMN_NAMES = ("label", "labels", "fine_label", "class", "category")


def has_image_column(path: Path) -> bool:
    """Return whether the Parquet file `path` has a column of bytes. Raise InputError if it is unreadable."""
    return bool(_find_image_columns(_open_parquet(path).schema_arrow))


def parse_parquet_table(path: Path) -> Table:
    """Return the table of image paths in `path`. Raise InputError if it is unreadable or has no such column."""
    return create_record_table(path, _iterate_records, "row")


def _iterate_records(path: Path) -> Iterator[tuple[int, dict[str, object]]]:
    names = _open_parquet(path).schema_arrow.names
    for row, values in enumerate(zip(*(_read_column(path, name) for name in names), strict=True)):
        yield row, dict(zip(names, values, strict=True))


def _has_labels(path: Path) -> bool:
    return any(_read_labels(path))


def _load_shard(path: Path) -> Shard:
    signature = disk_cache.get_file_signature(path)
    index = load_shard_index("parquet", path, signature, _build_index)
    # Reading one row of a Parquet file decompresses its entire row group, so random access requires an unpacked copy.
    reader: Callable[[int], bytes] = unpack_shard(path, signature, functools.partial(_iterate_images, path))
    if "file_paths" in index:
        # Relative paths start at the shard's directory, or at the repository root above data/.
        directories = (path.parent, path.resolve().parent.parent)
        file_paths = index["file_paths"].tobytes()
        reader = _LinkedFileReader(reader, PackedNames.from_buffer(file_paths), directories)
        for directory in directories:
            signatures = disk_cache.get_file_signatures(os.fsencode(directory), filter(None, file_paths.split(b"\0")))
            signature = derive_seed(signature, zlib.crc32(signatures.tobytes()))
    return Shard.from_index(signature, index, reader, functools.partial(_hash_column, path))


def _build_index(path: Path) -> disk_cache.Arrays:
    label_names = _read_labels(path)
    if not all(label_names):
        raise InputError(f"{path}, row {label_names.index('')}: the label is missing or not among the class names.")
    file = _open_parquet(path)
    label_column = _find_label_column(file.schema_arrow, path)
    column_names = [field.name for field in file.schema_arrow if field.name != label_column and _is_scalar(field.type)]
    index = build_shard_index(path, map(str, range(len(label_names))), label_names, column_names)
    if _may_lack_image_bytes(file) and any(file_paths := [file_path for _, file_path in _iterate_image_cells(path)]):
        index["file_paths"] = disk_cache.to_byte_array(pack_names(file_paths))
    return index


def _may_lack_image_bytes(file: pq.ParquetFile) -> bool:
    """Return False if the statistics of `file` show, without reading the images, that every cell has bytes."""
    row_groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = (row_group.column(index) for row_group in row_groups for index in range(row_group.num_columns))
    statistics = (chunk.statistics for chunk in chunks if chunk.path_in_schema.endswith(".bytes"))
    return any(entry is None or entry.null_count != 0 for entry in statistics)


def _iterate_images(path: Path) -> Iterator[bytes]:
    return (content for content, _ in _iterate_image_cells(path))


def _iterate_image_cells(path: Path) -> Iterator[tuple[bytes, str]]:
    """Yield the encoded image of each row and "", or b"" and the path of the file that the row refers to."""
    file = _open_parquet(path)
    column = _select_column(_find_image_columns(file.schema_arrow), _IMAGE_COLUMN_NAMES, path)
    try:
        for batch in file.iter_batches(16, columns=[column], use_threads=False):
            for value in batch.column(0).to_pylist():
                cell = value if isinstance(value, dict) else {"bytes": value}
                yield (cell["bytes"], "") if cell["bytes"] else (b"", str(cell.get("path") or "").replace("\0", ""))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is corrupt: {error}") from None


@dataclass(frozen=True, eq=False)
class _LinkedFileReader:
    """Reads a row from its entry of `file_paths`, relative to one of `directories`, or else with `read_embedded`."""

    read_embedded: Callable[[int], bytes]
    file_paths: PackedNames
    directories: tuple[Path, ...]

    def __call__(self, row: int) -> bytes:
        if not (file_path := os.fsdecode(self.file_paths[row])):
            return self.read_embedded(row)
        for directory in self.directories:
            if (directory / file_path).is_file():
                return (directory / file_path).read_bytes()
        raise UnreadableImageError(f"refers to the file {self.directories[0] / file_path}, which does not exist")


def _open_parquet(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _find_image_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _is_scalar(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type):
        return _is_scalar(data_type.value_type)
    is_text = data_type in (pa.string(), pa.large_string(), pa.string_view(), pa.uuid())
    return bool(is_text or pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type))


def _get_class_lists(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each Hugging Face `ClassLabel` column."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {name: feature["names"] for name, feature in features.items() if "names" in feature}


def _find_label_column(schema: pa.Schema, path: Path) -> str:
    class_lists = _get_class_lists(schema)
    candidates = [name for name in schema.names if name in _LABEL_COLUMN_NAMES or name in class_lists]
    column = _select_column(candidates, _LABEL_COLUMN_NAMES, path)
    if pa.types.is_nested(schema.field(column).type):
        raise InputError(f"{path}: column '{column}' has several labels per image, but exactly one is required.")
    return column


def _read_labels(path: Path) -> list[str]:
    """Return the class name of each row, or "" for an unlabeled row."""
    values = _read_column(path, _find_label_column(_open_parquet(path).schema_arrow, path))
    return ["" if value in (None, -1) else str(value) for value in values]


def _hash_column(path: Path, column: str) -> np.ndarray:
    return hash_scalars(_read_column(path, column))


def _read_column(path: Path, column: str) -> list[object]:
    """Return the values of `column`. The indices of a `ClassLabel` are replaced by class names, or None if invalid."""
    file = _open_parquet(path)
    try:
        array = file.read([column]).column(0)
        values: list[object] = (array.cast(pa.string()) if pa.types.is_temporal(array.type) else array).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is corrupt: {error}") from None
    if (class_list := _get_class_lists(file.schema_arrow).get(column)) is None:
        return values
    class_name_by_index: dict[object, str] = dict(enumerate(resolve_class_list(tuple(map(str, class_list)))))
    return [class_name_by_index.get(value) for value in values]


def _select_column(candidates: list[str], preferred_names: tuple[str, ...], path: Path) -> str:
    """Return the first of `preferred_names` that is among `candidates`, or else the only candidate."""
    matches = [name for name in preferred_names if name in candidates][:1] or candidates
    if len(matches) != 1:
        raise InputError(
            f"{path} requires one {preferred_names[0]} column, named '{preferred_names[0]}'. "
            f"Candidates: {format_truncated_list(candidates) or 'none'}."
        )
    return matches[0]


PARQUET_FORMAT = ShardFormat(_has_labels, _load_shard)
