"""Which audits form one contender, and which audits and metrics can be paired."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from vitproof.artifacts.audit import AUDIT_SUBDIRECTORY, Audit, AuditProtocol
from vitproof.artifacts.output_directory import diff_mappings
from vitproof.config.identity import differ_only_by_seed
from vitproof.errors import InputError, format_truncated_list

type AuditGroups = dict[str, list[Audit]]
"""The audits of each contender, one per seed. The first contender is the baseline."""


def group_audits(audits: Sequence[Audit]) -> AuditGroups:
    """Group the `audits` of runs that differ only by seed, unless that would leave a single contender."""
    groups: list[list[Audit]] = []
    for audit in audits:
        if group := next((group for group in groups if all(_are_replicates(audit, other) for other in group)), None):
            group.append(audit)
        else:
            groups.append([audit])
    if len(groups) == 1:
        groups = [[audit] for audit in audits]
    return dict(zip(_name_contenders([group[0] for group in groups]), groups, strict=True))


def require_pairable(audits: Sequence[Audit]) -> None:
    """Raise InputError if one of `audits` measured a condition of the first audit on other inputs."""
    baseline, *other_audits = audits
    for audit in other_audits:
        first, second = _get_pairing_inputs(baseline.record.protocol), _get_pairing_inputs(audit.record.protocol)
        if differences := diff_common_keys(first, second):
            raise InputError(
                f"{baseline.directory} and {audit.directory} cannot be paired. They differ in: "
                f"{format_truncated_list(differences, 5)}. "
                "Audit both on the same data, with the same --limit, --seed and corruption settings."
            )


def diff_common_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Describe the differences between `first` and `second` under the top-level keys that both have."""
    keys = [key for key in first if key in second]
    return diff_mappings({key: first[key] for key in keys}, {key: second[key] for key in keys})


def select_comparable_metrics(
    audits: Sequence[Audit], paired_names: Collection[str], dataset_exclusion_reasons: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the metrics that have the same meaning in all `audits`, and a note on each excluded family of metrics.

    `paired_names` are the metrics that every audit has on the common images. `dataset_exclusion_reasons` explains each
    dataset that has none.
    """
    protocols = [audit.record.protocol for audit in audits]
    exclusion_reasons = dict(dataset_exclusion_reasons)
    if "cue_conflict" in exclusion_reasons:
        exclusion_reasons["shape_bias"] = exclusion_reasons["cue_conflict"]
    if len({protocol.preprocessing.size for protocol in protocols}) > 1:
        exclusion_reasons["patch"] = "a tile covers a different fraction of each model's input"
    if len({protocol.stages for protocol in protocols if protocol.stages}) > 1:
        exclusion_reasons["redundancy"] = "the models have different layers"
    elif not all(protocol.stages for protocol in protocols) and any(protocol.stages for protocol in protocols):
        exclusion_reasons["redundancy"] = "the blocks of one model are not accessible"
    all_names = list(dict.fromkeys(name for audit in audits for name in audit.metrics))
    comparable_names = [
        name for name in all_names if _get_metric_family(name) not in exclusion_reasons and name in paired_names
    ]
    excluded_families = {*map(_get_metric_family, all_names), *dataset_exclusion_reasons}
    excluded_families -= set(map(_get_metric_family, comparable_names))
    notes = [f"{family}: {exclusion_reasons.get(family, 'not in every audit')}" for family in sorted(excluded_families)]
    return comparable_names, notes


def _are_replicates(first_audit: Audit, second_audit: Audit) -> bool:
    first, second = first_audit.record.run, second_audit.record.run
    return (
        first is not None
        and second is not None
        and first.seed != second.seed
        and first.data.train_fingerprint == second.data.train_fingerprint
        and differ_only_by_seed(first.recipe, second.recipe)
    )


def _name_contenders(audits: Sequence[Audit]) -> list[str]:
    """Name `audits` by the first scheme that is unique: recipe or model, directory name, or numbered path."""
    directories = [audit.directory.resolve() for audit in audits]
    naming_schemes = (
        [audit.record.run.recipe_name if audit.record.run else audit.record.protocol.model_name for audit in audits],
        [
            directory.parent.name if directory.name == AUDIT_SUBDIRECTORY else directory.name
            for directory in directories
        ],
        [f"{audit.directory} ({index})" for index, audit in enumerate(audits, start=1)],
    )
    return next(names for names in naming_schemes if len(set(names)) == len(names))


def _get_pairing_inputs(protocol: AuditProtocol) -> dict[str, Any]:
    inputs: dict[str, Any] = {
        prefix: {"number of images": metadata.image_count, "images and labels": metadata.fingerprint}
        for prefix, metadata in protocol.datasets.items()
    }
    return (
        inputs
        | {"seed": protocol.seed}
        | ({"corruption": protocol.corruption.to_dict()} if protocol.corruption else {})
    )


def _get_metric_family(name: str) -> str:
    return "/".join(name.split("/")[: 2 if name.startswith("shift/") else 1])
