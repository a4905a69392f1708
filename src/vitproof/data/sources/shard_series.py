"""What the file names of shards state: their split, the series that they belong to, and its length."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from vitproof.data.image_set import SPLIT_BY_ALIAS
from vitproof.data.sources.split_names import SPLIT_BY_WORD, parse_path_split
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_COUNTED_SHARD_PATTERN = re.compile(r"(.*?)(\d+)(-of-(\d{1,6}))(?!\d)")


def group_by_split(root: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Return `paths` by the last split name in each path below `root`, and under "all" if it has none.

    Other words, such as "dev" and "eval", name only the splits that are missing beside a split with an exact name.
    """
    split_by_path = {path: _parse_exact_split(path.relative_to(root)) for path in paths}
    exact_splits = set(split_by_path.values()) - {"all"}
    paths_by_split = defaultdict(list)
    for path, split in split_by_path.items():
        inferred_split = parse_path_split(path.relative_to(root).as_posix()) if split == "all" else None
        is_missing = exact_splits and inferred_split not in exact_splits
        paths_by_split[inferred_split if inferred_split and is_missing else split].append(path)
    return paths_by_split


def _parse_exact_split(relative_path: Path) -> str:
    words = re.findall("[a-z]+", str(relative_path).lower())
    return next((SPLIT_BY_ALIAS[word] for word in reversed(words) if word in SPLIT_BY_ALIAS), "all")


def select_series(paths: list[Path], split: str) -> list[Path]:
    """Return the shards of one evaluation set: the only series in `paths`, or the one that has just the split's name.

    Raises:
        InputError: If `paths` has several series, such as id_test-* and ood_test-*, and none takes precedence.
    """
    paths_by_series = defaultdict(list)
    for path in paths:
        paths_by_series[_parse_series(path)].append(path)
    if len(paths_by_series) == 1:
        return paths
    plain_names = [name for name in paths_by_series if name in SPLIT_BY_WORD]
    if len(plain_names) != 1:
        raise InputError(
            f"{paths[0].parent} contains several {split} sets "
            f"({format_truncated_list(f'{name}*' for name in paths_by_series)}). "
            "Move all but one into separate directories, which can be passed as --shift NAME=SRC."
        )
    selected_paths = paths_by_series.pop(plain_names[0])
    ignored_names = format_truncated_list(f"{name}*" for name in paths_by_series)
    logger.warning(f"Ignoring {ignored_names} in {paths[0].parent}: the {split} split is {plain_names[0]}.")
    return selected_paths


def require_complete_series(paths: list[Path]) -> None:
    """Raise InputError, naming the missing shards, if `paths` lacks part of a series such as train-00000-of-00004."""
    indices_by_series = defaultdict(set)
    for path in paths:
        if match := _COUNTED_SHARD_PATTERN.match(path.name):
            indices_by_series[path.parent, match[1], match[4]].add(int(match[2]))
    for (directory, prefix, count), indices in indices_by_series.items():
        if len(indices) < int(count):
            first_index = int(int(count) in indices)  # Some series count from 1.
            missing_indices = sorted(set(range(first_index, first_index + int(count))) - indices)
            names = format_truncated_list(f"{prefix}{index:0{len(count)}}-of-{count}" for index in missing_indices)
            raise InputError(
                f"{directory} lacks the shards {names}. Add them, or remove '-of-{count}' from the names of the "
                "others to use an incomplete set."
            )


def _parse_series(path: Path) -> str:
    """Return the name that the shards of one set share: "id_test" for "id_test-00000-of-00004-9f2c.parquet"."""
    stem = path.stem.lower()
    split_words = [word for word in re.finditer("[a-z]+", stem) if word[0] in SPLIT_BY_WORD]
    if match := _COUNTED_SHARD_PATTERN.match(stem):
        return match[1].rstrip("-_.")
    if not split_words:
        return ""
    # Other text after the split name, as in "test-9f2c" and "test-cats", identifies a shard and not a set.
    qualifier = re.match(r"([-_.][a-z]+)+(?=[-_.]\d+$)|(_[a-z]+(?![a-z\d]))*", stem[split_words[-1].end() :])
    return re.sub(r"^[\d_.-]+", "", stem[: split_words[-1].end()]) + (qualifier[0] if qualifier else "")
