"""Stratified splits that keep groups of related images together, and stratified subsets."""

import dataclasses

import numpy as np

from vitproof.data.image_set import ImageSet
from vitproof.errors import InputError
from vitproof.seeding import derive_seed


def require_two_classes(train: ImageSet) -> None:
    """Raise InputError if all images of `train` have the same class."""
    if len(present_labels := np.flatnonzero(np.bincount(train.labels))) == 1:
        class_name = train.class_names[present_labels[0]]
        raise InputError(f"{train.origin} has one class, '{class_name}'. A classifier requires at least two.")


def select_held_out_images(
    images: ImageSet, val_fraction: float | None, seed: int, is_ineligible: np.ndarray | None = None
) -> np.ndarray:
    """Return the (N,) mask of the grouped `images` to hold out: whole groups, and about `val_fraction` of each class.

    Every class keeps a training image, and every class with two groups gets a validation image if the groups allow it.

    Args:
        images: The set to split, with `group_ids`.
        val_fraction: Fraction of each class to hold out. None selects 0.2 for up to 2,500 images, decreasing to 0.05
            from 10,000 images.
        seed: Seed of the assignment, which depends on the images' content and not on their order.
        is_ineligible: (N,) mask of the images whose groups must not be held out.

    Raises:
        InputError: If no group can be held out.
    """
    if val_fraction is None:
        val_fraction = min(0.2, max(500 / len(images), 0.05))
    _, group_indices = np.unique(images.group_ids, return_inverse=True)
    group_labels, group_sizes = _describe_groups(images, group_indices)
    class_sizes = np.bincount(group_labels, group_sizes)
    is_eligible = group_sizes <= class_sizes[group_labels] / 2
    if is_ineligible is not None:
        is_eligible[group_indices[is_ineligible]] = False

    # In a random order, a class holds out each eligible group whose midpoint is within its quota, and at least one.
    order = np.lexsort((_sample_group_priorities(images, group_indices, seed), group_labels))
    order = order[is_eligible[order]]
    sizes, labels = group_sizes[order], group_labels[order]
    offsets = np.cumsum(sizes) - sizes
    offsets -= offsets[np.searchsorted(labels, labels)]
    is_selected = (offsets == 0) | (offsets + sizes / 2 <= np.round(class_sizes * val_fraction)[labels])
    is_selected &= offsets + sizes < class_sizes[labels]
    is_held_out = np.isin(group_indices, order[is_selected])

    # A group can span classes, so the selection may have taken every image of a class.
    for label in np.setdiff1d(images.labels, images.labels[~is_held_out]):
        if is_held_out[images.labels == label].all():
            is_held_out[group_indices == group_indices[images.labels == label].min()] = False
    if not is_held_out.any():
        if is_ineligible is not None and is_ineligible.any():
            reason = "the initial model was trained on its images, or on related ones"
        elif images.group_count == len(np.unique(images.content_hashes)):
            reason = "it has one distinct image per class"
        else:
            reason = f"no class has two groups, by {images.group_source}"
        raise InputError(f"No image of {images.origin} can be held out, because {reason}. Pass --val.")
    return is_held_out


def split_images(images: ImageSet, is_held_out: np.ndarray) -> tuple[ImageSet, ImageSet]:
    """Return the training and validation parts of `images`, given the (N,) mask `is_held_out`."""
    val = dataclasses.replace(images.select(is_held_out), origin=f"{images.origin} (held out)", skipped_images=())
    return images.select(~is_held_out), val


def subsample_stratified(images: ImageSet, limit: int | None) -> ImageSet:
    """Return a deterministic subset of at most `limit` images that preserves the class proportions of `images`."""
    if limit is None or limit >= len(images):
        return images
    class_counts = np.bincount(images.labels)
    offsets = np.random.default_rng(derive_seed("limit")).random(len(class_counts))
    quantiles = (_sample_within_class_ranks(images.labels) + offsets[images.labels]) / class_counts[images.labels]
    return images.select(np.sort(np.argsort(quantiles, kind="stable")[:limit]))


def _sample_group_priorities(images: ImageSet, group_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return a uniform random value for each group: that of its image with the smallest content hash.

    Merging two groups thus changes no other group's value, and splits with and without groups mostly coincide.
    """
    unique_hashes, hash_indices = np.unique(images.content_hashes, return_inverse=True)
    values = np.random.default_rng(derive_seed("split", seed)).random(len(unique_hashes))
    min_hash_indices = np.full(group_indices.max() + 1, len(unique_hashes))
    np.minimum.at(min_hash_indices, group_indices, hash_indices)
    return values[min_hash_indices]


def _sample_within_class_ranks(labels: np.ndarray) -> np.ndarray:
    """Return the (N,) index of each image in a random permutation of its class."""
    order = np.lexsort((np.random.default_rng(derive_seed("split", 0)).random(len(labels)), labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _describe_groups(images: ImageSet, group_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the most frequent label and the number of distinct images of each group."""
    _, distinct_indices = np.unique(images.content_hashes, return_index=True)
    class_count = len(images.class_names)
    pairs, pair_counts = np.unique(
        group_indices[distinct_indices] * class_count + images.labels[distinct_indices], return_counts=True
    )
    pair_groups, pair_labels = np.divmod(pairs, class_count)
    order = np.lexsort((-pair_counts, pair_groups))
    _, first_rows = np.unique(pair_groups[order], return_index=True)
    return pair_labels[order[first_rows]], np.bincount(pair_groups, pair_counts)
