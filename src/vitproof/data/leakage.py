"""Detection of the images that a model must not be scored on, because it was trained on them or on related images."""

from collections.abc import Sequence

import numpy as np

from vitproof.artifacts.training_images import TrainingImages
from vitproof.data.declared_groups import AUGMENTATION_SOURCE_COLUMN, read_declared_groups
from vitproof.data.grouping import has_inferred_series
from vitproof.data.image_set import ImageSet
from vitproof.data.similarity.perceptual_hash import PERCEPTUAL_HASH_DTYPE, find_copy_components
from vitproof.data.similarity.series_matching import match_series


def describe_training_images(images: ImageSet, exempt_hashes: np.ndarray, related_hashes: np.ndarray) -> TrainingImages:
    """Return the record of a model that is trained on the scanned `images`.

    `exempt_hashes` identify the images that its split held out, and `related_hashes` those in other splits that belong
    to a group of `images`.
    """
    perceptual_hashes = np.ascontiguousarray(images.descriptors["perceptual_hash"]).view(np.uint8)
    # A corrupted copy also stands for its original.
    source_hashes = np.setdiff1d(images.descriptors["source_hash"], images.content_hashes)
    return TrainingImages(
        content_hashes=np.concatenate([images.content_hashes, source_hashes, related_hashes]),
        perceptual_hashes=perceptual_hashes.reshape(len(images), PERCEPTUAL_HASH_DTYPE.itemsize),
        exempt_hashes=exempt_hashes,
        bit_depth=images.bit_depth,
    )


def find_leaked_images(
    image_sets: Sequence[ImageSet], training_images: TrainingImages | None, group: str
) -> list[np.ndarray]:
    """Return for each of the scanned `image_sets` the (N,) mask of the images that must not be scored.

    Those are `training_images`, their corrupted copies and their near-duplicates, and any image in the same group as
    one of these. With the setting `group="none"`, near-duplicates do not count.
    """
    if training_images is None or not image_sets:
        return [np.zeros(len(images), bool) for images in image_sets]
    source_hashes = np.concatenate([images.descriptors["source_hash"] for images in image_sets])
    content_hashes = np.concatenate([images.content_hashes for images in image_sets])
    is_trained = np.isin(source_hashes, training_images.content_hashes)
    is_trained |= np.isin(content_hashes, training_images.content_hashes)
    is_exempt = np.isin(source_hashes, training_images.exempt_hashes) & ~is_trained
    is_leaked = is_trained
    if group != "none" and len(training_images.perceptual_hashes):
        training_hashes = np.ascontiguousarray(training_images.perceptual_hashes).view(PERCEPTUAL_HASH_DTYPE).ravel()
        scored_hashes = [images.descriptors["perceptual_hash"] for images in image_sets]
        components = find_copy_components(np.concatenate([training_hashes, *scored_hashes]))
        is_leaked = is_trained | np.isin(components[len(training_hashes) :], components[: len(training_hashes)])

    boundaries = np.cumsum([len(images) for images in image_sets])[:-1]
    masks = []
    for images, mask, exempt_mask in zip(
        image_sets, np.split(is_leaked, boundaries), np.split(is_exempt, boundaries), strict=True
    ):
        mask = mask & ~exempt_mask
        if len(images.group_ids):
            mask = np.isin(images.group_ids, images.group_ids[mask]) & ~exempt_mask
        masks.append(mask)
    return masks


def find_shared_group_images(images: ImageSet, train: ImageSet, group: str) -> np.ndarray:
    """Return the (N,) mask of the `images` whose declared group, under the setting `group`, also occurs in `train`."""
    declared, train_declared = read_declared_groups(images, group), read_declared_groups(train, group)
    if declared is None or train_declared is None or declared.description != train_declared.description:
        return np.zeros(len(images), bool)
    # An export augments each split separately, so equal file stems in two splits can name different originals.
    if group == "auto" and declared.column == AUGMENTATION_SOURCE_COLUMN:
        return np.zeros(len(images), bool)
    # A column that is not in use for the training set, such as a second name of the class, relates no images.
    if train.group_source is not None and train_declared.description not in train.group_source:
        return np.zeros(len(images), bool)
    return (declared.values != 0) & np.isin(declared.values, train_declared.values)


def match_inferred_series(images: ImageSet, train: ImageSet, group: str) -> np.ndarray:
    """Return for each of the scanned `images` the index of an image of its series in the grouped `train`, or -1.

    Nothing matches unless `train` consists of inferred series, because independent images can also look alike.
    """
    if not has_inferred_series(train, group):
        return np.full(len(images), -1)
    labels_by_name = {name: label for label, name in enumerate(train.class_names)}
    labels = np.array([labels_by_name.get(name, -1) for name in images.class_names])[images.labels]
    order = np.argsort(train.content_hashes)
    thumbnails = images.descriptors["thumbnail"]
    matches = match_series(thumbnails, labels, train.descriptors["thumbnail"][order], train.labels[order])
    return np.where(matches >= 0, order[matches], -1)
