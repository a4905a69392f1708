import shutil

import pytest
from samples import write_class_directories

from vitproof.commands.check import check


@pytest.fixture
def data_directory(tmp_path):
    write_class_directories(tmp_path / "data/train", {"blue": 4, "green": 5, "red": 6})
    write_class_directories(tmp_path / "data/val", {"blue": 2, "green": 2, "red": 3}, seed=1)
    return tmp_path / "data"


@pytest.fixture
def run_check(capsys):
    """A function that calls `check` and returns `passed` and the standard output, with whitespace collapsed."""

    def run_and_capture(*arguments, **options):
        passed = check(*arguments, **options).passed
        return passed, " ".join(capsys.readouterr().out.split())

    return run_and_capture


def test_valid_data_passes_and_prints_class_counts(tmp_path, data_directory, run_check):
    (data_directory / "val/red").rename(data_directory / "val/Red")
    shift_directory = write_class_directories(tmp_path / "night", {"blue": 1, "green": 1, "red": 1}, seed=2)
    passed, output = run_check(data_directory, shift={"night": shift_directory})
    assert passed
    assert "train 15 3 4 6 val 7 3 2 3 shift/night 3 3 1 1" in output
    assert output.endswith("blue 4 2 1 green 5 2 1 red 6 3 1 Passed: 0 problem(s), 0 note(s).")


def test_one_call_reports_all_problems(data_directory, run_check):
    (data_directory / "train/red/empty.jpg").touch()
    (data_directory / "val/blue/page.png").write_text("<html>")
    shutil.copy(data_directory / "train/red/0.png", data_directory / "val/red/leaked.png")
    (data_directory / "val/green").rename(data_directory / "val/gren")
    passed, output = run_check(data_directory)
    assert not passed
    assert "red/empty.jpg: empty file" in output
    assert "blue/page.png: not an image" in output
    assert "1 image(s) of val are also in train" in output
    assert "red/leaked.png = red/0.png" in output
    assert "no class 'gren'. Closest: green" in output
    assert "Failed: 3 problem(s)" in output


@pytest.mark.parametrize(("source", "target"), [("train", "test"), ("val", "test"), ("train", "shift/night")])
def test_leak_into_an_evaluation_set_fails(tmp_path, data_directory, run_check, source, target):
    directories = {"test": data_directory / "test", "shift/night": tmp_path / "night"}
    for seed, directory in enumerate(directories.values(), start=2):
        write_class_directories(directory, {"red": 1}, seed)
    shutil.copy(data_directory / source / "red/0.png", directories[target] / "red/leaked.png")
    passed, output = run_check(data_directory, shift={"night": directories["shift/night"]})
    assert not passed
    assert f"1 image(s) of {target} are also in {source}" in output
    assert "Failed: 1 problem(s)" in output


def test_exit_code_is_0_on_success_and_2_on_failure(data_directory, run_cli):
    assert run_cli("check", data_directory)[0] == 0
    exit_code, stdout, _ = run_cli("check", data_directory, "--shift", f"duplicate={data_directory / 'train'}")
    assert exit_code == 2
    assert "Failed: 1 problem(s)" in stdout


def test_val_argument_replaces_the_validation_split(data_directory, run_check):
    passed, output = run_check(data_directory, val=data_directory / "train")
    assert not passed
    assert "15 image(s) of val are also in train" in output
    assert "and 5 more" in output


def test_duplicates_imbalance_and_missing_classes_are_notes(data_directory, run_check):
    shutil.copy(data_directory / "train/red/0.png", data_directory / "train/red/duplicate.png")
    shutil.copy(data_directory / "train/blue/0.png", data_directory / "train/red/mislabeled.png")
    write_class_directories(data_directory / "train", {"gray": 1, "Blue": 20}, seed=3)
    (data_directory / "val/gray").mkdir()
    passed, output = run_check(data_directory)
    assert passed
    assert "train has 1 duplicate(s): red/duplicate.png = red/0.png" in output
    assert "1 duplicate(s) with conflicting labels: red/mislabeled.png = blue/0.png" in output
    assert "have one image, so none can be held out: gray." in output
    assert "'Blue' has 20 images and 'gray' has 1" in output
    assert "'Blue' and 'blue' are two classes" in output
    assert "val has no images of 2 class(es) of train: Blue, gray." in output


@pytest.mark.parametrize(
    ("image_counts", "expected_message"),
    [({"red": 5}, "has one class, 'red'"), ({"red": 1, "blue": 1}, "one distinct image per class")],
)
def test_data_that_training_rejects_fails(tmp_path, run_check, image_counts, expected_message):
    passed, output = run_check(write_class_directories(tmp_path, image_counts))
    assert not passed
    assert expected_message in output


def test_set_without_readable_images_fails(tmp_path, run_check):
    (tmp_path / "labels.csv").write_text("path,label\na.png,red\nb.png,blue\n")
    passed, output = run_check(tmp_path / "labels.csv")
    assert not passed
    assert "2 image(s) cannot be read" in output


def test_classes_are_matched_against_the_label_map_of_the_model(tmp_path, model_directory, run_check):
    directory = write_class_directories(tmp_path / "data", {"n01440764": 2, "1": 2})
    shift = {"zoo": write_class_directories(tmp_path / "zoo", {"Tiger_Shark": 1}, seed=1)}
    assert run_check(directory, shift=shift, model=model_directory)[0]
    assert not run_check(directory, shift=shift)[0]
    write_class_directories(directory, {"crane": 2, "goldfsh": 2}, seed=2)
    passed, output = run_check(directory, model=model_directory)
    assert not passed
    assert "'crane' could be" in output
    assert "no class 'goldfsh'. Closest: goldfish" in output


def test_class_names_are_printed_verbatim_with_control_characters_escaped(tmp_path, run_check):
    names = ["[red]x[bold]", "<script>", "=SUM(A1)", "$x$", "猫", ":smile:"]
    _, output = run_check(write_class_directories(tmp_path, dict.fromkeys([*names, "\x1b[2J"], 2)))
    assert all(f"{name} 2" in output for name in names)
    assert "\x1b" not in output
    assert r"\x1b[2J 2" in output


def test_class_table_is_truncated_but_counts_are_complete(tmp_path, capsys):
    image_counts = dict.fromkeys(map(str, range(200)), 1) | {"largest": 3}
    report = check(write_class_directories(tmp_path, image_counts, size=(4, 4)))
    assert (len(report.counts["data"]), report.counts["data"]["largest"]) == (201, 3)
    assert "the 10 smallest and the 10 largest of 201" in capsys.readouterr().out
