from unittest.mock import Mock

import numpy as np
import pytest
from samples import snapshot_directory, write_class_directories

import vitproof
from vitproof import InputError
from vitproof.artifacts.audit import Audit
from vitproof.artifacts.run import Run
from vitproof.training import setup

# The flags and the expected error message of each case. "{root}" is replaced by the test's temporary directory.
INVALID_INPUT_CASES = {
    "missing path": (["--data", "{root}/missing"], "missing does not exist"),
    "unknown model": (["--model", "vit_tiny_pach16_224"], "Closest: vit_tiny_patch16_224"),
    "unknown setting": (["--negative.wieght", "2"], "Closest: --negative.weight"),
    "unknown recipe": (["--recipes", "plain", "negativ"], "Closest: negative"),
    "unknown device": (["--device", "tpu"], "'tpu' is not available"),
    "unknown class": (["--shift", "other={root}/misspelled"], "no class 'gren'. Closest: green"),
    "unknown validation class": (["--val", "{root}/misspelled"], "no class 'gren'"),
    "unreadable image": (["--shift", "other={root}/unreadable"], "red/0.png: empty file"),
    "shift without name": (["--shift", "{root}/misspelled"], "NAME=SRC"),
    "image size not divisible by patch size": (["--image-size", "30"], "Try 32"),
    "tile too large": (["--recipes", "plain", "negative", "--negative.tiles", "32"], "fewer than two tiles"),
    "unknown gate metric": (["--gate", "shift/other/top1>0"], "not measured"),
    "duplicate seed": (["--seeds", "1", "1"], "must be distinct integers"),
    "non-empty output directory": (["--out", "{root}/misspelled"], "already contains other files"),
    "output path is a file": (["--out", "{root}/unreadable/red/0.png"], "is not a directory"),
}


@pytest.fixture(scope="module")
def harden_arguments(fast_train_settings, shift_image_directory):
    return fast_train_settings | {
        "shift": {"other": shift_image_directory},
        "recipes": ["plain", "negative"],
        "seeds": [0, 1],
    }


@pytest.fixture(scope="module")
def comparison(tmp_path_factory, image_directory, harden_arguments):
    return vitproof.harden(image_directory, tmp_path_factory.mktemp("harden"), **harden_arguments)


def test_differences_match_audit_metrics_averaged_over_seeds(comparison):
    audits = {run_directory.name: Audit.open(run_directory) for run_directory in comparison.directory.glob("*-?")}
    assert set(audits) == {"plain-0", "plain-1", "negative-0", "negative-1"}
    assert len({audit.summary["protocol"]["sets"]["clean"]["fingerprint"] for audit in audits.values()}) == 1

    def average_over_seeds(recipe_name, metric_name):
        return np.mean([audits[f"{recipe_name}-{seed}"].metrics[metric_name]["value"] for seed in (0, 1)])

    differences = comparison.summary["comparisons"]["negative"]["differences"]
    for metric_name in audits["plain-0"].metrics:
        expected = average_over_seeds("negative", metric_name) - average_over_seeds("plain", metric_name)
        assert differences[metric_name]["value"] == pytest.approx(expected, abs=1e-9), metric_name
    shift_differences = [differences["shift/other/top1"]["value"], differences["corruption/mean/top1"]["value"]]
    assert differences["robustness/top1"]["value"] == pytest.approx(np.mean(shift_differences))


def test_report_shows_verdict_before_tables_and_charts(comparison):
    html = (comparison.directory / "report.html").read_text()
    assert html.index(comparison.summary["verdict"]) < html.index("<table") < html.index("<svg")
    for expected_text in (
        "seed noise (2 seeds)",
        "Training took",
        "Validation top-1",
        "rotate 8 px",
        "Where the models disagree",
    ):
        assert expected_text in html


def test_compare_of_all_runs_matches_harden_comparison(tmp_path, comparison):
    run_directories = [comparison.directory / name for name in ("plain-0", "negative-0", "plain-1", "negative-1")]
    actual = vitproof.compare(run_directories, tmp_path).summary["comparisons"]
    assert actual == comparison.summary["comparisons"]


def test_compare_of_single_seed_runs_does_not_cover_seed_noise(tmp_path, comparison):
    run_directories = [comparison.directory / name for name in ("plain-0", "negative-0")]
    single_seed_comparison = vitproof.compare(run_directories, tmp_path)
    assert not single_seed_comparison.summary["covers_seed_noise"]
    assert "seed noise is not covered" in (single_seed_comparison.directory / "report.html").read_text()


def test_rerun_is_idempotent_and_rejects_changed_arguments(comparison, image_directory, harden_arguments):
    expected_contents = snapshot_directory(comparison.directory)
    artifact_paths = [path for path in expected_contents if path.suffix in (".safetensors", ".parquet")]
    expected_mtimes = {path: path.stat().st_mtime_ns for path in artifact_paths}

    vitproof.harden(image_directory, comparison.directory, **harden_arguments)
    for overrides, expected_message in (
        ({"seeds": [0]}, "also contains"),
        ({"epochs": 9}, "epochs"),
        ({"limit": 4}, "limit"),
    ):
        with pytest.raises(InputError, match=expected_message):
            vitproof.harden(image_directory, comparison.directory, **harden_arguments | overrides)
    assert snapshot_directory(comparison.directory) == expected_contents
    assert {path: path.stat().st_mtime_ns for path in artifact_paths} == expected_mtimes


def test_search_excludes_audited_images_and_applies_to_all_seeds(tmp_path, image_directory, harden_arguments):
    arguments = harden_arguments | {"search": "negative.weight=0.5,1.5", "probes": "clean"}
    summary = vitproof.harden(image_directory, tmp_path, **arguments).summary
    first_seed_run, second_seed_run = (Run.find(tmp_path / f"negative-{seed}") for seed in (0, 1))
    selected_weight = float(first_seed_run.summary["search"]["chosen"]["negative.weight"])
    assert second_seed_run.summary["settings"]["negative.weight"] == selected_weight
    assert "search" not in Run.find(tmp_path / "plain-0").summary

    dataset_metadata = first_seed_run.summary["data"]
    audited_image_count = summary["contenders"]["plain"]["metrics"]["clean/top1"]["n"]
    assert dataset_metadata["training_images"] + dataset_metadata["validation_images"] + audited_image_count == 45


def test_two_recipes_with_one_seed_load_initial_model_once(tmp_path, monkeypatch, image_directory, fast_train_settings):
    load_classifier_spy = Mock(wraps=setup.load_classifier)
    monkeypatch.setattr(setup, "load_classifier", load_classifier_spy)
    settings = fast_train_settings | {"epochs": 1, "probes": "clean"}
    summary = vitproof.harden(image_directory, tmp_path, recipes=["plain", "negative"], seeds=[0], **settings).summary
    assert list(summary["contenders"]) == ["plain", "negative"]
    assert load_classifier_spy.call_count == 1


def test_demo_data_adds_shift_set_and_is_reported_as_synthetic(run_cli, tmp_path, model_directory):
    flags = ["--model", model_directory, "--max-steps", "2", "--probes", "clean", "--out", tmp_path]
    exit_code, stdout, _ = run_cli("harden", "--data", "demo", *flags)
    assert exit_code == 0
    assert "swapped-textures top-1" in stdout
    assert "synthetic demo images" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("flags", "expected_message"), INVALID_INPUT_CASES.values(), ids=list(INVALID_INPUT_CASES))
def test_invalid_input_exits_with_code_2_and_writes_no_files(
    run_cli, tmp_path, image_directory, model_directory, flags, expected_message
):
    write_class_directories(tmp_path / "misspelled", {"gren": 1})
    write_class_directories(tmp_path / "unreadable", {"red": 2})
    (tmp_path / "unreadable/red/0.png").write_bytes(b"")
    expected_contents = snapshot_directory(tmp_path)

    command = ["harden", "--data", image_directory, "--model", model_directory, "--out", tmp_path / "out"]
    exit_code, _, stderr = run_cli(*command, *(flag.format(root=tmp_path) for flag in flags))
    assert exit_code == 2
    assert expected_message in stderr
    assert snapshot_directory(tmp_path) == expected_contents
