"""The cached index of a CSV or JSON table: its image paths, labels, splits and other columns."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from unicodedata import normalize

import numpy as np

from vitproof.data import disk_cache
from vitproof.data.image_set import ImageSet, Splits, encode_labels, hash_column_values
from vitproof.data.packed_names import PackedNames, pack_names
from vitproof.data.sources.csv_file import parse_csv
from vitproof.data.sources.directory import FileReader
from vitproof.data.sources.image_paths import resolve_image_paths
from vitproof.data.sources.json_file import parse_json
from vitproof.data.sources.metadata_columns import attach_columns
from vitproof.data.sources.parquet import parse_parquet_table
from vitproof.data.sources.table import ColumnLayout, Table
from vitproof.data.sources.table_labels import check_cell, check_class_names, create_label_parser
from vitproof.data.sources.table_splits import SplitParser, create_split_parser
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")


def open_table(path: Path, read_labels: bool = True, read_splits: bool = True) -> Splits:
    """Return the splits that the table `path` lists, or one split "all" if it has no split column.

    Args:
        path: A file with one of `TABLE_SUFFIXES`, or a Parquet file of paths.
        read_labels: If False, every image has the class "", and a label column is a metadata column.
        read_splits: If False, the only split is "all", and a split column is a metadata column.

    Raises:
        InputError: If the file is unreadable, malformed or ambiguous. The message names the line or the value.
    """
    signature = disk_cache.get_file_signature(path)
    index = _load_or_compute(path, signature, (read_labels, read_splits), _build_index, read_labels, read_splits)
    summary = json.loads(index["summary"].tobytes())
    for message in summary["messages"]:
        logger.info(f"{path}: {message}")

    def read_split(split: str) -> ImageSet:
        names = resolve_image_paths(path, PackedNames.from_buffer(index[f"{split}_names"].tobytes()), split)
        reader = FileReader(path.parent.absolute(), names, f"{path.parent.resolve() / path.name} ({split})")
        class_names = tuple(summary["class_names"][split])
        images = ImageSet.from_label_indices(str(path), reader, names, class_names, index[f"{split}_labels"])
        load_column = functools.partial(_load_column, path.absolute(), signature, index[f"{split}_rows"])
        return attach_columns(
            images, {name: functools.partial(load_column, column) for name, column in summary["columns"].items()}
        )

    return {split: functools.partial(read_split, split) for split in summary["class_names"]}


def inspect_table(path: Path) -> tuple[list[str], ColumnLayout] | None:
    """Return the header and the layout of `path`, or None if it is not a readable table of images.

    The layout has no label columns if no row has a label.
    """
    signature = disk_cache.get_file_signature(path)
    if description := json.loads(_load_or_compute(path, signature, "layout", _describe_table)["layout"].tobytes()):
        header, (path_column, label_columns, *other_fields) = description
        return header, ColumnLayout(path_column, tuple(label_columns), *other_fields)
    return None


def _load_or_compute(
    path: Path, signature: int, part: object, compute: Callable[..., disk_cache.Arrays], *arguments: object
) -> disk_cache.Arrays:
    return disk_cache.load_or_compute("csv", path, signature, lambda: compute(path, *arguments), part)


def _parse_table(path: Path) -> Table:
    if path.suffix.lower() == ".parquet":
        return parse_parquet_table(path)
    return parse_json(path) if path.suffix.lower() in (".json", ".jsonl") else parse_csv(path)


def _describe_table(path: Path) -> disk_cache.Arrays:
    try:
        table = _parse_table(path)
    except InputError:
        return {"layout": _encode_json(None)}
    layout = table.layout
    with contextlib.suppress(InputError):  # Indexing reports a malformed row.
        if layout.label_columns and not any(_has_label(table, cells) for _, cells in table.iterate_rows()):
            layout = dataclasses.replace(layout, label_columns=(), is_label_declared=False)
    return {"layout": _encode_json([table.header, dataclasses.astuple(layout)])}


def _has_label(table: Table, cells: list[str]) -> bool:
    return any(cells[column] for column in table.layout.label_columns)


def _has_test_labels(table: Table, split_parser: SplitParser) -> bool:
    rows = table.iterate_rows()
    return any(split_parser.parse(number, cells) == "test" and _has_label(table, cells) for number, cells in rows)


def _build_index(path: Path, read_labels: bool, read_splits: bool) -> disk_cache.Arrays:
    """Return the packed names, the labels and the table rows of each split, and a JSON summary."""
    table = _parse_table(path)
    path_column, label_columns = table.layout.path_column, table.layout.label_columns if read_labels else ()
    parse_label = create_label_parser(table) if read_labels else lambda row_number, cells: ""
    split_parser = create_split_parser(table) if read_splits else SplitParser()
    has_test_labels = functools.cache(lambda: _has_test_labels(table, split_parser))
    samples_by_split, withheld_count = defaultdict(list), 0
    for row, (row_number, cells) in enumerate(table.iterate_rows()):
        check_cell(table, row_number, "path", image_path := cells[path_column])
        split = split_parser.parse(row_number, cells)
        if split == "test" and read_labels and not (_has_label(table, cells) or has_test_labels()):
            withheld_count += 1
        else:
            samples_by_split[split].append((image_path.replace("\\", "/"), parse_label(row_number, cells), row))
    if not samples_by_split:
        raise InputError(f"{path} lists no images{' with a label' if withheld_count else ''}.")

    index, class_names_by_split = {}, {}
    for split, samples in samples_by_split.items():
        samples.sort()
        class_names_by_split[split], index[f"{split}_labels"] = encode_labels((sample[1] for sample in samples), path)
        index[f"{split}_names"] = disk_cache.to_byte_array(pack_names((sample[0] for sample in samples), "utf-8"))
        index[f"{split}_rows"] = np.fromiter((sample[2] for sample in samples), np.uint32)
        if read_labels:
            check_class_names(table, class_names_by_split[split])

    def quote_headers(columns: tuple[int, ...]) -> str:
        return format_truncated_list((f"'{table.header[column]}'" for column in columns), 5)

    messages = []
    if label_columns and not table.layout.is_label_declared and table.header[label_columns[0]]:
        messages.append(f"the labels are read from {quote_headers(label_columns)}.")
    if split_parser.columns and table.layout.split_column is None:
        messages.append(f"the splits are read from {quote_headers(split_parser.columns)}.")
    if split_parser.unused_columns:
        headers = quote_headers(split_parser.unused_columns)
        messages.append(f"no splits are read from {headers}. To assign splits, write train, val or test there.")
    if withheld_count:
        messages.append(f"the {withheld_count:,} row(s) of the test split are ignored, because they have no labels.")
    used_columns = {path_column, *label_columns, *split_parser.columns}
    column_by_name: dict[str, int] = {}
    for column, name in enumerate(table.header):
        if name and column not in used_columns:
            column_by_name.setdefault(name, column)
    summary = {"class_names": class_names_by_split, "columns": column_by_name, "messages": messages}
    return index | {"summary": _encode_json(summary)}


def _load_column(path: Path, signature: int, rows: np.ndarray, column: int) -> np.ndarray:
    """Return the hashes of `column` at the table rows `rows`. Only the first lookup of a column reads the table."""
    return _load_or_compute(path, signature, column, _hash_column, signature, column)["hashes"][rows]


def _hash_column(path: Path, signature: int, column: int) -> disk_cache.Arrays:
    hashes = hash_column_values(normalize("NFC", cells[column]) for _, cells in _parse_table(path).iterate_rows())
    if disk_cache.get_file_signature(path) != signature:
        raise InputError(f"{path} changed while it was being read. Run the command again.")
    return {"hashes": hashes}


def _encode_json(value: object) -> np.ndarray:
    return disk_cache.to_byte_array(json.dumps(value).encode())
