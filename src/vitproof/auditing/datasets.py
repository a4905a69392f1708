"""Loading and scanning of every dataset that an audit scores."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from vitproof.artifacts.training_images import TrainingImages
from vitproof.config.schema import AuditConfig
from vitproof.data.declared_groups import check_group_setting
from vitproof.data.grouping import assign_groups
from vitproof.data.image_set import ImageSet
from vitproof.data.scanning import scan_image_sets
from vitproof.data.sources import DataSource, demo, get_evaluation_split, is_demo, open_source
from vitproof.data.sources.benchmarks import CorruptionBenchmark, identify_benchmark, read_corruption_benchmark
from vitproof.data.sources.cue_conflict import read_cue_conflict
from vitproof.data.splitting import subsample_stratified
from vitproof.errors import InputError
from vitproof.label_map import LabelMap

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditDatasets:
    """The datasets of an audit. `shifts` and `benchmarks` are keyed by the names that the user gave them."""

    clean: ImageSet
    shifts: dict[str, ImageSet]
    benchmarks: dict[str, CorruptionBenchmark]
    cue_conflict: ImageSet | None
    is_synthetic: bool

    @property
    def sets_by_prefix(self) -> dict[str, ImageSet]:
        """The clean set and the shift sets, by the prefix of their metrics."""
        return {"clean": self.clean} | {f"shift/{name}": images for name, images in self.shifts.items()}

    def list_labeled_sets(self) -> list[ImageSet]:
        """Return the sets whose classes the model must have: all but the cue-conflict stimuli."""
        benchmark_sets = [images for benchmark in self.benchmarks.values() for images in benchmark.image_sets.values()]
        return [self.clean, *self.shifts.values(), *benchmark_sets]

    def map_sets(self, function: Callable[[ImageSet], ImageSet]) -> Self:
        """Return a copy in which each set is replaced with the result of `function` for it."""
        return dataclasses.replace(
            self,
            clean=function(self.clean),
            shifts={name: function(images) for name, images in self.shifts.items()},
            benchmarks={
                name: dataclasses.replace(
                    benchmark, image_sets={key: function(images) for key, images in benchmark.image_sets.items()}
                )
                for name, benchmark in self.benchmarks.items()
            },
            cue_conflict=None if self.cue_conflict is None else function(self.cue_conflict),
        )

    def check_class_names(self, label_map: LabelMap) -> None:
        """Raise InputError unless every class of the labeled sets matches one output of `label_map`."""
        for images in self.list_labeled_sets():
            label_map.match_names(images.class_names, images.origin)


def load_clean_set(data: DataSource, training_images: TrainingImages | None, config: AuditConfig) -> ImageSet:
    """Return the images to score in `data`. If `training_images` came from exactly this set, return the held-out ones.

    Raises:
        InputError: If `data` cannot be read, or is a corruption benchmark.
    """
    if read_corruption_benchmark(data):
        raise InputError(
            f"{data} is a corruption benchmark. Pass it as --shift NAME={data}, and clean images as --data."
        )
    images = get_evaluation_split(open_source(data))
    check_group_setting(images, config.group)
    if training_images is None or training_images.source_fingerprint is None:
        return images
    (images,) = scan_image_sets([images], config.skip_unreadable)
    if images.compute_fingerprint() != training_images.source_fingerprint:
        return images
    images = assign_groups(images, config.group, will_be_split=True)
    held_out = images.select(np.isin(images.content_hashes, training_images.exempt_hashes))
    logger.info(
        f"The model was trained on {images.origin}, so only the {len(held_out):,} images that it held out are scored."
    )
    return dataclasses.replace(held_out, origin=f"{images.origin} (held out)")


def load_audit_datasets(
    data: DataSource,
    clean: ImageSet,
    shift_sources: Mapping[str, DataSource],
    cue_conflict_directory: str | os.PathLike[str] | None,
    config: AuditConfig,
    label_map: LabelMap | None = None,
) -> AuditDatasets:
    """Index, subsample, scan and group `clean`, the shift sets and the cue-conflict stimuli.

    `data` is the source of `clean`; the demo source adds its own shift set. If `label_map` is given, the class names
    are checked before the scan.

    Raises:
        InputError: If a source or a name is invalid. One error names the unreadable images of all sets.
    """
    shifts = {demo.SHIFT_NAME: demo.generate_shift_set()} if is_demo(data) else {}
    benchmarks = {}
    for name, source in shift_sources.items():
        if not re.fullmatch(r"[^/\x00-\x1f]+", name):
            raise InputError(f"Shift set name '{name}' must be non-empty and contain no '/' or control character.")
        if benchmark := read_corruption_benchmark(source):
            benchmarks[name] = benchmark
        else:
            shifts[name] = get_evaluation_split(open_source(source))
    stimuli = None if cue_conflict_directory is None else read_cue_conflict(Path(cue_conflict_directory).expanduser())
    datasets = AuditDatasets(clean, shifts, benchmarks, stimuli, is_demo(data))
    if label_map is not None:
        datasets.check_class_names(label_map)
    return _scan_datasets(datasets, config)


def _scan_datasets(datasets: AuditDatasets, config: AuditConfig) -> AuditDatasets:
    all_sets = datasets.list_labeled_sets() + ([] if datasets.cue_conflict is None else [datasets.cue_conflict])
    replacements = {images: _prepare_set(images, config.limit) for images in all_sets}
    unscanned = {original: images for original, images in replacements.items() if not len(images.content_hashes)}
    replacements |= zip(unscanned, scan_image_sets(list(unscanned.values()), config.skip_unreadable), strict=True)
    # The sets of a benchmark hold the same images, so the first provides the groups.
    first_benchmark_sets = [next(iter(benchmark.image_sets.values())) for benchmark in datasets.benchmarks.values()]
    for images in (*datasets.sets_by_prefix.values(), *first_benchmark_sets):
        if replacements[images].group_source is None:
            replacements[images] = assign_groups(replacements[images], config.group)
    return datasets.map_sets(replacements.__getitem__)


def _prepare_set(images: ImageSet, limit: int | None) -> ImageSet:
    use_reference_decoding = images.use_reference_decoding or identify_benchmark(images) is not None
    return subsample_stratified(dataclasses.replace(images, use_reference_decoding=use_reference_decoding), limit)
