"""Directories that look like classes, but whose subdirectories are splits or the actual classes."""

import functools
import logging
from pathlib import Path

import numpy as np

from vitproof.data.image_set import ImageSet, Splits
from vitproof.data.sources.directory import contains_images, list_nested_directories, read_class_directories
from vitproof.data.sources.directory_tables import select_rows
from vitproof.data.sources.split_names import parse_split_name, parse_unqualified_split
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_MAX_SPLIT_COUNT = 3
_MAX_WRAPPER_DEPTH = 4


def open_class_directories(root: Path, directories: list[Path]) -> Splits:
    """Return the splits of `root`, whose `directories` are classes: those of `<class>/<split>/`, or else "all".

    Raises:
        InputError: If one of `directories` is a dataset with splits and classes of its own.
    """
    children_by_directory = {}
    for directory in directories:
        if children := list_nested_directories(directory):
            _check_not_dataset(root, children)
            children_by_directory[directory] = [child.name for child in children]
    other_directories = (directory for directory in directories if directory not in children_by_directory)
    if children_by_directory and not any(map(contains_images, other_directories)):
        splits = {parse_unqualified_split(name) for names in children_by_directory.values() for name in names}
        if len(splits) > 1 and "train" in splits and None not in splits:
            logger.info(f"The splits of {root} are read from the subdirectories of its classes.")
            return {split: functools.partial(_read_split, root, split) for split in sorted(filter(None, splits))}
        _log_possible_classes(root, children_by_directory)
    return {"all": functools.partial(read_class_directories, root)}


def _check_not_dataset(root: Path, children: list[Path]) -> None:
    """Raise InputError if `children`, or the content of a lone one, are splits that have classes in common."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        if len(children) == 1:
            children = list_nested_directories(children[0])
    class_names_by_split = {
        split: {directory.name for directory in list_nested_directories(child)}
        for child in children
        if (split := parse_split_name(child.name)[0])
    }
    train_names = class_names_by_split.pop("train", set())
    if any(len(train_names & names) > 1 for names in class_names_by_split.values()):
        raise InputError(
            f"{children[0].parent} has splits and classes of its own, so it is not a class of {root}. Pass it directly."
        )


def _read_split(root: Path, split: str) -> ImageSet:
    images, parse_split = read_class_directories(root), functools.cache(parse_unqualified_split)
    rows = np.flatnonzero([parse_split(images.get_name(index).split("/")[1]) == split for index in range(len(images))])
    return select_rows(images, rows, f"{root} ({split})")


def _log_possible_classes(root: Path, children_by_directory: dict[Path, list[str]]) -> None:
    """Log the other reading of a few directories with the same subdirectories, such as views within classes."""
    first_directory, names = next(iter(children_by_directory.items()))
    if len(names) < 2 or any(other_names != names for other_names in children_by_directory.values()):
        return
    examples = format_truncated_list(names, 3)
    if len(children_by_directory) == 1:
        logger.warning(
            f"{root} has one class directory. If its subdirectories ({examples}) are the classes, pass "
            f"{first_directory} directly."
        )
    elif len(children_by_directory) <= _MAX_SPLIT_COUNT:
        logger.warning(
            f"Reading {format_truncated_list(path.name for path in children_by_directory)} in {root} as classes, "
            f"although they have the same subdirectories ({examples}). If they are splits, rename them train, val "
            "or test."
        )
