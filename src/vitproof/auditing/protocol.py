"""The description of what an audit scores, which is complete before the audit runs."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from vitproof.analysis.metrics import score_outcomes
from vitproof.artifacts.audit import AuditProtocol, CorruptionProtocol, DatasetMetadata
from vitproof.artifacts.outcomes import Column, build_outcome_table, dictionary_encode
from vitproof.artifacts.run import Run, read_content_hashes
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.auditing.datasets import AuditDatasets
from vitproof.auditing.probes.patch import resolve_patch_protocol
from vitproof.config.schema import AuditConfig, CorruptionProbeConfig
from vitproof.data.image_set import ImageSet
from vitproof.data.sources.benchmarks import identify_benchmark, requires_logit_mask
from vitproof.data.sources.cue_conflict import CUE_CONFLICT_CATEGORIES
from vitproof.label_map import LabelMap, get_imagenet_lemmas
from vitproof.models.base import BaseClassifier
from vitproof.seeding import derive_seed


def build_protocol(
    classifier: BaseClassifier,
    datasets: AuditDatasets,
    config: AuditConfig,
    *,
    probe_names: tuple[str, ...],
    scored_datasets: AuditDatasets,
    run: Run | None,
    corrupter: DatasetCorrupter | None,
    precision: str,
) -> AuditProtocol:
    """Return the protocol of an audit of `classifier`, which is the model of `run` if that is given.

    `scored_datasets` is what remains of `datasets` without the model's training images.

    Raises:
        InputError: If `config.patch` does not fit the model's input size.
    """
    preprocessing, patch_size = classifier.preprocessing, classifier.patch_size
    has_patch_probe = "patch" in probe_names
    return AuditProtocol(
        model_name=classifier.name,
        model_fingerprint=classifier.compute_fingerprint(),
        class_count=len(classifier.label_map.names),
        stages=classifier.stages,
        patch_size=patch_size,
        preprocessing=preprocessing,
        precision=precision,
        seed=config.seed,
        probes=probe_names,
        is_synthetic=datasets.is_synthetic,
        datasets=_describe_datasets(datasets, scored_datasets, classifier.label_map, run),
        patch=resolve_patch_protocol(config.patch, preprocessing.size, patch_size) if has_patch_probe else None,
        corruption=_describe_corruptions(corrupter, config.corruption) if corrupter else None,
    )


def list_metric_names(conditions: Iterable[str], protocol: AuditProtocol) -> list[str]:
    """Return the names of the metrics that outcomes for `conditions` would yield, by scoring placeholder outcomes."""
    rows = np.arange(len(CUE_CONFLICT_CATEGORIES))
    placeholder_columns = {
        Column.IMAGE_KEY: rows.astype(np.uint64),
        Column.LABEL: dictionary_encode(rows, CUE_CONFLICT_CATEGORIES),
        **dict.fromkeys((Column.CORRECT, Column.IN_TOP5), np.ones(len(rows), bool)),
        **dict.fromkeys((Column.CONFIDENCE, Column.VALUE), np.full(len(rows), 0.5, np.float32)),
    }
    outcomes = {condition: build_outcome_table(condition, placeholder_columns) for condition in conditions}
    return list(score_outcomes(outcomes, protocol.mce_prefixes))


def _describe_corruptions(corrupter: DatasetCorrupter, config: CorruptionProbeConfig) -> CorruptionProtocol:
    return CorruptionProtocol(
        profile=corrupter.profile,
        sweep=config.sweep,
        jpeg_quality=corrupter.jpeg_quality,
        frost_source=corrupter.frost_fingerprint or "generated",
        subset=config.set,
    )


def _describe_datasets(
    datasets: AuditDatasets, scored_datasets: AuditDatasets, label_map: LabelMap, run: Run | None
) -> dict[str, DatasetMetadata]:
    selection_hashes = np.empty(0, np.uint64)
    if run and run.record.was_selected_on_validation:
        selection_hashes = read_content_hashes(run.directory).validated

    def describe_set(images: ImageSet, scored_images: ImageSet | None) -> DatasetMetadata:
        if scored_images is None:
            scored_images = images.select(np.zeros(len(images), bool))
        unscored_labels = np.setdiff1d(np.arange(len(images.class_names)), scored_images.labels)
        return DatasetMetadata(
            origin=images.origin,
            image_count=len(images),
            fingerprint=images.compute_fingerprint(),
            benchmark=identify_benchmark(images),
            has_logit_mask=requires_logit_mask(images, label_map),
            skipped_images=images.skipped_images,
            trained_image_count=0,
            selection_image_count=int(np.isin(scored_images.content_hashes, selection_hashes).sum()),
            excluded_image_count=len(images) - len(scored_images),
            group_count=scored_images.group_count if images.group_source else None,
            group_source=images.group_source,
            unscored_classes=tuple(images.class_names[label] for label in unscored_labels),
            bit_depth=images.bit_depth,
        )

    metadata_by_prefix = {
        prefix: describe_set(images, scored_datasets.sets_by_prefix.get(prefix))
        for prefix, images in datasets.sets_by_prefix.items()
    }
    if run and not label_map.is_imagenet:
        # A class of the run that the clean set lacks altogether is unscored too.
        scored_outputs = set(scored_datasets.clean.map_labels(label_map).tolist())
        unscored_classes = tuple(name for index, name in enumerate(label_map.names) if index not in scored_outputs)
        metadata_by_prefix["clean"] = dataclasses.replace(
            metadata_by_prefix["clean"], unscored_classes=unscored_classes
        )
    for name, benchmark in datasets.benchmarks.items():
        keys = sorted(benchmark.image_sets)
        scored_sets = scored_datasets.benchmarks[name].image_sets if name in scored_datasets.benchmarks else {}
        set_metadata = [describe_set(benchmark.image_sets[key], scored_sets.get(key)) for key in keys]
        has_imagenet_classes = all(
            get_imagenet_lemmas().keys() >= set(images.class_names) for images in benchmark.image_sets.values()
        )
        metadata_by_prefix[f"shift/{name}"] = dataclasses.replace(
            next(metadata for metadata in set_metadata if metadata.group_source),
            origin=benchmark.origin,
            fingerprint=f"{derive_seed(str(keys), *(metadata.fingerprint for metadata in set_metadata)):016x}",
            benchmark=f"{benchmark.layout} layout",
            skipped_images=tuple(image for metadata in set_metadata for image in metadata.skipped_images),
            condition_count=len(keys),
            supports_mce=has_imagenet_classes and label_map.is_imagenet,
        )
    if datasets.cue_conflict is not None:
        metadata_by_prefix["cue_conflict"] = describe_set(datasets.cue_conflict, datasets.cue_conflict)
    return metadata_by_prefix
