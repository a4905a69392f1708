"""The rows of an audit's outcomes that count, and the group of each."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from vitproof.artifacts.outcomes import Column, get_column
from vitproof.artifacts.scored_images import ScoredImages

WEIGHT_MEASURES = ("effective_rank", "weight_lost")
"""The redundancy measures whose rows are weight matrices, not images."""

_GROUP_COLUMN = "group"


def get_dataset_prefix(name: str) -> str | None:
    """Return the prefix of the dataset of the condition or metric `name`, or None if it has no single dataset."""
    match name.split("/"):
        case ["shift", shift_name, *_]:
            return f"shift/{shift_name}"
        case ["cue_conflict" | "shape_bias", *_]:
            return "cue_conflict"
        case ["redundancy", measure, *_] if measure in WEIGHT_MEASURES:
            return None
        case ["clean" | "patch" | "corruption" | "redundancy", *_]:
            return "clean"
    return None


def select_scored_rows(
    outcomes: Mapping[str, pa.Table], scored_images: Mapping[str, ScoredImages] | None
) -> dict[str, pa.Table]:
    """Keep the rows of `outcomes` that are in `scored_images`, with their group ids, and drop empty conditions.

    If `scored_images` is None, every row is kept, without a group id.
    """
    if scored_images is None:
        return dict(outcomes)
    lookups = {}
    for dataset_prefix, images in scored_images.items():
        if len(images.image_keys):
            sorted_keys, first_indices = np.unique(images.image_keys, return_index=True)
            lookups[dataset_prefix] = sorted_keys, images.group_ids[first_indices]
    selected = {}
    for condition, table in outcomes.items():
        prefix = get_dataset_prefix(condition)
        if prefix is None:
            selected[condition] = table
        elif prefix in lookups:
            (sorted_keys, group_ids), row_keys = lookups[prefix], get_column(table, Column.IMAGE_KEY)
            indices = np.minimum(np.searchsorted(sorted_keys, row_keys), len(sorted_keys) - 1)
            if (is_scored := sorted_keys[indices] == row_keys).any():
                rows = table if is_scored.all() else table.filter(is_scored)
                selected[condition] = rows.append_column(_GROUP_COLUMN, pa.array(group_ids[indices[is_scored]]))
    return selected


def get_group_ids(*tables: pa.Table) -> np.ndarray | None:
    """Return the group id of each row of `tables`, which `select_scored_rows` returned, or None if they have none."""
    if _GROUP_COLUMN not in tables[0].column_names:
        return None
    return np.concatenate([table[_GROUP_COLUMN].to_numpy() for table in tables])
