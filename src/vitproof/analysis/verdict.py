"""The verdict of a comparison: whether a candidate is more robust than the baseline, in sentences."""

from collections.abc import Mapping, Sequence

from vitproof.analysis.metrics import MAIN_CORRUPTION_METRIC, ROBUSTNESS_METRIC, find_shift_metrics
from vitproof.artifacts.audit import Estimate
from vitproof.artifacts.comparison import ContenderRecord, Verdict

_CORRUPTION_DISPLAY_NAMES = {
    "corruption/mean/top1": "corrupted images",
    MAIN_CORRUPTION_METRIC: "the 15 main corruptions",
    "corruption/group/extra/top1": "the 4 extra corruptions",
}
_OUTCOME_BY_SIGN = {0: "no clear difference", 1: "better", -1: "worse"}
_CLEAN_EFFECT_BY_SIGN = {0: "no clear cost", 1: "a gain", -1: "a cost"}


def build_verdict(
    candidate_name: str,
    baseline_name: str,
    differences: Mapping[str, Estimate],
    contenders: Mapping[str, ContenderRecord],
    confounders: Sequence[str] = (),
) -> Verdict:
    """Return the verdict on the `differences` of one candidate from the baseline.

    Args:
        candidate_name: The candidate's key in `contenders`.
        baseline_name: The baseline's key in `contenders`.
        differences: Candidate minus baseline, by metric.
        contenders: The seeds and training time of each contender.
        confounders: Descriptions of the other differences between the two.
    """
    baseline, candidate = contenders[baseline_name], contenders[candidate_name]
    covers_seed_noise = len(baseline.seeds) > 1 and len(candidate.seeds) > 1
    if find_shift_metrics(differences):
        outcome = _OUTCOME_BY_SIGN[get_significant_sign(differences[ROBUSTNESS_METRIC])]
        is_single_run = bool(candidate.seeds) and not covers_seed_noise
        headline = _format_robustness_headline(candidate_name, baseline_name, differences, is_single_run)
        details = _format_shift_details(differences)
    else:
        outcome = "not measured"
        headline = f"The robustness of {candidate_name} against {baseline_name} was not measured"
        details = ["Add a shift set or the corruption probe to measure it."]

    clean_difference = differences["clean/top1"]
    clean_sign = get_significant_sign(clean_difference)
    headline += {
        0: ".",
        1: f"; {candidate_name} is more accurate on clean images.",
        -1: f"; {candidate_name} costs clean accuracy.",
    }[clean_sign]
    details.append(
        f"Clean accuracy: {_CLEAN_EFFECT_BY_SIGN[clean_sign]}, {format_percentage_points(clean_difference)}."
    )
    if confounders:
        details.append(f"Any of these may explain a difference: {', '.join(confounders)}.")
    if baseline.training_seconds and candidate.training_seconds:
        details.append(
            f"Training took {format_duration(candidate.training_seconds)} against "
            f"{format_duration(baseline.training_seconds)}, "
            f"{candidate.training_seconds / baseline.training_seconds:.1f} times as long."
        )
    if covers_seed_noise:
        seed_counts = " and ".join(dict.fromkeys(str(len(contender.seeds)) for contender in (baseline, candidate)))
        details.append(f"The intervals cover both the choice of images and seed noise ({seed_counts} seeds).")
    elif not (baseline.seeds and candidate.seeds):
        details.append("The intervals cover the choice of images. They describe these two models, not other seeds.")
    else:
        details.append(
            "With one seed, seed noise is not covered: the intervals cover only the choice of images, and another seed "
            "can move accuracy under shift by several points. To cover it, run harden with --seeds 0 1 2."
        )
    return Verdict(outcome=outcome, headline=headline, details=details)


def get_significant_sign(difference: Estimate) -> int:
    """Return the sign of `difference` if its interval excludes zero, and otherwise 0."""
    return int(difference["low"] > 0) - int(difference["high"] < 0)


def format_percentage_points(difference: Estimate) -> str:
    """Format a `difference` of fractions, and its interval, in percentage points."""
    value, low, high = 100 * difference["value"], 100 * difference["low"], 100 * difference["high"]
    return f"{value:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def get_shift_display_name(metric_name: str) -> str:
    """Return the display name of the images on which the shift metric `metric_name` is measured."""
    return _CORRUPTION_DISPLAY_NAMES.get(metric_name) or metric_name.split("/")[1]


def _format_robustness_headline(
    candidate_name: str, baseline_name: str, differences: Mapping[str, Estimate], is_single_run: bool
) -> str:
    sign = get_significant_sign(differences[ROBUSTNESS_METRIC])
    if sign == 0:
        return f"There is no clear difference in robustness between {candidate_name} and {baseline_name}"
    headline = f"{candidate_name} is {'more' if sign > 0 else 'less'} robust than {baseline_name}"
    if is_single_run:
        headline += " in this run"
    opposing_metrics = [
        name for name in find_shift_metrics(differences) if get_significant_sign(differences[name]) == -sign
    ]
    if opposing_metrics:
        headline += f", but {_OUTCOME_BY_SIGN[-sign]} on {' and '.join(map(get_shift_display_name, opposing_metrics))}"
    return headline


def _format_shift_details(differences: Mapping[str, Estimate]) -> list[str]:
    shift_metrics = find_shift_metrics(differences)
    display_names = list(map(get_shift_display_name, shift_metrics))
    mean_difference = format_percentage_points(differences[ROBUSTNESS_METRIC])
    if len(display_names) == 1:
        return [f"Accuracy on {display_names[0]}: {mean_difference}."]
    details = [f"Accuracy averaged over {', '.join(display_names[:-1])} and {display_names[-1]}: {mean_difference}."]
    for display_name, name in zip(display_names, shift_metrics, strict=True):
        outcome = _OUTCOME_BY_SIGN[get_significant_sign(differences[name])]
        details.append(f"On {display_name}: {outcome}, {format_percentage_points(differences[name])}.")
    return details
