import pytest

from vitproof.analysis.verdict import build_verdict
from vitproof.artifacts.comparison import ContenderRecord


@pytest.mark.parametrize(
    ("shift_interval", "clean_interval", "expected_outcome", "expected_text"),
    [
        ((0.01, 0.05), (-0.01, 0.01), "better", "candidate is more robust than baseline."),
        ((0.01, 0.05), (-0.03, -0.01), "better", "candidate costs clean accuracy"),
        ((-0.05, -0.01), (-0.01, 0.01), "worse", "candidate is less robust than baseline."),
        ((-0.01, 0.09), (-0.01, 0.01), "no clear difference", "no clear difference"),
        (None, (0.01, 0.02), "not measured", "was not measured"),
    ],
)
def test_interval_signs_determine_outcome_and_headline(shift_interval, clean_interval, expected_outcome, expected_text):
    intervals = {"clean/top1": clean_interval}
    if shift_interval:
        intervals |= {"shift/sketch/top1": shift_interval, "robustness/top1": shift_interval}
    differences = {
        metric_name: {"value": (low + high) / 2, "low": low, "high": high}
        for metric_name, (low, high) in intervals.items()
    }
    contender = ContenderRecord(audit_paths=[], seeds=[0, 1, 2], training_seconds=5, metrics={})
    verdict = build_verdict("candidate", "baseline", differences, {"baseline": contender, "candidate": contender})
    assert verdict.outcome == expected_outcome
    assert expected_text in verdict.headline
