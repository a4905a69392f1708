"""Sentences on which images of each dataset were scored, for reports, console summaries and model cards."""

from collections.abc import Mapping

from vitproof.artifacts.audit import DatasetMetadata
from vitproof.errors import format_truncated_list

type _Datasets = Mapping[str, DatasetMetadata]


def describe_groups(datasets: _Datasets) -> list[str]:
    """Return a sentence for each of `datasets` whose scored images are not all independent."""
    sentences = []
    for prefix, metadata in datasets.items():
        if _has_related_images(metadata):
            subject = f"The {_count_scored_images(metadata):,} scored {_get_display_name(prefix)} images form"
            source = f" (grouped by {metadata.group_source})" if metadata.group_source else ""
            sentences.append(
                f"{subject} one group of related images{source}, so their intervals are uninformative."
                if metadata.group_count == 1
                else f"{subject} {metadata.group_count:,} groups of related images{source}. Intervals count the groups."
            )
    return sentences


def describe_exclusions(datasets: _Datasets, trained_model: str = "the model") -> list[str]:
    """Return sentences on the images and classes of `datasets` that were left out because of `trained_model`."""
    sentences = []
    reason = f"because {trained_model} was trained on them or on related images"
    for prefix, metadata in datasets.items():
        name, scored_count = _get_display_name(prefix), _count_scored_images(metadata)
        if metadata.excluded_image_count and scored_count <= 0:
            sentences.append(
                f"All {metadata.image_count:,} {name} images were left out, {reason}. The set has no score."
            )
            continue
        if metadata.excluded_image_count:
            sentences.append(
                f"{metadata.excluded_image_count:,} of the {metadata.image_count:,} {name} images were left out, "
                f"{reason}. The scores cover the other {scored_count:,}."
            )
        if metadata.unscored_classes:
            sentences.append(
                f"No {name} image was scored for these classes, so the scores say nothing about them: "
                f"{format_truncated_list(metadata.unscored_classes)}."
            )
    return sentences


def get_sampling_unit(datasets: _Datasets) -> str:
    """Return the name of the unit that the intervals on `datasets` count."""
    return "group of related images" if any(map(_has_related_images, datasets.values())) else "image"


def _count_scored_images(metadata: DatasetMetadata) -> int:
    return metadata.image_count - metadata.excluded_image_count


def _has_related_images(metadata: DatasetMetadata) -> bool:
    return 0 < (metadata.group_count or 0) < _count_scored_images(metadata)


def _get_display_name(prefix: str) -> str:
    return "cue-conflict" if prefix == "cue_conflict" else prefix.removeprefix("shift/")
