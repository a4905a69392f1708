"""The groups that a source declares, in a column or in its paths."""

import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vitproof.data.image_set import ImageSet, hash_column_values
from vitproof.errors import InputError, format_truncated_list

AUGMENTATION_SOURCE_COLUMN = "source_image"
"""Links the augmented copies in an export. It says nothing about how their originals are related."""

# In descending order of priority, with or without the suffix "id".
_USUAL_COLUMN_NAMES = (
    "group",
    "patient",
    "subject",
    "participant",
    "video",
    "track",
    "sequence",
    "clip",
    "burst",
    "session",
    "specimen",
    "lesion",
    "study",
    "slide",
    "sourceimage",
)


class DeclaredGroups(NamedTuple):
    """The (N,) uint64 hash of each image's group, or 0 if it has none, and a `description` of where they come from."""

    values: np.ndarray
    description: str
    column: str | None = None


# Each read loads a column or matches every path, and one set is compared with several others.
_cache: WeakKeyDictionary[ImageSet, dict[str, DeclaredGroups | None]] = WeakKeyDictionary()


def read_declared_groups(images: ImageSet, group: str) -> DeclaredGroups | None:
    """Return the groups of `images` that the setting `group` selects, or None if `images` declare no such groups."""
    groups_by_setting = _cache.setdefault(images, {})
    if group not in groups_by_setting:
        groups_by_setting[group] = _compute_declared_groups(images, group)
    return groups_by_setting[group]


def _compute_declared_groups(images: ImageSet, group: str) -> DeclaredGroups | None:
    if group == "none":
        return None
    columns_by_key = {_normalize_column_name(column): column for column in images.metadata_columns}
    keys = [key for name in _USUAL_COLUMN_NAMES for key in (name, f"{name}id")] if group == "auto" else []
    column = group if group in images.metadata_columns and not keys else None
    if not keys and re.fullmatch(r"[\w .-]+", group):
        keys = [_normalize_column_name(group)]
    column = column or next((columns_by_key[key] for key in keys if key in columns_by_key), None)
    if column is not None:
        return DeclaredGroups(images.metadata_columns[column][images.rows], f"column '{column}'", column)
    if pattern := _compile_pattern(group):
        matches = (pattern.search(images.get_name(index)) for index in range(len(images)))
        values = hash_column_values((match[1] or "") if match else "" for match in matches)
        if values.any():
            return DeclaredGroups(values, f"pattern '{group}'")
    return None


def check_group_setting(images: ImageSet, group: str) -> None:
    """Raise InputError if `group` names a column that `images` lack, or is a pattern that matches none of them."""
    if group in ("auto", "none") or read_declared_groups(images, group):
        return
    if _compile_pattern(group):
        raise InputError(f"group='{group}' matches no path in {images.origin}, such as '{images.get_name(0)}'.")
    columns = format_truncated_list(images.metadata_columns) or "none"
    raise InputError(
        f"group='{group}' is neither a column of {images.origin} (its other columns: {columns}) nor a regular "
        r"expression with a capture, such as '(video\d+)_'."
    )


def _normalize_column_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _compile_pattern(group: str) -> re.Pattern[str] | None:
    try:
        pattern = re.compile(group)
    except re.error:
        return None
    return pattern if pattern.groups else None
