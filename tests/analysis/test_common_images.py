"""Comparisons of audits that scored different images of the same sets."""

import numpy as np
import pytest
from audit_samples import IMAGE_INDICES, create_outcomes, write_audit

import vitproof
from vitproof import InputError


def compare_audits(directory, gates=()):
    return vitproof.compare([directory / "a", directory / "b"], directory / "out", gates=gates)


def test_candidate_gains_nothing_from_its_training_images(tmp_path, capsys):
    write_audit(tmp_path / "a", {"clean": True, "shift/night": IMAGE_INDICES >= 40})
    write_audit(tmp_path / "b", {"clean": True, "shift/night": True}, scored={"shift/night": range(40, 60)})
    comparison = compare_audits(tmp_path, ["robustness/top1.low>0", "shift/night/balanced_accuracy>=-0.5"])
    difference = comparison.record.candidates["b"].differences["robustness/top1"]
    assert (difference["value"], difference["n"]) == (0, 20)
    assert [gate.passed for gate in comparison.record.gates] == [False, False]
    assert comparison.record.gates[1].description.endswith("(b - a) (classes without a scored image: cat, dog)")
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "40 of the 60 night images were left out, because at least one model was trained on them" in text


@pytest.mark.parametrize(("first_indices", "second_indices"), [(range(60), []), ([], []), (range(30), range(30, 60))])
def test_set_without_common_images_has_no_score_and_fails_its_gates(tmp_path, first_indices, second_indices):
    sets = {"clean": True, "shift/night": True}
    write_audit(tmp_path / "a", sets, scored={"shift/night": first_indices})
    write_audit(tmp_path / "b", sets, scored={"shift/night": second_indices})
    record = compare_audits(tmp_path, ["shift/night/top1>=-1", "robustness/top1>=-1"]).record
    assert [(gate.value, gate.passed) for gate in record.gates] == [(None, False)] * 2
    assert record.candidates["b"].verdict.outcome == "not measured"
    assert record.exclusion_notes == ["shift/night: every image was left out of at least one audit, so it has no score"]
    with pytest.raises(InputError, match="not measured"):
        compare_audits(tmp_path, ["shift/day/top1>=0"])


def test_format1_shift_set_with_training_images_is_left_out_of_robustness(tmp_path):
    write_audit(tmp_path / "a", {"clean": True, "shift/night": False, "shift/fog": IMAGE_INDICES >= 6})
    sets, metadata = (
        {"clean": True, "shift/night": True, "shift/fog": True},
        {"shift/night": {"trained_image_count": 5}},
    )
    write_audit(tmp_path / "b", sets, scored="format1", metadata=metadata)
    record = compare_audits(tmp_path).record
    assert record.candidates["b"].differences["robustness/top1"]["value"] == pytest.approx(0.1)
    assert record.exclusion_notes[0].startswith("shift/night: ")
    assert "Audit that model again" in record.exclusion_notes[0]


def test_audits_without_common_clean_image_are_refused(tmp_path):
    write_audit(tmp_path / "a", {"clean": True}, scored={"clean": range(30)})
    write_audit(tmp_path / "b", {"clean": True}, scored={"clean": range(30, 60)})
    with pytest.raises(InputError, match="No clean image was scored in all of"):
        compare_audits(tmp_path)
    assert not (tmp_path / "out").exists()


def test_groups_are_the_join_of_both_partitions(tmp_path):
    # Pairs, and pairs that are offset by one image, chain into one group per block of 10.
    write_audit(tmp_path / "a", {"clean": True}, group_ids=IMAGE_INDICES // 2)
    write_audit(tmp_path / "b", {"clean": True}, group_ids=IMAGE_INDICES // 10 * 10 + (IMAGE_INDICES % 10 + 1) // 2)
    record = compare_audits(tmp_path).record
    assert record.datasets["clean"].group_count == 6
    assert record.contenders["a"].metrics["clean/top1"]["low"] == pytest.approx(6 / (6 + 2.5706**2), abs=1e-4)


def test_redundancy_is_paired_on_the_common_sample(tmp_path):
    condition = "redundancy/head_distance/1"
    for name, start in (("a", 0), ("b", 5)):
        steps = {"redundancy": [create_outcomes(condition, True, np.arange(start, start + 20))]}
        write_audit(tmp_path / name, {"clean": True}, scored={"clean": range(start, 60)}, steps=steps)
    difference = compare_audits(tmp_path).record.candidates["b"].differences[condition]
    assert (difference["value"], difference["n"]) == (0, 15)
