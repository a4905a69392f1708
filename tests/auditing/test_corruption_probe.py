import pytest

import vitproof
from vitproof import InputError


@pytest.fixture(scope="module")
def audits_by_subset(tmp_path_factory, trained_run, shift_image_directory):
    """One audit of `run` for each of two values of `corruption.set`."""
    arguments = {"model": trained_run, "probes": "corruption", "limit": 6}
    return {
        subset: vitproof.audit(
            shift_image_directory, tmp_path_factory.mktemp(subset), corruption={"set": subset}, **arguments
        )
        for subset in ("all", "extra")
    }


def test_subset_metric_equals_that_of_all_corruptions(audits_by_subset):
    actual = audits_by_subset["extra"].metrics["corruption/group/extra/top1"]
    expected = audits_by_subset["all"].metrics["corruption/group/extra/top1"]
    assert actual == expected


def test_subset_audit_reports_only_its_corruptions(audits_by_subset):
    audit = audits_by_subset["extra"]
    assert audit.metrics.keys().isdisjoint({"corruption/mean/top1", "corruption/main/top1", "corruption/fog/top1"})
    assert "The 4 extra ones" in (audit.directory / "report.html").read_text()


def test_subset_metric_is_robustness_metric_of_comparison(tmp_path, audits_by_subset):
    comparison = vitproof.compare([audits_by_subset["extra"]] * 2, tmp_path)
    (candidate,) = comparison.summary["comparisons"].values()
    assert candidate["differences"]["robustness/top1"] == candidate["differences"]["corruption/group/extra/top1"]


def test_audits_of_different_subsets_cannot_be_compared(tmp_path, audits_by_subset):
    with pytest.raises(InputError, match=r"corruption\.set"):
        vitproof.compare([audits_by_subset["all"], audits_by_subset["extra"]], tmp_path)
