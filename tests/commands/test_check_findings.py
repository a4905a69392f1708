import re
import shutil
from unittest import mock

import numpy as np
import pytest
from data_samples import scan_source
from PIL import Image
from samples import (
    create_textured_image,
    create_tiny_model,
    save_model,
    snapshot_directory,
    write_class_directories,
    write_textured_directories,
)

from vitproof import InputError
from vitproof.commands.check import check
from vitproof.data import declared_groups
from vitproof.data.related_images import assign_copy_ids, find_leaks
from vitproof.report import dataset_page
from vitproof.training import label_errors


@pytest.fixture(autouse=True)
def missing_default_model(monkeypatch, tmp_path):
    monkeypatch.setattr(label_errors, "DEFAULT_MODEL", str(tmp_path / "missing-model"))


@pytest.fixture
def textured_directory(tmp_path):
    write_textured_directories(tmp_path / "data/train", 4)
    write_textured_directories(tmp_path / "data/val", 2, seed=1)
    return tmp_path / "data"


def write_resized_copy(source_path, target_path):
    Image.open(source_path).resize((64, 48)).save(target_path)


def write_video_table(path, videos, seed, column="video"):
    rng, lines = np.random.default_rng(seed), [f"path,label,{column}"]
    for video in videos:
        for frame in range(2):
            name = f"{path.stem}_{video}_{frame}.png"
            create_textured_image(rng).save(path.with_name(name))
            lines.append(f"{name},{'ab'[video % 2]},{video}")
    path.write_text("\n".join(lines))
    return path


def test_near_duplicates_are_notes_within_a_set_and_problems_between_sets(textured_directory):
    for index, target in enumerate(["train/a/copy.jpg", "train/b/conflict.jpg", "val/a/leak.jpg"]):
        write_resized_copy(textured_directory / f"train/a/{index}.png", textured_directory / target)
    report = check(textured_directory)
    assert "train has 1 near-duplicate(s):\n  a/copy.jpg ~ a/0.png" in report.notes
    assert "train has 1 near-duplicate(s) with conflicting labels:\n  b/conflict.jpg ~ a/1.png" in report.notes
    (problem,) = report.problems
    assert "1 image(s) of val have a near-duplicate in train" in problem
    assert "a/leak.jpg ~ a/2.png" in problem
    ungrouped_report = check(textured_directory, group="none")
    assert ungrouped_report.problems == ungrouped_report.notes == []


@pytest.mark.parametrize(("column", "group"), [("video", "auto"), ("reel", "reel"), ("reel", r"_(\d+)_")])
def test_declared_groups_are_noted_and_shared_ones_are_leaks(tmp_path, run_cli, column, group):
    train = write_video_table(tmp_path / "first.csv", range(6), 0, column)
    val = write_video_table(tmp_path / "second.csv", range(5, 9), 1, column)
    exit_code, stdout, _ = run_cli("check", train, "--val", val, "--group", group)
    assert exit_code == 2
    assert "The 12 images of data form 6 groups, by " in stdout
    assert "2 image(s) of val share a group" in stdout
    assert "second_5_0.png (b) ~ first_5_0.png (b)" in stdout


def test_leak_detection_computes_declared_groups_once_per_set(tmp_path):
    train = write_video_table(tmp_path / "first.csv", range(6), 0)
    val = write_video_table(tmp_path / "second.csv", range(5, 9), 1)
    source, target = assign_copy_ids({"train": scan_source(train), "val": scan_source(val)}, "auto").values()
    with mock.patch.object(declared_groups, "hash_column_values", wraps=declared_groups.hash_column_values) as spy:
        (finding,) = find_leaks(source, target, r"_(\d+)_")
    assert (finding.total_count, spy.call_count) == (2, 2)


def test_unknown_group_raises(textured_directory):
    with pytest.raises(InputError, match="neither a column"):
        check(textured_directory, group="patient")


def test_wrong_labels_are_found_in_every_split_only_with_out(tmp_path):
    class_names = ["blue", "green", "red"]
    model = save_model(create_tiny_model("plain", num_classes=3), tmp_path / "model", label_names=class_names)
    for seed, (split, image_count) in enumerate({"train": 10, "val": 3}.items()):
        directory = write_class_directories(tmp_path / "data" / split, dict.fromkeys(class_names, image_count), seed)
        (directory / "red/0.png").rename(directory / "blue/wrong.png")
    assert check(tmp_path / "data", model=model).suspect_labels == []
    report = check(tmp_path / "data", model=model, out=tmp_path / "out")
    assert report.passed
    assert [(each.set_name, each.name, each.label, each.prediction) for each in report.suspect_labels] == [
        ("train", "blue/wrong.png", "blue", "red"),
        ("val", "blue/wrong.png", "blue", "red"),
    ]
    assert (tmp_path / "out/report.html").read_text().count("predicted red") == 2


def test_class_with_one_group_is_not_suspect(tmp_path, monkeypatch, model_directory):
    monkeypatch.setattr(label_errors, "DEFAULT_MODEL", model_directory)
    directory = write_class_directories(tmp_path / "data", {"blue": 6, "green": 1, "red": 6})
    report = check(directory, out=tmp_path / "out")
    assert report.suspect_labels == []
    assert any("labels of 1 image(s) of data were not checked" in note for note in report.notes)


def test_folds_keep_groups_together_and_are_stratified():
    group_ids = np.random.default_rng(0).permutation(10).repeat(3)
    folds = label_errors.assign_folds(group_ids, np.arange(30) // 15).reshape(2, 5, 3)
    assert (folds == folds[..., :1]).all()
    assert (np.sort(folds[..., 0]) == np.arange(5)).all()


def test_page_is_escaped_capped_and_written_without_a_model(tmp_path, monkeypatch, textured_directory):
    monkeypatch.setattr(dataset_page, "_MAX_GALLERY_IMAGE_COUNT", 4)
    (textured_directory / "train/a").rename(textured_directory / 'train/"><script>')
    shutil.copytree(textured_directory / 'train/"><script>', textured_directory / 'val/"><script>')
    report = check(textured_directory, group="none", out=tmp_path / "out")
    assert any(note.startswith("Labels were not checked.") for note in report.notes)
    page = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert "Labels were not checked." in page
    assert len(re.findall('<img src="data:image/jpeg', page)) == 4
    assert "Showing 2 of 4." in page
    assert f">{textured_directory / 'val'}</td>" in page


def test_out_replaces_only_the_output_of_check(tmp_path, textured_directory, run_cli):
    for source in (textured_directory, textured_directory / "train"):
        assert run_cli("check", source, "--out", tmp_path / "out")[0] == 0
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/report.html").write_text("user content")
    expected_files = snapshot_directory(tmp_path / "documents")
    with pytest.raises(InputError, match="already contains other files"):
        check(textured_directory, out=tmp_path / "documents")
    assert snapshot_directory(tmp_path / "documents") == expected_files


def test_page_is_written_for_a_set_without_readable_images(tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\na.png,red\nb.png,blue\n")
    assert not check(tmp_path / "labels.csv", out=tmp_path / "out").passed
    assert "2 image(s) cannot be read" in (tmp_path / "out/report.html").read_text()


def test_label_check_is_reported_as_unreliable_if_classes_are_inseparable(tmp_path, monkeypatch, model_directory):
    monkeypatch.setattr(label_errors, "DEFAULT_MODEL", model_directory)
    directory = write_class_directories(tmp_path / "data", dict.fromkeys("abcd", 5))
    notes = check(directory, out=tmp_path / "out").notes
    assert any(note.startswith("The label check of data is unreliable") for note in notes)
