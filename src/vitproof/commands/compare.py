"""The `compare` command, which estimates the paired differences between audits."""

import os
from collections.abc import Sequence
from pathlib import Path

from vitproof.analysis.comparison import compare_groups, list_difference_names
from vitproof.analysis.image_selection import get_dataset_prefix
from vitproof.analysis.metrics import ROBUSTNESS_METRIC
from vitproof.analysis.pairing import group_audits, require_pairable
from vitproof.artifacts.audit import Audit
from vitproof.artifacts.comparison import Comparison
from vitproof.artifacts.manifests import build_compare_manifest
from vitproof.artifacts.output_directory import check_manifest, lock_output_directory
from vitproof.config.gates import Gate, check_gate_metrics, parse_gates
from vitproof.errors import InputError
from vitproof.report.pages import write_comparison_report


def compare(
    audits: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], *, gates: Sequence[str] = ()
) -> Comparison:
    """Compare audits of the same images with the first, write a report, and print its summary.

    Args:
        audits: At least two audit directories. Runs that differ only by seed form one contender.
        out: The output directory. It must be new, empty, or the output of the same call.
        gates: Conditions on each difference from the baseline, such as `"clean/top1>=-0.01"`.

    Returns:
        The finished comparison.

    Raises:
        InputError: If an audit is missing or corrupt, or the audits scored different inputs.
    """
    output_directory, parsed_gates = Path(out).expanduser(), parse_gates(gates)
    if isinstance(audits, str | os.PathLike) or len(audits) < 2:
        raise InputError("A comparison requires at least two audits.")
    opened_audits = [Audit.open(Path(path).expanduser()) for path in audits]
    require_pairable(opened_audits)
    manifest = build_compare_manifest([audit.record.protocol for audit in opened_audits])
    check_manifest(output_directory, manifest)
    _check_gates(parsed_gates, opened_audits)
    groups = group_audits(opened_audits)
    record = compare_groups(groups, output_directory, parsed_gates)
    with lock_output_directory(output_directory, manifest):
        comparison = Comparison.write(output_directory, record)
        write_comparison_report(comparison, groups)
    return comparison


def _check_gates(gates: Sequence[Gate], audits: Sequence[Audit]) -> None:
    """Raise InputError for a gate on an unknown metric. A gate on a set without scored images fails later instead."""
    metric_names = [name for name in audits[0].metrics if all(name in audit.metrics for audit in audits)]
    unscored_prefixes = set.intersection(*(set(audit.record.protocol.datasets) for audit in audits))
    unscored_prefixes.difference_update(map(get_dataset_prefix, metric_names))
    known_names = list_difference_names(metric_names)
    if any(prefix.startswith("shift/") for prefix in unscored_prefixes):
        known_names.append(ROBUSTNESS_METRIC)
    check_gate_metrics(
        [gate for gate in gates if get_dataset_prefix(gate.metric) not in unscored_prefixes], known_names
    )
