"""Assignment of images to groups of related images, which splits keep together and intervals count as one."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from vitproof.data.declared_groups import AUGMENTATION_SOURCE_COLUMN, DeclaredGroups, read_declared_groups
from vitproof.data.image_set import ImageSet
from vitproof.data.similarity.clustering import cluster_series
from vitproof.data.similarity.perceptual_hash import find_copy_components, label_components
from vitproof.errors import format_truncated_list

logger = logging.getLogger(__name__)

SIMILARITY_SOURCE = "image similarity"
_IDENTITY_SOURCE = "identical content"
# Independent images that look alike, such as sketches or industrial parts, form groups of up to about 2 on average.
_MIN_MEAN_SERIES_LENGTH = 4


def assign_groups(images: ImageSet, group: str, will_be_split: bool = False) -> ImageSet:
    """Return the scanned `images` with `group_ids` and `group_source` set, and log the result.

    Copies of an image are always in one group. Other relations come from the column or pattern that the setting
    `group` selects or, without one, from the images' appearance. With `group="none"`, only identical files are related.
    If the set `will_be_split`, a column that was not named explicitly must allow that.
    """
    if group == "none" or not len(images):
        return dataclasses.replace(images, group_ids=images.content_hashes, group_source=_IDENTITY_SOURCE)
    declared = read_declared_groups(images, group)
    if declared and group == "auto" and will_be_split and not _divides_most_classes(declared, images.labels):
        logger.info(f"Not grouping {images.origin} by {declared.description}: most classes have one value in it.")
        declared = None

    certain_relations = [
        images.descriptors["source_hash"],
        *([_fill_missing_values(declared, images)] if declared else []),
    ]
    copy_relations = [*certain_relations, find_copy_components(images.descriptors["perceptual_hash"])]
    relations, sources = copy_relations, [declared.description] if declared else []
    if declared is None or (group == "auto" and not _is_informative(declared)):
        relations = [*copy_relations, _infer_series(images)]
        sources.append(SIMILARITY_SOURCE)
    components = _divide_collapsed_classes(
        images, *map(_join_relations, (relations, copy_relations, certain_relations))
    )

    # A group's id is its smallest content hash, so it does not depend on the order or the names of the files.
    group_ids = np.full(components.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(group_ids, components, images.content_hashes)
    grouped_images = dataclasses.replace(images, group_ids=group_ids[components], group_source=" and ".join(sources))
    if declared or grouped_images.group_count < len(images):
        logger.info(
            f"Grouped the {len(images):,} images of {images.origin} into {grouped_images.group_count:,} groups, "
            f"by {grouped_images.group_source}."
        )
    return grouped_images


def has_inferred_series(images: ImageSet, group: str) -> bool:
    """Return whether the grouped `images` mostly consist of series that only their appearance reveals."""
    if SIMILARITY_SOURCE not in (images.group_source or ""):
        return False
    declared = read_declared_groups(images, group)
    originals = _fill_missing_values(declared, images) if declared else images.descriptors["source_hash"]
    return len(np.unique(originals)) >= _MIN_MEAN_SERIES_LENGTH * images.group_count


def _divide_collapsed_classes(images: ImageSet, components: np.ndarray, *fallbacks: np.ndarray) -> np.ndarray:
    """Return `components` (N,). A class that has only one takes the first of the finer `fallbacks` that divides it."""
    is_divided = np.zeros(images.labels.max() + 1, bool)
    for fallback in fallbacks:
        is_collapsed = (_count_per_class(components, images.labels) == 1) & (
            _count_per_class(fallback, images.labels) > 1
        )
        components = np.where(is_collapsed[images.labels], components.max() + 1 + fallback, components)
        is_divided |= is_collapsed
    if is_divided.any():
        class_names = format_truncated_list(f"'{images.class_names[label]}'" for label in np.flatnonzero(is_divided))
        logger.warning(
            f"In {images.origin}, all images of {class_names} look like one group, so they are split and counted by "
            "image. If they show one object or scene, scores on them are too high."
        )
    return components


def _infer_series(images: ImageSet) -> np.ndarray:
    _, unique_indices, inverse_indices = np.unique(images.content_hashes, return_index=True, return_inverse=True)
    return cluster_series(images.descriptors["thumbnail"][unique_indices], images.labels[unique_indices])[
        inverse_indices
    ]


def _is_informative(declared: DeclaredGroups) -> bool:
    """Return whether `declared` describes how the original images are related, so that no inference is needed."""
    values = declared.values[declared.values != 0]
    return declared.column != AUGMENTATION_SOURCE_COLUMN and len(np.unique(values)) < len(values)


def _divides_most_classes(declared: DeclaredGroups, labels: np.ndarray) -> bool:
    group_counts = _count_per_class(declared.values, labels)
    return bool(np.median(group_counts[group_counts > 0]) > 1)


def _fill_missing_values(declared: DeclaredGroups, images: ImageSet) -> np.ndarray:
    return np.where(declared.values == 0, images.content_hashes, declared.values)


def _join_relations(relations: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (N,) components in which two images are linked if they have the same value in any of `relations`."""
    edges = []
    for values in relations:
        _, first_indices, inverse_indices = np.unique(values, return_index=True, return_inverse=True)
        edges.append(np.stack([np.arange(len(values)), first_indices[inverse_indices]]))
    return label_components(len(relations[0]), np.concatenate(edges, axis=1))


def _count_per_class(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the number of distinct `values` (N,) in each class of `labels` (N,)."""
    value_indices = np.unique(values, return_inverse=True)[1]
    return np.bincount(np.unique(labels * len(values) + value_indices) // len(values))
