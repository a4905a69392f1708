"""Findings on related images: groups, duplicates and conflicting labels within a set, and leaks between sets."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vitproof.data.declared_groups import read_declared_groups
from vitproof.data.findings import MAX_EXAMPLES, Finding, ImageReference
from vitproof.data.image_set import ImageSet
from vitproof.data.leakage import find_shared_group_images, match_inferred_series
from vitproof.data.similarity.perceptual_hash import find_copy_components

_MAX_GROUP_MEMBERS = 6


class CheckedSet(NamedTuple):
    """The scanned `images` named `name`, with (N,) `copy_ids` that near-duplicates in any set have in common."""

    name: str
    images: ImageSet
    copy_ids: np.ndarray

    def get_reference(self, index: int | np.integer) -> ImageReference:
        """Return a reference to image `index`."""
        return ImageReference(self.name, self.images, int(index))


def assign_copy_ids(image_sets: Mapping[str, ImageSet], group: str) -> dict[str, CheckedSet]:
    """Return the scanned `image_sets` with copy ids. With `group="none"`, they link only corrupted copies."""
    if group == "none":
        copy_ids = np.concatenate([images.descriptors["source_hash"] for images in image_sets.values()])
    else:
        copy_ids = find_copy_components(
            np.concatenate([images.descriptors["perceptual_hash"] for images in image_sets.values()])
        )
    ids_by_set = np.split(copy_ids, np.cumsum([len(images) for images in image_sets.values()])[:-1])
    return {
        name: CheckedSet(name, images, ids) for (name, images), ids in zip(image_sets.items(), ids_by_set, strict=True)
    }


def find_groups(checked_set: CheckedSet) -> Iterator[Finding]:
    """Yield a finding with the largest groups of a grouped set, unless its only related images are identical."""
    images = checked_set.images
    group_ids, sizes = np.unique(images.group_ids, return_counts=True)
    if len(group_ids) == len(np.unique(images.content_hashes)):
        return
    shared_ids = group_ids[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > 1)]]
    examples = [
        [
            checked_set.get_reference(index)
            for index in np.flatnonzero(images.group_ids == group_id)[:_MAX_GROUP_MEMBERS]
        ]
        for group_id in shared_ids[:MAX_EXAMPLES]
    ]
    yield Finding(
        f"The {len(images):,} images of {checked_set.name} form {len(group_ids):,} groups, by {images.group_source}",
        examples,
        len(shared_ids),
        separator=None,
        advice=f"The largest has {sizes.max():,} images. Splits keep a group together, and intervals count it once.",
    )


def find_duplicates(checked_set: CheckedSet, include_near_duplicates: bool) -> Iterator[Finding]:
    """Yield findings on the images that repeat an earlier image of the set, with the same label or another one."""
    images = checked_set.images
    relations = [("duplicate(s)", " = ", images.content_hashes)]
    if include_near_duplicates:
        relations.append(("near-duplicate(s)", " ~ ", checked_set.copy_ids))
    is_reported = np.zeros(len(images), bool)
    for noun, separator, keys in relations:
        originals = _find_first_matches(keys, keys)
        is_duplicate = (originals != np.arange(len(images))) & ~is_reported
        is_reported |= is_duplicate
        has_conflict = images.labels != images.labels[originals]
        for mask, suffix in ((~has_conflict, ""), (has_conflict, " with conflicting labels")):
            if len(indices := np.flatnonzero(is_duplicate & mask)):
                examples = _list_pairs(checked_set, indices, checked_set, originals)
                yield Finding(
                    f"{checked_set.name} has {len(indices):,} {noun}{suffix}", examples, len(indices), separator
                )


def find_leaks(source: CheckedSet, target: CheckedSet, group: str) -> Iterator[Finding]:
    """Yield findings on the images of the evaluation set `target` that are related to `source`, which affects training.

    An image is reported once, under its closest relation: identity, a near-duplicate, a declared group, or a series.
    """
    if not (len(source.images) and len(target.images)):
        return
    advice = "Remove them from one of the two sets."
    relations = [
        ("are also in", " = ", advice, _find_first_matches(target.images.content_hashes, source.images.content_hashes)),
        (
            "have a near-duplicate in",
            " ~ ",
            f"{advice} If they only look alike, pass --group none.",
            _find_first_matches(target.copy_ids, source.copy_ids),
        ),
    ]
    if find_shared_group_images(target.images, source.images, group).any():
        source_groups, target_groups = (read_declared_groups(each.images, group) for each in (source, target))
        assert source_groups is not None and target_groups is not None
        relations.append(
            (
                f"share a group, by {source_groups.description}, with",
                " ~ ",
                "Move each group into one of the two sets. If the values are unrelated, pass --group none.",
                np.where(
                    target_groups.values != 0, _find_first_matches(target_groups.values, source_groups.values), -1
                ),
            )
        )
    if len(target.images.group_ids):  # Only splits are grouped, and `train` compares no other set with its series.
        relations.append(
            (
                "continue a series of similar images in",
                " ~ ",
                "Split the data by series, or pass it without splits. If they only look alike, pass --group none.",
                match_inferred_series(target.images, source.images, group),
            )
        )
    is_reported = np.zeros(len(target.images), bool)
    for predicate, separator, advice, matches in relations:
        if len(indices := np.flatnonzero((matches >= 0) & ~is_reported)):
            is_reported[indices] = True
            heading = (
                f"{len(indices):,} image(s) of {target.name} {predicate} {source.name}, a leak that inflates scores"
            )
            examples = _list_pairs(target, indices, source, matches)
            yield Finding(heading, examples, len(indices), separator, advice, is_problem=True)


def _find_first_matches(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return for each of `queries` (N,) the first index at which it occurs in `keys` (M,), or -1."""
    unique_keys, first_indices = np.unique(keys, return_index=True)
    rows = unique_keys.searchsorted(queries).clip(max=len(unique_keys) - 1)
    return np.where(unique_keys[rows] == queries, first_indices[rows], -1)


def _list_pairs(
    first: CheckedSet, indices: np.ndarray, second: CheckedSet, matches: np.ndarray
) -> list[list[ImageReference]]:
    """Pair the `indices` of `first` with images of `second`. `matches` has an index for every image of `first`."""
    return [[first.get_reference(index), second.get_reference(matches[index])] for index in indices[:MAX_EXAMPLES]]
