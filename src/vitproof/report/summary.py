"""The summary sentences and the warnings of an audit."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vitproof.analysis.metrics import find_corruption_metric, find_shift_metrics
from vitproof.analysis.verdict import get_shift_display_name
from vitproof.artifacts.audit import Audit, Estimate
from vitproof.corruptions import NAMES
from vitproof.report.series import get_metrics_by_prefix

_MAX_FINDINGS = 3
# Added to the priority of an accuracy loss under shift, so that it outranks the other findings.
_SHIFT_PRIORITY = 1

type _Metrics = Mapping[str, Estimate]


class _Finding(NamedTuple):
    priority: float
    sentence: str


def summarize_audit(audit: Audit) -> list[str]:
    """Return a sentence on clean accuracy, followed by the findings of `audit` with the highest priority."""
    metrics = audit.metrics
    top1 = metrics["clean/top1"]
    accuracy = top1["value"]
    first_sentence = (
        f"The model gets {accuracy:.1%} of {top1['n']:,} clean images right "
        f"(95% interval {top1['low']:.1%} to {top1['high']:.1%})."
    )
    if accuracy - (balanced_accuracy := metrics["clean/balanced_accuracy"]["value"]) > 0.05:
        first_sentence += f" Small classes do worse: with every class weighted equally it is {balanced_accuracy:.1%}."
    findings = [
        *_describe_shifts(metrics, accuracy),
        *_describe_corruptions(metrics, accuracy),
        *_describe_patch_views(metrics, accuracy, audit.record.protocol.class_count),
        *_describe_shape_bias(metrics),
        *_describe_calibration(metrics),
    ]
    findings.sort(key=lambda finding: -finding.priority)
    return [first_sentence, *(finding.sentence for finding in findings[:_MAX_FINDINGS])]


def collect_warnings(audit: Audit) -> list[str]:
    """Return a warning for each factor that biases or limits the scores of `audit`."""
    protocol, run, warnings = audit.record.protocol, audit.record.run, []
    if protocol.is_synthetic:
        warnings.append("These are synthetic demo images. The results say nothing about real photographs.")
    for prefix, metadata in protocol.datasets.items():
        name = prefix.removeprefix("shift/")
        if metadata.trained_image_count:
            warnings.append(
                f"{metadata.trained_image_count:,} of the {metadata.image_count:,} {name} images were also trained on, "
                "so scores on that set are too high."
            )
        if metadata.selection_image_count:
            warnings.append(
                f"{metadata.selection_image_count:,} of the {name} images also selected this run's settings or epoch, "
                "so scores on that set are biased upwards. `harden` uses separate images for selection."
            )
        if metadata.skipped_images:
            warnings.append(f"{len(metadata.skipped_images):,} unreadable {name} image(s) were left out.")
    if run and run.data.skipped_images:
        warnings.append(
            f"{len(run.data.skipped_images):,} unreadable image(s) were left out of training and validation."
        )
    clean = protocol.datasets["clean"]
    if run and run.data.leaked_val_image_count and not (clean.trained_image_count or clean.excluded_image_count):
        warnings.append(f"{run.data.leaked_val_image_count:,} validation image(s) were also trained on.")
    return warnings


def describe_skipped_probes(audit: Audit) -> list[str]:
    """Return a sentence on each probe that the model of `audit` does not support."""
    return [f"Skipped the {name} probe: it {reason}." for name, reason in (audit.record.skipped_probes or {}).items()]


def _format_accuracy_change(accuracy: float, clean_accuracy: float) -> str:
    direction = "below" if accuracy <= clean_accuracy else "above"
    return f"{accuracy:.1%}, {100 * abs(clean_accuracy - accuracy):.1f} points {direction} clean"


def _describe_shifts(metrics: _Metrics, clean_accuracy: float) -> Iterator[_Finding]:
    if names := [name for name in find_shift_metrics(metrics) if name.startswith("shift/")]:
        accuracy, worst_name = min(((metrics[name]["value"], name) for name in names), key=lambda pair: pair[0])
        qualifier = f", the hardest of {len(names)} shift sets," if len(names) > 1 else ""
        change = _format_accuracy_change(accuracy, clean_accuracy)
        yield _Finding(
            clean_accuracy - accuracy + _SHIFT_PRIORITY,
            f"On {get_shift_display_name(worst_name)}{qualifier} accuracy is {change}.",
        )


def _describe_corruptions(metrics: _Metrics, clean_accuracy: float) -> Iterator[_Finding]:
    if metric := find_corruption_metric(metrics):
        accuracy = metrics[metric]["value"]
        estimates = {name.replace("_", " "): metrics.get(f"corruption/{name}/top1") for name in NAMES}
        worst_corruptions = sorted((estimate["value"], title) for title, estimate in estimates.items() if estimate)[:2]
        worst_description = " and ".join(f"{title} ({value:.0%})" for value, title in worst_corruptions)
        change = _format_accuracy_change(accuracy, clean_accuracy)
        yield _Finding(
            clean_accuracy - accuracy + _SHIFT_PRIORITY,
            f"On {get_shift_display_name(metric)} accuracy is {change}. It is lowest under {worst_description}.",
        )


def _describe_patch_views(metrics: _Metrics, clean_accuracy: float, class_count: int) -> Iterator[_Finding]:
    """Describe shuffle or rotate at the smallest tile size, whichever leaves the model more confident."""
    conditions = [
        f"patch/{view}/{min(estimates):g}"
        for view in ("shuffle", "rotate")
        if (estimates := get_metrics_by_prefix(metrics, f"patch/{view}", "/top1"))
    ]
    if not conditions:
        return
    condition = max(conditions, key=lambda condition: metrics[f"{condition}/confidence"]["value"])
    _, view, tile_size = condition.split("/")
    accuracy, confidence = metrics[f"{condition}/top1"], metrics[f"{condition}/confidence"]["value"]
    chance_accuracy = 1 / class_count
    if (
        accuracy["value"] < chance_accuracy + (clean_accuracy - chance_accuracy) / 3
        or accuracy["low"] <= chance_accuracy
    ):
        interpretation = "It shows little reliance on"
    elif confidence < chance_accuracy + 0.15:
        interpretation = "It notices, but does not trust,"
    else:
        interpretation = "It relies on"
    yield _Finding(
        confidence - chance_accuracy,
        f"With its {tile_size} px tiles {view}d, an image is classified correctly {accuracy['value']:.0%} "
        f"of the time (chance is {chance_accuracy:.1%}), at {confidence:.0%} mean confidence. "
        f"{interpretation} local features that survive when shapes are destroyed.",
    )


def _describe_shape_bias(metrics: _Metrics) -> Iterator[_Finding]:
    if "shape_bias" in metrics:
        shape_bias = metrics["shape_bias"]["value"]
        yield _Finding(
            1 - shape_bias,
            f"When shape and texture disagree, it follows the shape in {shape_bias:.0%} of its decisions.",
        )


def _describe_calibration(metrics: _Metrics) -> Iterator[_Finding]:
    """Describe the set with the largest calibration error."""
    prefixes = [name.removesuffix("/ece") for name in metrics if name.endswith("/ece")]
    prefix = max(prefixes, key=lambda prefix: metrics[f"{prefix}/ece"]["value"])
    error, confidence = metrics[f"{prefix}/ece"], metrics[f"{prefix}/confidence"]["value"]
    direction = "overconfident" if confidence > metrics[f"{prefix}/top1"]["value"] else "underconfident"
    interpretation = f"It is {direction}" if error["low"] > 0.02 else "Its confidence shows no clear miscalibration"
    if len(prefixes) > 1:
        name = "clean images" if prefix == "clean" else prefix.removeprefix("shift/")
        interpretation += f" on {name}, the worst calibrated of {len(prefixes)} sets"
    yield _Finding(
        error["value"],
        f"{interpretation}: mean confidence is {confidence:.1%}, calibration error {error['value']:.1%}.",
    )
