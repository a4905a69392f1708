"""Evaluation of gates against metrics."""

from collections.abc import Mapping

from vitproof.artifacts.audit import DatasetMetadata, Estimate, GateResult
from vitproof.config.gates import Gate
from vitproof.errors import format_truncated_list


def evaluate_gate(
    gate: Gate,
    metrics: Mapping[str, Estimate],
    datasets: Mapping[str, DatasetMetadata],
    *,
    description_suffix: str = "",
) -> GateResult:
    """Test `gate` against `metrics`, which were measured on `datasets`.

    The gate fails if its metric has no value, as for a set without scored images. It also fails if its metric is a
    balanced accuracy that omits a class, and then its description names the classes.
    """
    description = gate.expression + description_suffix
    if gate.metric not in metrics:
        return GateResult(description=description, value=None, passed=False)
    value = metrics[gate.metric][gate.statistic]
    prefix, _, measure = gate.metric.rpartition("/")
    if measure == "balanced_accuracy" and prefix in datasets and (class_names := datasets[prefix].unscored_classes):
        description += f" (classes without a scored image: {format_truncated_list(class_names)})"
        return GateResult(description=description, value=value, passed=False)
    return GateResult(description=description, value=value, passed=gate.is_satisfied_by(value))
