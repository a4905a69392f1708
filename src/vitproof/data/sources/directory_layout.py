"""Detection of what the subdirectories of a dataset are: splits, classes, or storage for the images of a table."""

import functools
import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from vitproof.data.image_set import SPLIT_BY_ALIAS, ImageSet, Splits
from vitproof.data.sources.directory import (
    contains_images,
    find_images,
    list_files,
    list_subdirectories,
    read_class_directories,
)
from vitproof.data.sources.directory_tables import (
    find_label_tables,
    find_metadata_table,
    has_class_directories,
    has_labels,
    lists_directory,
    open_described_directory,
    open_label_tables,
    read_described_directory,
    read_whole_table,
)
from vitproof.data.sources.nested_layout import open_class_directories
from vitproof.data.sources.split_names import parse_split_name, parse_unqualified_split
from vitproof.data.sources.table import has_image_suffix
from vitproof.data.sources.table_index import inspect_table, open_table
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

# With this many other directories of images, a directory named "train" is one class among them.
_MIN_SIBLING_CLASSES = 5
_IMAGE_DIRECTORY_NAMES = ("images", "imgs")
_STORAGE_STEM = re.compile(r"(?<![a-z])(images?|imgs?|part|batch|chunk|shard|fold|folder)[ _-]*$")


def open_image_directory(root: Path) -> Splits:
    """Return the splits of `root`, or one split "all" if it has none.

    Raises:
        InputError: If the images have no labels, or if the layout is ambiguous.
    """
    subdirectories = list_subdirectories(root)
    if split_by_directory := _find_split_directories(root, subdirectories):
        return _open_split_directories(root, subdirectories, split_by_directory)
    if table_path := find_metadata_table(root):
        return open_described_directory(root, table_path)
    table_paths = find_label_tables(root)
    image_directories = list(itertools.islice(filter(contains_images, subdirectories), 2))
    if table_paths and (len(image_directories) < 2 or _are_storage_directories(subdirectories)):
        return open_label_tables(table_paths)
    if len(image_directories) == 1 and _is_dataset_root(image_directories[0]):
        _log_ignored_images(root)
        return open_image_directory(image_directories[0])
    _log_unused_tables(root, table_paths)
    return open_class_directories(root, subdirectories)


def _are_storage_directories(directories: list[Path]) -> bool:
    """Return whether the names of `directories` denote no classes: "images" and "masks", or "part_1" and "part_2"."""
    names = [directory.name.lower() for directory in directories if contains_images(directory)]
    stems = {re.sub(r"\d+", "", name) for name in names}
    return bool(set(names) & set(_IMAGE_DIRECTORY_NAMES) or (len(stems) == 1 and _STORAGE_STEM.search(stems.pop())))


def _is_dataset_root(directory: Path) -> bool:
    """Return whether `directory`, the only directory of images in its parent, is a dataset instead of a class."""
    subdirectories = list_subdirectories(directory)
    if _find_split_directories(directory, subdirectories) or find_label_tables(directory):
        return True
    is_wrapper = len(subdirectories) == 1 and not any(map(has_image_suffix, list_files(directory)))
    return is_wrapper and not subdirectories[0].is_symlink() and _is_dataset_root(subdirectories[0])


def _find_split_directories(root: Path, subdirectories: list[Path]) -> dict[Path, str]:
    """Return the split of each of `subdirectories` that is one. Raise InputError if one could also be a class."""
    parsed_names = {
        directory: parsed_name
        for directory in subdirectories
        if (parsed_name := parse_split_name(directory.name))[0] and contains_images(directory)
    }
    exact_splits = {
        directory: SPLIT_BY_ALIAS[directory.name.lower()]
        for directory in subdirectories
        if directory.name.lower() in SPLIT_BY_ALIAS
        and (list_subdirectories(directory) or find_metadata_table(directory))
    }
    if len(exact_splits) > 1:
        return exact_splits | _find_missing_split(list(parsed_names), exact_splits)

    # "seg_train" is a split beside "seg_test", or beside a split with the same classes. "bullet train" is a class.
    class_names = {directory: _list_class_names(directory) for directory in parsed_names}
    split_by_directory = {
        directory: split
        for directory, (split, qualifier) in parsed_names.items()
        if split
        and (
            not qualifier
            or (len(subdirectories) == 1 and len(class_names[directory]) > 1)
            or any(
                other_split != split and (other_qualifier == qualifier or class_names[other] & class_names[directory])
                for other, (other_split, other_qualifier) in parsed_names.items()
            )
        )
    }
    if not split_by_directory:
        return exact_splits if len(subdirectories) == 1 else {}
    other_directories = (directory for directory in subdirectories if directory not in split_by_directory)
    siblings = list(itertools.islice(filter(contains_images, other_directories), _MIN_SIBLING_CLASSES))
    nested = [directory for directory in split_by_directory if _has_mostly_subdirectories(directory)]
    has_several_splits = len(set(split_by_directory.values())) > 1

    if any(find_metadata_table(_descend(directory)) for directory in split_by_directory):
        return split_by_directory
    if not siblings:
        is_split = has_several_splits or any(class_names.values()) or find_label_tables(root)
        return split_by_directory if is_split else {}
    has_few_siblings = len(siblings) < _MIN_SIBLING_CLASSES or _has_most_images(nested, subdirectories)
    if has_few_siblings and (nested or has_several_splits):
        has_tables = any(map(find_label_tables, (root, *split_by_directory)))
        # Flat directories named exactly "train" and "test" may be classes. "train_images" and "test_images" are not.
        could_be_classes = not nested and all(path.name.lower() in SPLIT_BY_ALIAS for path in split_by_directory)
        if has_tables or (has_several_splits and not could_be_classes):
            return split_by_directory
    if has_few_siblings and nested:
        sibling_names = list(map(_list_class_names, siblings))
        # Several siblings that each have their own subdirectories are classes with one directory per video or subject.
        if len(siblings) == 1 or any(len(names) < 2 or names & class_names[nested[0]] for names in sibling_names):
            raise InputError(
                f"{nested[0]} could be a split, or a class like {format_truncated_list(s.name for s in siblings)}. "
                "If it is a split, pass it directly. If it is a class, list the images in a CSV file."
            )
    if has_several_splits or nested:
        names = format_truncated_list(directory.name for directory in split_by_directory)
        logger.warning(f"Reading {names} in {root} as classes, like {siblings[0].name}, not as splits.")
    return {}


def _find_missing_split(directories: list[Path], exact_splits: dict[Path, str]) -> dict[Path, str]:
    """Return the split of the only one of `directories`, such as "dev", that has the split that `exact_splits` lack."""
    candidates = {
        directory: split
        for directory in directories
        if (split := parse_unqualified_split(directory.name)) and split not in exact_splits.values()
        if any(_list_class_names(directory) & _list_class_names(other) for other in exact_splits)
    }
    return candidates if len(candidates) == 1 else {}


def _has_most_images(directories: list[Path], all_directories: list[Path]) -> bool:
    """Return whether `directories` contain at least as many images as the rest of `all_directories`."""
    image_count = sum(1 for directory in directories for _ in find_images(directory))
    other_images = (name for other in all_directories if other not in directories for name in find_images(other))
    return next(itertools.islice(other_images, image_count, None), None) is None


def _open_split_directories(root: Path, subdirectories: list[Path], split_by_directory: dict[Path, str]) -> Splits:
    splits: Splits = {}
    used_directories = set()
    for directory, split in split_by_directory.items():
        if (
            sum(
                name.lower() in SPLIT_BY_ALIAS and has_class_directories(_descend(directory) / name)
                for name in _list_class_names(directory)
            )
            > 1
        ):
            if len(subdirectories) == 1:
                return open_image_directory(_descend(directory))
            raise InputError(f"The split directory {directory} has split directories of its own. Pass it directly.")
        if read_split := _create_split_reader(root, _descend(directory)):
            if split in splits:
                raise InputError(f"{root} has two directories for the {split} split. Remove one, or pass one directly.")
            splits[split] = read_split
            used_directories.add(directory)

    if "train" not in splits and (table_paths := find_label_tables(root)):
        if not splits:
            return (
                open_described_directory(root, path)
                if (path := find_metadata_table(root))
                else open_label_tables(table_paths)
            )
        if len(train_paths := [path for path in table_paths if parse_split_name(path.stem)[0] == "train"]) == 1:
            return {"train": functools.partial(read_whole_table, train_paths[0])} | splits
    if not splits:
        names = format_truncated_list(directory.name for directory in split_by_directory)
        raise InputError(
            f"The images in the split directories of {root} ({names}) have no labels. "
            "Move them to one directory per class within each split, or list them in a CSV file."
        )
    if not find_metadata_table(root):
        _log_unused_tables(root, find_label_tables(root))
    for directory in subdirectories:
        if directory not in used_directories:
            logger.warning(f"Ignoring {directory}: it is not a split directory that contains class directories.")
    _log_ignored_images(root)
    return splits


def _create_split_reader(root: Path, directory: Path) -> Callable[[], ImageSet] | None:
    """Return the function that indexes the split `directory` of `root`, or None if its images have no labels."""
    has_subdirectories = bool(list_subdirectories(directory))
    table_path = next(
        (
            path
            for parent in (directory, *directory.parents)
            if parent.is_relative_to(root)
            if (path := find_metadata_table(parent))
        ),
        None,
    )
    if table_path is None and not has_class_directories(directory) and (paths := find_label_tables(directory)):
        return functools.partial(read_described_directory, directory, paths[0]) if len(paths) == 1 else None
    if table_path and table_path.parent == root and not has_class_directories(directory):
        if has_labels(table_path) and set(open_table(table_path)) != {"all"}:
            return None  # The table's own split column takes precedence.
        if not (has_labels(table_path) and lists_directory(table_path, directory)):
            table_path = None
    if table_path and (has_class_directories(directory) or has_labels(table_path) or not inspect_table(table_path)):
        return functools.partial(read_described_directory, directory, table_path)
    return functools.partial(read_class_directories, directory) if has_subdirectories else None


def _descend(directory: Path) -> Path:
    """Skip the levels that repeat the split's name or are named "images", as in seg_train/seg_train/<class>."""
    while len(children := list_subdirectories(directory)) == 1 and not directory.samefile(children[0]):
        child, split = children[0], parse_split_name(directory.name)[0]
        is_repeated = child.name == directory.name or (split and parse_split_name(child.name) == (split, ""))
        if not (is_repeated or child.name.lower() in _IMAGE_DIRECTORY_NAMES) or find_label_tables(directory):
            break
        directory = child
    return directory


def _list_class_names(directory: Path) -> set[str]:
    return {subdirectory.name for subdirectory in list_subdirectories(_descend(directory))}


def _has_mostly_subdirectories(directory: Path) -> bool:
    """Return whether `directory` has several subdirectories, and more of them than images of its own."""
    return len(_list_class_names(directory)) > max(1, sum(map(has_image_suffix, list_files(_descend(directory)))))


def _log_unused_tables(root: Path, table_paths: list[Path]) -> None:
    if table_paths:
        names = format_truncated_list(path.name for path in table_paths)
        logger.warning(f"Ignoring {names} in {root}, which has class directories. To use a table, pass it directly.")


def _log_ignored_images(root: Path) -> None:
    if image_count := sum(map(has_image_suffix, list_files(root))):
        logger.warning(f"Ignoring {image_count} image(s) in {root} that are not in a class directory.")
