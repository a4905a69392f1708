"""The images on which several audits are compared: those that all of them scored."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vitproof.analysis.image_selection import get_dataset_prefix
from vitproof.artifacts.audit import Audit, DatasetMetadata
from vitproof.artifacts.outcomes import SHIFT_STEP_PREFIX, AuditStep, Column, get_column
from vitproof.artifacts.scored_images import ScoredImages, read_scored_images
from vitproof.errors import InputError, format_truncated_list


@dataclass(frozen=True)
class CommonImages:
    """The intersection of the scored images of several audits.

    Attributes:
        scored_images: The common images of each dataset that has any, and the join of the audits' groups.
        datasets: The description of each dataset that every audit has, restricted to the common images.
        exclusion_reasons: For each of `datasets` that cannot be compared, the reason.
        redundancy_keys: The images in the redundancy sample of every audit.
    """

    scored_images: dict[str, ScoredImages]
    datasets: dict[str, DatasetMetadata]
    exclusion_reasons: dict[str, str]
    redundancy_keys: np.ndarray

    @classmethod
    def from_audits(cls, audits: Sequence[Audit]) -> Self:
        """Intersect the images of `audits`, which are pairable.

        Raises:
            InputError: If no clean image was scored by all of them.
        """
        images_by_audit = [_read_or_infer_scored_images(audit) for audit in audits]
        labels = _read_labels(audits)
        scored_images, datasets, exclusion_reasons = {}, {}, {}
        for prefix in audits[0].record.protocol.datasets:
            if not all(prefix in audit.record.protocol.datasets for audit in audits):
                continue
            all_metadata = [audit.record.protocol.datasets[prefix] for audit in audits]
            if prefix.startswith("shift/") and any(metadata.trained_image_count for metadata in all_metadata):
                exclusion_reasons[prefix] = (
                    "an audit of version 0.2 scored images on which its model was trained. Audit that model again"
                )
                continue
            all_images = [images.get(prefix, _NO_IMAGES) for images in images_by_audit]
            common = _intersect_images(all_images)
            datasets[prefix] = _describe_common_images(all_metadata, all_images[0], common, labels[prefix])
            if len(common.image_keys):
                scored_images[prefix] = common
            else:
                exclusion_reasons[prefix] = "every image was left out of at least one audit, so it has no score"
        if "clean" not in scored_images:
            raise InputError(
                f"No clean image was scored in all of {format_truncated_list(audit.directory for audit in audits)}: "
                "each image, or a related one, is a training image of one of the models. "
                "Audit them on images on which none was trained."
            )
        return cls(scored_images, datasets, exclusion_reasons, _intersect_redundancy_samples(audits))

    def read_outcomes(self, audit: Audit) -> dict[str, pa.Table]:
        """Return the outcomes of `audit`, with the redundancy sample restricted to that of every audit."""
        outcomes = audit.read_outcomes()
        for condition, table in outcomes.items():
            if condition.startswith("redundancy/") and get_dataset_prefix(condition):
                outcomes[condition] = table.filter(np.isin(get_column(table, Column.IMAGE_KEY), self.redundancy_keys))
        return outcomes


_NO_IMAGES = ScoredImages(np.empty(0, np.uint64), np.empty(0, np.uint64))


def _read_or_infer_scored_images(audit: Audit) -> dict[str, ScoredImages]:
    """Return the scored images of `audit`. One of version 0.2 scored every image, each as its own group."""
    if (scored_images := read_scored_images(audit.directory)) is not None:
        return scored_images
    key_arrays = defaultdict(list)
    for condition, table in audit.read_outcomes().items():
        if prefix := get_dataset_prefix(condition):
            key_arrays[prefix].append(get_column(table, Column.IMAGE_KEY))
    keys_by_prefix = {prefix: np.unique(np.concatenate(arrays)) for prefix, arrays in key_arrays.items()}
    return {prefix: ScoredImages(keys, keys) for prefix, keys in keys_by_prefix.items()}


def _intersect_images(all_images: Sequence[ScoredImages]) -> ScoredImages:
    """Return the images that are in all of `all_images`. Groups that overlap between audits are merged."""
    common_keys = functools.reduce(np.intersect1d, (images.image_keys for images in all_images))
    if not len(common_keys):
        return _NO_IMAGES
    all_keys = np.unique(np.concatenate([images.image_keys for images in all_images]))
    edge_arrays = []
    for images in all_images:
        nodes = np.searchsorted(all_keys, images.image_keys)
        _, first_indices, group_indices = np.unique(images.group_ids, return_index=True, return_inverse=True)
        edge_arrays.append(np.stack([nodes, nodes[first_indices[group_indices]]]))
    sources, targets = np.concatenate(edge_arrays, axis=1)
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(all_keys), len(all_keys)))
    _, components = connected_components(graph, directed=False)
    return ScoredImages(common_keys, components[np.searchsorted(all_keys, common_keys)].astype(np.uint64))


def _read_labels(audits: Sequence[Audit]) -> defaultdict[str, list[pa.Table]]:
    """Return the image keys and labels of the clean set and of each shift set, with one table per audit."""
    tables = defaultdict(list)
    for audit in audits:
        protocol = audit.record.protocol
        steps = [step for step in protocol.finished_steps if step.startswith((AuditStep.CLEAN, SHIFT_STEP_PREFIX))]
        for condition, table in audit.read_outcomes(*steps).items():
            if condition in protocol.datasets:
                tables[condition].append(table.select([Column.IMAGE_KEY, Column.LABEL]))
    return tables


def _describe_common_images(
    all_metadata: Sequence[DatasetMetadata],
    first_images: ScoredImages,
    common: ScoredImages,
    label_tables: Sequence[pa.Table],
) -> DatasetMetadata:
    """Restrict the first of `all_metadata`, whose audit scored `first_images`, to the `common` images."""
    unscored_classes = {name for metadata in all_metadata for name in metadata.unscored_classes}
    for table in label_tables:
        labels = table[Column.LABEL].cast(pa.string())
        common_labels = labels.filter(np.isin(get_column(table, Column.IMAGE_KEY), common.image_keys))
        unscored_classes |= set(pc.unique(labels).to_pylist()) - set(pc.unique(common_labels).to_pylist())
    dropped_count = int((~np.isin(first_images.image_keys, common.image_keys)).sum())
    sources = dict.fromkeys(metadata.group_source for metadata in all_metadata if metadata.group_source)
    return dataclasses.replace(
        all_metadata[0],
        excluded_image_count=all_metadata[0].excluded_image_count + dropped_count,
        group_count=len(np.unique(common.group_ids)),
        group_source=" and ".join(sources) or None,
        unscored_classes=tuple(sorted(unscored_classes)),
    )


def _intersect_redundancy_samples(audits: Sequence[Audit]) -> np.ndarray:
    """Each audit samples from its own scored images, so the samples differ if the exclusions do."""
    if not all(AuditStep.REDUNDANCY in audit.record.protocol.finished_steps for audit in audits):
        return _NO_IMAGES.image_keys
    tables = [next(iter(audit.read_outcomes(AuditStep.REDUNDANCY).values())) for audit in audits]
    return functools.reduce(np.intersect1d, (get_column(table, Column.IMAGE_KEY) for table in tables))
