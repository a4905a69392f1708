"""Detection of unreadable images, class mismatches, duplicates and leaks in scanned datasets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from vitproof.data.findings import Finding
from vitproof.data.image_set import ImageSet
from vitproof.data.related_images import assign_copy_ids, find_duplicates, find_groups, find_leaks
from vitproof.data.scanning import format_unreadable_images
from vitproof.data.splitting import require_two_classes, select_held_out_images
from vitproof.errors import InputError, format_truncated_list
from vitproof.label_map import LabelMap, normalize_class_name

_IMBALANCE_RATIO_THRESHOLD = 10


@dataclass(frozen=True)
class SuspectLabel:
    """An image for which a classifier that was fitted on other images predicts a class other than its label.

    Attributes:
        set_name: The set that contains the image.
        name: File name of the image.
        label: Its class in the dataset.
        prediction: The predicted class.
        probability: The predicted probability of `prediction`.
        label_probability: The predicted probability of `label`.
    """

    set_name: str
    name: str
    label: str
    prediction: str
    probability: float
    label_probability: float


@dataclass
class DatasetReport:
    """The result of `vitproof.check`.

    Attributes:
        counts: Number of readable images, as `counts[set_name][class_name]`. The set names are "train", "val" and
            "test", "data" for a source without splits, and "shift/NAME" for a shift set. An ImageNet-C or CIFAR-C
            shift set has one "shift/NAME/CORRUPTION/SEVERITY" per condition.
        problems: One message for each error that would stop training or invalidate a score: unreadable images, a
            training set that has one class or cannot be split, class mismatches, and leaks between sets.
        notes: One message for each warning that does not fail the check: groups, duplicates, likely wrong labels,
            class imbalance, classes with one image or two spellings, and training classes that another set lacks.
        suspect_labels: The images that may have a wrong label, by set and then most suspect first. Each has the
            attributes `set_name`, `name`, `label`, `prediction`, `probability` and `label_probability`. It is empty
            unless `out` was passed.
    """

    counts: dict[str, dict[str, int]]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    suspect_labels: list[SuspectLabel] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether `problems` is empty. Notes do not affect it."""
        return not self.problems


def validate_datasets(
    splits: Mapping[str, ImageSet], shifts: Mapping[str, ImageSet], model_label_map: LabelMap | None, group: str
) -> tuple[DatasetReport, list[Finding]]:
    """Return the report on scanned image sets, and the findings for those of its messages that refer to images.

    Args:
        splits: Grouped sets named "train", "val", "test" or, for a source without splits, "data".
        shifts: Shift sets by name.
        model_label_map: The classes of a model, which every set must match. If None, `shifts` must match the
            training classes instead.
        group: The setting by which `splits` were grouped.
    """
    image_sets = {**splits, **shifts}
    report = DatasetReport({name: _count_images_per_class(images) for name, images in image_sets.items()})
    if any(images.skipped_images for images in image_sets.values()):
        report.problems.append(f"{format_unreadable_images(list(image_sets.values()))}\n  Fix or remove them.")

    train_name = next((name for name in ("train", "data") if name in splits), None)
    if train_name and len(train := splits[train_name]):
        report.problems += _find_training_errors(train, requires_split="val" not in splits)
        report.notes += _find_class_warnings(train_name, report.counts[train_name])
        # Training keeps the head and the label map of a model that has the same classes as the training set.
        if model_label_map and model_label_map.has_same_classes(train.class_names):
            train_label_map = model_label_map
        else:
            train_label_map = LabelMap(train.class_names)
        for name, images in image_sets.items():
            if name != train_name and (name in splits or model_label_map is None):
                _compare_with_training_classes(report, name, images, train_name, train_label_map)

    findings: list[Finding] = []
    checked_sets = assign_copy_ids(image_sets, group)
    for name, checked_set in checked_sets.items():
        if model_label_map:
            report.problems += _find_class_mismatches(checked_set.images, model_label_map)
        if name in splits:
            findings += find_groups(checked_set)
        findings += find_duplicates(checked_set, include_near_duplicates=name in splits)

    disjoint_pairs = [(train_name, "val"), (train_name, "test"), ("val", "test")]
    disjoint_pairs += [(train_name, shift_name) for shift_name in shifts]
    for source_name, target_name in disjoint_pairs:
        if source_name and source_name in image_sets and target_name in image_sets:
            findings += find_leaks(checked_sets[source_name], checked_sets[target_name], group)
    for finding in findings:
        (report.problems if finding.is_problem else report.notes).append(finding.format_message())
    return report, findings


def _count_images_per_class(images: ImageSet) -> dict[str, int]:
    counts = np.bincount(images.labels, minlength=len(images.class_names))
    return dict(zip(images.class_names, counts.tolist(), strict=True))


def _find_training_errors(train: ImageSet, requires_split: bool) -> Iterator[str]:
    try:
        require_two_classes(train)
        if requires_split:
            select_held_out_images(train, val_fraction=None, seed=0)
    except InputError as error:
        yield str(error)


def _find_class_warnings(set_name: str, counts: Mapping[str, int]) -> Iterator[str]:
    if singleton_classes := [class_name for class_name, count in counts.items() if count == 1]:
        yield (
            f"{len(singleton_classes):,} class(es) of {set_name} have one image, so none can be held out: "
            f"{format_truncated_list(singleton_classes)}."
        )
    sorted_counts = sorted((count, class_name) for class_name, count in counts.items() if count)
    (min_count, smallest_class), (max_count, largest_class) = sorted_counts[0], sorted_counts[-1]
    if max_count >= _IMBALANCE_RATIO_THRESHOLD * min_count:
        yield (
            f"The classes of {set_name} are imbalanced: '{largest_class}' has {max_count:,} images and "
            f"'{smallest_class}' has {min_count:,}. Check balanced accuracy as well as top-1."
        )
    name_by_key: dict[str, str] = {}
    for class_name in counts:
        if (first_name := name_by_key.setdefault(normalize_class_name(class_name), class_name)) != class_name:
            yield f"'{first_name}' and '{class_name}' are two classes of {set_name}. Merge them if they are the same."


def _compare_with_training_classes(
    report: DatasetReport, set_name: str, images: ImageSet, train_name: str, train_label_map: LabelMap
) -> None:
    """Add a problem to `report` if `images` has an unknown class, or else a note if it lacks a training class."""
    try:
        matched_indices = set(train_label_map.match_names(images.class_names, images.origin))
    except InputError as error:
        report.problems.append(f"A model trained on {train_name} cannot be evaluated on {set_name}. {error}")
        return
    missing_names = [name for index, name in enumerate(train_label_map.display_names) if index not in matched_indices]
    if missing_names:
        report.notes.append(
            f"{set_name} has no images of {len(missing_names):,} class(es) of {train_name}: "
            f"{format_truncated_list(missing_names)}."
        )


def _find_class_mismatches(images: ImageSet, label_map: LabelMap) -> Iterator[str]:
    try:
        label_map.match_names(images.class_names, images.origin)
    except InputError as error:
        yield str(error)
