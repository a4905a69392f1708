"""Loading of the training, validation and evaluation splits of a job."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from vitproof.artifacts.resumption import StoredSplit
from vitproof.artifacts.training_images import TrainingImages
from vitproof.config.schema import Recipe
from vitproof.data.declared_groups import check_group_setting, read_declared_groups
from vitproof.data.grouping import assign_groups, has_inferred_series
from vitproof.data.image_set import ImageSet
from vitproof.data.leakage import (
    describe_training_images,
    find_leaked_images,
    find_shared_group_images,
    match_inferred_series,
)
from vitproof.data.scanning import filter_readable_images, scan_image_sets
from vitproof.data.sources import DataSource, open_source
from vitproof.data.splitting import require_two_classes, select_held_out_images, split_images
from vitproof.errors import InputError, format_truncated_list

logger = logging.getLogger(__name__)

_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class TrainingData:
    """The scanned splits of a training job.

    Attributes:
        train: The training split.
        val: The validation split, used for model selection. It has no image related to a training image.
        evaluation: The split on which results are reported: the test split if one was loaded, otherwise the
            source's validation split. An audit excludes its leaks.
        val_fingerprint: Fingerprint of the validation split before its leaks were excluded.
        source_fingerprint: Fingerprint of the set from which the validation split was held out, or None if the source
            or the caller provided that split.
        held_out_hashes: Content hashes of the held-out images. Empty if `source_fingerprint` is None.
        related_hashes: Content hashes of the validation and test images that are in a group of `train`.
        previous_stages: The images on which the initial model was trained, if it records them.
    """

    train: ImageSet
    val: ImageSet
    evaluation: ImageSet
    val_fingerprint: str
    source_fingerprint: str | None
    held_out_hashes: np.ndarray
    related_hashes: np.ndarray
    previous_stages: TrainingImages | None

    def hold_out_selection_set(self, recipe: Recipe, stored_split: StoredSplit | None = None) -> Self:
        """Hold out a new `val` from `train` if `val` is part of `evaluation`, so that selection cannot bias it."""
        if self.evaluation.origin != self.val.origin:
            return self
        stored_hashes = stored_split.val_hashes if stored_split else None
        train, val = _hold_out(self.train, recipe, recipe.split_seed + 1, self.previous_stages, stored_hashes)
        return dataclasses.replace(self, train=train, val=val, val_fingerprint=val.compute_fingerprint())

    def describe_training_images(self) -> TrainingImages:
        """Return the images of every stage on which the trained model must not be scored."""
        images = describe_training_images(self.train, self.held_out_hashes, self.related_hashes)
        return dataclasses.replace(images, source_fingerprint=self.source_fingerprint).merge(self.previous_stages)


def load_training_data(
    data: DataSource,
    val: DataSource | None,
    recipe: Recipe,
    *,
    include_test_split: bool = False,
    needs_selection_set: bool = False,
    previous_stages: TrainingImages | None = None,
    stored_split: StoredSplit | None = None,
) -> TrainingData:
    """Index, scan and group the splits of `data`. Hold out a validation split if neither `data` nor `val` has one.

    Args:
        data: The source of the training split, and of any validation and test splits.
        val: A source that replaces the validation split of `data`.
        recipe: Provides `group`, `val_share`, `split_seed` and `skip_unreadable`.
        include_test_split: Whether to load the test split of `data`, if it has one, as the evaluation split.
        needs_selection_set: Whether the caller will call `hold_out_selection_set`.
        previous_stages: The images on which the initial model was trained. They are not used for validation.
        stored_split: The split of the run that is being resumed, which is reused if its images are present.

    Raises:
        InputError: If a source is invalid, an image is unreadable, the training split has only one class, no image
            is left for validation, or a new run sets `val_share` although nothing is held out.
    """
    splits = open_source(data)
    indexers = {"train": splits.get("train") or splits.get("all"), "val": splits.get("val")}
    if indexers["train"] is None:
        raise InputError(f"{data} has no training split, only {' and '.join(splits)}.")
    if val is not None:
        indexers["val"] = get_validation_split(val)
    if include_test_split:
        indexers["test"] = splits.get("test")
    # `hold_out_selection_set` uses val_share if results are reported on the validation split.
    may_hold_out = indexers["val"] is None or (needs_selection_set and indexers.get("test") is None)
    if recipe.val_share is not None and not may_hold_out and stored_split is None:
        cause = f"{data} has a validation split" if val is None else "--val provides the validation images"
        raise InputError(f"val_share={recipe.val_share:g} has no effect, because {cause}. Remove val_share.")
    unscanned_sets = {split: index_split() for split, index_split in indexers.items() if index_split}
    require_two_classes(unscanned_sets["train"])
    check_group_setting(unscanned_sets["train"], recipe.group)

    scanned_sets = scan_image_sets(list(unscanned_sets.values()), recipe.skip_unreadable)
    bit_depth = _select_bit_depth(scanned_sets, recipe, previous_stages)
    image_sets = {
        split: images.with_min_bit_depth(bit_depth) for split, images in zip(unscanned_sets, scanned_sets, strict=True)
    }
    train, validation, test = image_sets["train"], image_sets.get("val"), image_sets.get("test")
    require_two_classes(train)  # Skipping unreadable images may have emptied a class.
    train = assign_groups(train, recipe.group, will_be_split=True)

    other_splits = [images for split, images in image_sets.items() if split != "train"]
    has_groups = read_declared_groups(train, recipe.group) or has_inferred_series(train, recipe.group)
    if test is None and "test" in splits and has_groups:
        other_splits.append(splits["test"]())
    related_hashes = _find_related_hashes(other_splits, train, recipe.group)
    if validation is None:
        source_fingerprint = train.compute_fingerprint()
        stored_hashes = stored_split.held_out_hashes if stored_split else None
        train, validation = _hold_out(train, recipe, recipe.split_seed, previous_stages, stored_hashes)
        usable_validation, held_out_hashes = validation, validation.content_hashes
    else:
        source_fingerprint, held_out_hashes = None, _NO_HASHES
        training_images = describe_training_images(train, _NO_HASHES, related_hashes).merge(previous_stages)
        usable_validation = _exclude_validation_leaks(validation, training_images, recipe.group)
    return TrainingData(
        train=train,
        val=usable_validation,
        evaluation=validation if test is None else test,
        val_fingerprint=validation.compute_fingerprint(),
        source_fingerprint=source_fingerprint,
        held_out_hashes=held_out_hashes,
        related_hashes=related_hashes,
        previous_stages=previous_stages,
    )


def get_validation_split(val: DataSource) -> Callable[[], ImageSet]:
    """Return the indexing function of the "val" or "all" split of `val`. Raise InputError if it has neither."""
    splits = open_source(val)
    if index_split := splits.get("val") or splits.get("all"):
        return index_split
    raise InputError(f"--val {val} has no validation split. Pass the directory or file of the validation images.")


def _select_bit_depth(scanned_sets: list[ImageSet], recipe: Recipe, previous_stages: TrainingImages | None) -> int:
    """Return the depth of `scanned_sets`, raised to `recipe.bit_depth` or else to the depth of `previous_stages`."""
    measured_depth = max(images.bit_depth or 0 for images in scanned_sets)
    # A run of version 0.2 has no perceptual hashes. Its depth is a constant, which says nothing about its images.
    if recipe.bit_depth or previous_stages is None or not len(previous_stages.perceptual_hashes):
        return max(measured_depth, recipe.bit_depth or 0)
    previous_depth = previous_stages.bit_depth or 0
    if 0 < measured_depth < previous_depth:
        logger.info(
            f"Scaling deep images by {previous_depth} bits, as the initial model's training did. "
            f"If they have {measured_depth} bits, pass --bit-depth {measured_depth}."
        )
    return max(measured_depth, previous_depth)


def _hold_out(
    images: ImageSet,
    recipe: Recipe,
    seed: int,
    previous_stages: TrainingImages | None,
    stored_hashes: np.ndarray | None,
) -> tuple[ImageSet, ImageSet]:
    if stored_hashes is not None and len(stored_hashes) and np.isin(stored_hashes, images.content_hashes).all():
        return split_images(images, np.isin(images.content_hashes, stored_hashes))
    (was_trained_on,) = find_leaked_images([images], previous_stages, recipe.group)
    train, val = split_images(images, select_held_out_images(images, recipe.val_share, seed, was_trained_on))
    if missing_names := [images.class_names[label] for label in np.setdiff1d(images.labels, val.labels)]:
        logger.warning(
            f"{len(missing_names):,} class(es) have too few unrelated images to hold any out, so they are not "
            f"validated: {format_truncated_list(missing_names)}."
        )
    return train, val


def _find_related_hashes(other_splits: list[ImageSet], train: ImageSet, group: str) -> np.ndarray:
    hashes, has_series = [_NO_HASHES], has_inferred_series(train, group)
    for images in other_splits:
        # Matching series takes the pixels of every image, whereas declared groups are known before a scan.
        candidates = images if has_series else images.select(find_shared_group_images(images, train, group))
        if not len(candidates):
            continue
        if not len(candidates.content_hashes):
            candidates = filter_readable_images(candidates)
        if has_series and len(candidates):
            is_in_series = match_inferred_series(candidates, train, group) >= 0
            candidates = candidates.select(is_in_series | find_shared_group_images(candidates, train, group))
        hashes.append(candidates.content_hashes)
    return np.concatenate(hashes)


def _exclude_validation_leaks(val: ImageSet, training_images: TrainingImages, group: str) -> ImageSet:
    (is_leaked,) = find_leaked_images([val], training_images, group)
    if is_leaked.all():
        raise InputError(
            f"Every image of {val.origin} is a training image or is related to one, so none can validate. "
            "Use other validation images, or none to hold some out. If they only look alike, pass --group none."
        )
    if is_leaked.any():
        logger.warning(
            f"Leaving out {is_leaked.sum():,} of the {len(val):,} validation images, which are training images or "
            "are related to one."
        )
    return val.select(~is_leaked)
