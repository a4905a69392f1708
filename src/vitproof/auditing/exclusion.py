"""Removal of a model's training images, and of the images related to them, from the datasets of an audit."""

import dataclasses

import numpy as np

from vitproof.artifacts.scored_images import ScoredImages
from vitproof.artifacts.training_images import TrainingImages
from vitproof.auditing.datasets import AuditDatasets
from vitproof.auditing.image_keys import derive_keys_from_content, derive_keys_from_names
from vitproof.data.image_set import ImageSet
from vitproof.data.leakage import find_leaked_images
from vitproof.data.sources.benchmarks import CorruptionBenchmark
from vitproof.errors import InputError


def exclude_training_images(
    datasets: AuditDatasets, training_images: TrainingImages | None, group: str
) -> AuditDatasets:
    """Return `datasets` without the images that `training_images` rule out, and without the sets that this empties.

    Raises:
        InputError: If no clean image is left.
    """
    labeled_sets = datasets.list_labeled_sets()
    is_leaked = dict(zip(labeled_sets, find_leaked_images(labeled_sets, training_images, group), strict=True))
    if is_leaked[datasets.clean].all():
        raise InputError(
            f"The model was trained on all {len(datasets.clean):,} images of {datasets.clean.origin}, or on related "
            "ones, so none can be scored. Pass other images as --data. If they only look alike, pass --group none."
        )
    shifts = {name: images.select(~is_leaked[images]) for name, images in datasets.shifts.items()}
    benchmarks = {
        name: _exclude_from_benchmark(benchmark, is_leaked) for name, benchmark in datasets.benchmarks.items()
    }
    return dataclasses.replace(
        datasets,
        clean=datasets.clean.select(~is_leaked[datasets.clean]),
        shifts={name: images for name, images in shifts.items() if len(images)},
        benchmarks={name: benchmark for name, benchmark in benchmarks.items() if benchmark.image_sets},
    )


def list_scored_images(datasets: AuditDatasets) -> dict[str, ScoredImages]:
    """Return the image keys and group ids of each of `datasets`, by metric prefix."""
    images_by_prefix = {
        prefix: ScoredImages(derive_keys_from_content(images), images.group_ids)
        for prefix, images in datasets.sets_by_prefix.items()
    }
    for name, benchmark in datasets.benchmarks.items():
        # Only the first set is grouped. An image that it lacks is a group of its own.
        image_sets = list(benchmark.image_sets.values())
        keys = list(map(derive_keys_from_names, image_sets))
        group_ids = [
            images.group_ids if len(images.group_ids) else own_keys
            for images, own_keys in zip(image_sets, keys, strict=True)
        ]
        unique_keys, first_indices = np.unique(np.concatenate(keys), return_index=True)
        images_by_prefix[f"shift/{name}"] = ScoredImages(unique_keys, np.concatenate(group_ids)[first_indices])
    if datasets.cue_conflict is not None:
        stimulus_keys = derive_keys_from_content(datasets.cue_conflict)
        images_by_prefix["cue_conflict"] = ScoredImages(stimulus_keys, stimulus_keys)
    return images_by_prefix


def _exclude_from_benchmark(
    benchmark: CorruptionBenchmark, is_leaked: dict[ImageSet, np.ndarray]
) -> CorruptionBenchmark:
    """Exclude an image under every condition if it is recognized under any."""
    if not any(is_leaked[images].any() for images in benchmark.image_sets.values()):
        return benchmark
    keys = {images: derive_keys_from_names(images) for images in benchmark.image_sets.values()}
    leaked_keys = np.concatenate([image_keys[is_leaked[images]] for images, image_keys in keys.items()])
    image_sets = {
        condition: images.select(~np.isin(keys[images], leaked_keys))
        for condition, images in benchmark.image_sets.items()
    }
    return dataclasses.replace(
        benchmark, image_sets={condition: images for condition, images in image_sets.items() if len(images)}
    )
