"""What reports, console summaries and model cards say about the scored images."""

import html
import shutil

import numpy as np
from audit_samples import IMAGE_INDICES, write_audit

import vitproof
from vitproof.artifacts.outcomes import Column, get_column
from vitproof.artifacts.scored_images import ScoredImages, write_scored_images
from vitproof.exporting.model_card import render_model_card
from vitproof.models.loading import load_classifier
from vitproof.report.class_scores import find_least_accurate_classes
from vitproof.report.pages import write_audit_report
from vitproof.report.summary import collect_warnings, summarize_audit


def test_outputs_describe_groups_exclusions_and_unscored_classes(tmp_path, capsys, model_directory):
    audit = write_audit(
        tmp_path,
        {"clean": IMAGE_INDICES < 30, "shift/night": True},
        scored={"clean": range(40), "shift/night": []},
        group_ids=IMAGE_INDICES // 5,
        metadata={"clean": {"unscored_classes": ("house",)}},
    )
    write_audit_report(audit)
    page = html.unescape((tmp_path / "report.html").read_text())
    model_card = render_model_card(load_classifier(model_directory), audit, "timm")
    for text in (page, model_card, capsys.readouterr().out):
        assert "The 40 scored clean images form 8 groups of related images (grouped by column 'track')" in text
        assert "20 of the 60 clean images were left out, because the model was trained on them or on related" in text
        assert "All 60 night images were left out" in text
        assert ": house." in text
    assert all("with the group of related images as the unit" in text for text in (page, model_card))
    assert list(find_least_accurate_classes(audit).rows) == ["cat", "dog"]


def test_comparison_of_all_probes_renders_with_different_scored_images(tmp_path, trained_run, shift_image_directory):
    audit = vitproof.audit(shift_image_directory, tmp_path / "a", model=trained_run)
    keys = get_column(audit.read_outcomes("clean")["clean"], Column.IMAGE_KEY)
    other_directory = shutil.copytree(audit.directory, tmp_path / "b")
    write_scored_images(other_directory, {"clean": ScoredImages(keys[-6:], np.arange(6, dtype=np.uint64) // 2)})
    differences = vitproof.compare([audit, other_directory], tmp_path / "out").record.candidates["b"].differences
    for name in ("clean/top1", "patch/shuffle/8/top1", "corruption/mean/top1", "redundancy/head_distance/mean"):
        assert (differences[name]["value"], differences[name]["n"]) == (0, 6)


def test_independent_images_need_no_note(tmp_path):
    write_audit_report(write_audit(tmp_path, {"clean": True}))
    page = (tmp_path / "report.html").read_text()
    assert "with the image as the unit" in page
    assert "related images" not in page


def test_format1_audit_warns_of_scored_training_images(tmp_path):
    audit = write_audit(tmp_path, {"clean": True}, scored="format1", metadata={"clean": {"trained_image_count": 12}})
    assert "12 of the 60 clean images were also trained on" in collect_warnings(audit)[0]


def test_calibration_sentence_describes_the_worst_set(tmp_path):
    audit = write_audit(tmp_path, {"clean": True, "shift/night": False, "shift/fog": True})
    expected = "It is overconfident on night, the worst calibrated of 3 sets: mean confidence is 79.8%, calibration"
    assert f"{expected} error 79.8%." in summarize_audit(audit)
