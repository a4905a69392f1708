"""Tables that are found in a directory, and their combination with its class directories."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vitproof.data.image_set import ImageSet, Splits, encode_labels
from vitproof.data.sources.directory import (
    contains_images,
    find_images,
    list_files,
    list_subdirectories,
    read_class_directories,
)
from vitproof.data.sources.metadata_columns import attach_columns
from vitproof.data.sources.split_names import parse_split_name
from vitproof.data.sources.table import ROBOFLOW_TABLE_NAME
from vitproof.data.sources.table_index import inspect_table, open_table
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", ROBOFLOW_TABLE_NAME)
# A directory with more tables than this has one file per image, such as annotations.
_MAX_TABLE_COUNT = 20


def find_metadata_table(directory: Path) -> Path | None:
    """Return the Hugging Face or Roboflow table of `directory`. Raise InputError if there are several."""
    paths = [directory / name for name in _METADATA_NAMES if (directory / name).is_file()]
    if len(paths) > 1:
        raise InputError(f"{directory} has both {paths[0].name} and {paths[1].name}. Remove one, or pass one directly.")
    return next((path for path in (*paths, directory / "metadata.parquet") if path.is_file()), None)


def find_label_tables(directory: Path) -> list[Path]:
    """Return the tables in `directory` that have paths and labels, except a competition's sample submission."""
    names = [name for name in list_files(directory) if name.lower().endswith((".csv", ".tsv", ".json", ".jsonl"))]
    names = [name for name in names if "submission" not in name.lower()] if len(names) <= _MAX_TABLE_COUNT else []
    return [directory / name for name in names if has_labels(directory / name)]


def has_labels(table_path: Path) -> bool:
    """Return whether `table_path` is a table with a path column and label columns."""
    return bool((description := inspect_table(table_path)) and description[1].label_columns)


def lists_directory(table_path: Path, directory: Path) -> bool:
    """Return whether the table `table_path` lists an image below `directory`."""
    return any(_has_prefix(read_whole_table(table_path), f"{directory.relative_to(table_path.parent).as_posix()}/"))


def has_class_directories(directory: Path) -> bool:
    """Return whether at least two subdirectories of `directory` contain images."""
    return len(list(itertools.islice(filter(contains_images, list_subdirectories(directory)), 2))) == 2


def open_label_tables(paths: list[Path]) -> Splits:
    """Return the splits of one table, or one split for each of several tables that are named after splits.

    Raises:
        InputError: If the file names do not assign each of several tables to a different split.
    """
    if len(paths) == 1:
        return open_table(paths[0])
    path_by_split = {split: path for path in paths if (split := parse_split_name(path.stem)[0])}
    if len(path_by_split) < len(paths):
        names = format_truncated_list(path.name for path in paths)
        raise InputError(f"{paths[0].parent} has several tables of labels: {names}. Pass the one to use.")
    label_headers = {split: _get_label_headers(path) for split, path in path_by_split.items()}
    # The test.csv of a competition has no label column, but may have another column that resembles one.
    if label_headers.get("test") and "train" in label_headers and label_headers["test"] != label_headers["train"]:
        logger.warning(f"Ignoring {path_by_split.pop('test')}: it lacks the label column of {path_by_split['train']}.")
    return {split: functools.partial(read_whole_table, path) for split, path in path_by_split.items()}


def read_whole_table(path: Path) -> ImageSet:
    """Index every row of the table `path`, regardless of any split column."""
    return open_table(path, read_splits=False)["all"]()


def open_described_directory(root: Path, table_path: Path) -> Splits:
    """Return the splits of `root`, which has no split directories, as its metadata table `table_path` assigns them."""
    read_all = functools.partial(read_described_directory, root, table_path)
    has_classes, description = has_class_directories(root), inspect_table(table_path)
    if has_classes and description is None:
        return {"all": read_all}
    read_labels = _provides_labels(table_path, has_classes)
    splits = open_table(table_path, read_labels)
    if "all" in splits:
        return {"all": read_all}
    if read_labels:
        return splits

    def read_split(split: str) -> ImageSet:
        images, listed = read_all(), splits[split]()
        names = {listed.get_name(index).removeprefix("./") for index in range(len(listed))}
        rows = np.flatnonzero([images.get_name(index) in names for index in range(len(images))])
        logger.info(f"{table_path} assigns {len(rows):,} of the {len(images):,} images to the {split} split.")
        return select_rows(images, rows, f"{root} ({split})")

    return {split: functools.partial(read_split, split) for split in splits}


def read_described_directory(directory: Path, table_path: Path) -> ImageSet:
    """Index `directory`, whose images are listed in `table_path`, a table in `directory` or in an ancestor.

    The table provides the metadata columns. It also provides the labels, unless class directories already
    partition the images in the same way, or the table has no column that is named as labels.
    """
    has_classes, description = has_class_directories(directory), inspect_table(table_path)
    if has_classes and description is None:
        logger.warning(f"Ignoring {table_path}: it is not a readable table of images. Pass it directly for the cause.")
        return read_class_directories(directory)
    read_labels = _provides_labels(table_path, has_classes)
    listed = open_table(table_path, read_labels, read_splits=False)["all"]()
    prefix = "".join(f"{part}/" for part in directory.relative_to(table_path.parent).parts)
    names = (listed.get_name(row).removeprefix("./") for row in range(len(listed)))
    row_by_name = {name.removeprefix(prefix): row for row, name in enumerate(names) if name.startswith(prefix)}

    if has_classes:
        images = read_class_directories(directory)
        table_rows = np.array([row_by_name.get(images.get_name(index), -1) for index in range(len(images))])
        is_listed = table_rows >= 0
        if not read_labels or _is_same_partition(images.labels[is_listed], listed.labels[table_rows[is_listed]]):
            load_column = functools.partial(_load_joined_column, listed.metadata_columns, table_rows)
            return attach_columns(images, {n: functools.partial(load_column, n) for n in listed.metadata_columns})
    if prefix:
        listed = select_rows(listed, np.flatnonzero(_has_prefix(listed, prefix)), f"{table_path} ({prefix[:-1]})")
    if unlisted_names := [name for name in find_images(directory) if name not in row_by_name]:
        examples = format_truncated_list(unlisted_names, 3)
        logger.warning(f"Ignoring {len(unlisted_names):,} image(s) that {table_path} does not list: {examples}.")
    return listed


def _provides_labels(table_path: Path, has_classes: bool) -> bool:
    """Return whether to read labels from `table_path`. Class directories take precedence over an inferred column."""
    return not has_classes or bool((description := inspect_table(table_path)) and description[1].is_label_declared)


def _get_label_headers(path: Path) -> list[str]:
    header, layout = inspect_table(path) or ([], None)
    if layout is None or layout.is_label_declared:
        return []
    return ["one-hot"] if len(layout.label_columns) > 1 else [header[layout.label_columns[0]]]


def _has_prefix(images: ImageSet, prefix: str) -> list[bool]:
    return [images.get_name(index).removeprefix("./").startswith(prefix) for index in range(len(images))]


def select_rows(images: ImageSet, rows: np.ndarray, origin: str) -> ImageSet:
    """Return the subset of `images` at `rows`, with only the classes that occur in it."""
    if not len(rows):
        raise InputError(f"Found no images in {origin}.")
    class_names, labels = encode_labels((images.class_names[label] for label in images.labels[rows]), origin)
    return dataclasses.replace(images.select(rows), origin=origin, class_names=class_names, labels=labels)


def _is_same_partition(labels: np.ndarray, other_labels: np.ndarray) -> bool:
    """Return whether the two (N,) arrays are equal up to a renumbering of the classes."""
    pair_count = len(set(zip(labels.tolist(), other_labels.tolist(), strict=True)))
    return pair_count == len(np.unique(labels)) == len(np.unique(other_labels))


def _load_joined_column(columns: Mapping[str, np.ndarray], table_rows: np.ndarray, name: str) -> np.ndarray:
    """Return the column `name` at `table_rows`, and 0 where the row is -1."""
    return np.where(table_rows >= 0, columns[name][table_rows], np.uint64(0))
