"""The `check` command, which validates datasets before training or auditing."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitproof.artifacts.output_directory import Manifest, check_manifest, lock_output_directory
from vitproof.config.fields import apply_overrides
from vitproof.config.schema import ModelConfig
from vitproof.data.declared_groups import check_group_setting
from vitproof.data.grouping import assign_groups
from vitproof.data.image_set import ImageSet
from vitproof.data.scanning import filter_readable_images
from vitproof.data.sources import DataSource, get_evaluation_split, open_source
from vitproof.data.sources.benchmarks import read_corruption_benchmark
from vitproof.data.training_data import get_validation_split
from vitproof.data.validation import DatasetReport, validate_datasets
from vitproof.errors import InputError
from vitproof.report.dataset_report import print_dataset_report

if TYPE_CHECKING:
    from vitproof.models.base import BaseClassifier
    from vitproof.models.loading import InferenceSource

_SET_NAME_BY_SPLIT = {"all": "data", "train": "train", "val": "val", "test": "test"}
# The manifest has no inputs, so that a check of corrected data can replace the previous page.
_MANIFEST = Manifest("check", {})


def check(
    data: DataSource,
    *,
    val: DataSource | None = None,
    shift: Mapping[str, DataSource] | None = None,
    model: "InferenceSource | None" = None,
    group: str = "auto",
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> DatasetReport:
    """Validate datasets, and print their class counts and every error that would stop training or invalidate a score.

    Each image is decoded once and the result is cached, so a later `train` or `audit` does not repeat the scan.

    Args:
        data: A directory; a CSV, Parquet or tar file; the name of a torchvision dataset; "demo"; or a
            `torch.utils.data.Dataset`. All of its splits are validated.
        val: A source that replaces the validation split of `data`.
        shift: Sources of distribution-shifted images, by name. These may also be ImageNet-C or CIFAR-C directories.
        model: A model whose classes every set must match, in any form that `vitproof.audit` accepts. Omit it for
            data on which a model will be fine-tuned with new classes.
        group: Which images are related, as in `vitproof.train`: a column, a regular expression on the path, "auto" or
            "none". With "none", near-duplicates and shared groups are not reported.
        out: A directory for report.html, which shows the images of each finding. It must be new, empty, or the output
            of `check`. With it, likely wrong labels are found too, from the frozen features of `model` or, if it
            has none, of the default model. If the default model cannot be loaded, a note says so.
        **settings: The model settings of `vitproof.audit`, such as `architecture` and `classes`.

    Returns:
        The class counts, problems and notes. Unreadable images, class mismatches and leaks do not raise: they are
        listed in `problems`, and `passed` is false.

    Raises:
        InputError: If a source does not exist or cannot be indexed, if `data` is a corruption benchmark, if `model`
            cannot be loaded or has no classifier head, if `group` matches nothing, or if `out` contains other files.
    """
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        check_manifest(output_directory, _MANIFEST)
    if model is None and settings:
        raise InputError(f"The settings {', '.join(settings)} describe a model, so they require --model.")
    classifier = None if model is None else _load_classifier(model, settings)
    if read_corruption_benchmark(data):
        raise InputError(f"{data} is a corruption benchmark. Pass it as --shift NAME={data}, and clean images as SRC.")
    splits = open_source(data) | ({} if val is None else {"val": get_validation_split(val)})
    split_sets = {set_name: splits[split]() for split, set_name in _SET_NAME_BY_SPLIT.items() if split in splits}
    check_group_setting(next(iter(split_sets.values())), group)
    shift_sets: dict[str, ImageSet] = {}
    for name, source in (shift or {}).items():
        shift_sets |= _index_shift_source(name, source)
    split_sets = {
        name: assign_groups(images, group, will_be_split=True) for name, images in _scan_named_sets(split_sets).items()
    }
    label_map = classifier.label_map if classifier else None
    report, findings = validate_datasets(split_sets, _scan_named_sets(shift_sets), label_map, group)
    page_path = None
    if output_directory:
        # These modules import timm and matplotlib, which takes seconds.
        from vitproof.models.classifier import Classifier
        from vitproof.report.dataset_page import write_dataset_page
        from vitproof.training.label_errors import check_labels

        findings += check_labels(report, split_sets, classifier if isinstance(classifier, Classifier) else None)
        origins = {name: images.origin for name, images in (split_sets | shift_sets).items()}
        with lock_output_directory(output_directory, _MANIFEST):
            page_path = write_dataset_page(output_directory, report, findings, origins)
    print_dataset_report(report, page_path)
    return report


def _load_classifier(model: "InferenceSource", settings: dict[str, Any]) -> "BaseClassifier":
    from vitproof.models.loading import bind_architecture, load_for_inference  # Importing timm takes seconds.

    model = bind_architecture(model, settings)
    return load_for_inference(model, apply_overrides(ModelConfig(), settings))


def _index_shift_source(name: str, source: DataSource) -> dict[str, ImageSet]:
    if benchmark := read_corruption_benchmark(source):
        return {
            f"shift/{name}/{corruption}/{severity}": images
            for (corruption, severity), images in benchmark.image_sets.items()
        }
    return {f"shift/{name}": get_evaluation_split(open_source(source))}


def _scan_named_sets(image_sets: Mapping[str, ImageSet]) -> dict[str, ImageSet]:
    return {name: filter_readable_images(images) for name, images in image_sets.items()}
