import json
import shutil

import vitproof


def test_unpairable_audits_exit_with_code_2_and_name_differing_input(
    run_cli, tmp_path, trained_run, shift_image_directory
):
    arguments = {"model": trained_run, "probes": "corruption"}
    baseline = vitproof.audit(shift_image_directory, tmp_path / "baseline", **arguments)
    relabeled_directory = shutil.copytree(shift_image_directory, tmp_path / "relabeled")
    (relabeled_directory / "red/0.png").rename(relabeled_directory / "blue/moved.png")
    cases = [
        (shift_image_directory, {"limit": 9}, "number of images (18 against 9)"),
        (shift_image_directory, {"seed": 1}, "seed (0 against 1)"),
        (shift_image_directory, {"corruption.jpeg_quality": 85}, "corruption.jpeg_quality"),
        (relabeled_directory, {}, "clean.images and labels"),
    ]
    for index, (data_directory, overrides, expected_message) in enumerate(cases):
        candidate = vitproof.audit(data_directory, tmp_path / f"candidate-{index}", **arguments | overrides)
        exit_code, _, stderr = run_cli("compare", baseline.directory, candidate.directory, "--out", tmp_path / "out")
        assert exit_code == 2
        assert expected_message in stderr
        assert not (tmp_path / "out").exists()


def test_renamed_images_are_paired_and_gates_apply_to_differences(
    run_cli, tmp_path, trained_run, shift_image_directory
):
    renamed_directory = shutil.copytree(shift_image_directory, tmp_path / "renamed")
    (renamed_directory / "red/0.png").rename(renamed_directory / "red/z.png")
    for audit_name, data_directory in (("baseline", shift_image_directory), ("candidate", renamed_directory)):
        vitproof.audit(
            data_directory, tmp_path / audit_name, model=trained_run, probes="patch", precision="fp32", device="cpu"
        )

    command = ["compare", tmp_path / "baseline", tmp_path / "candidate", "--out", tmp_path / "out"]
    for gate, expected_exit_code in (("clean/top1>=-0.01", 0), ("clean/top1>0", 1)):
        exit_code, _, _ = run_cli(*command, "--gate", gate)
        assert exit_code == expected_exit_code
    summary = json.loads((tmp_path / "out/comparison.json").read_text())
    assert summary["comparisons"]["candidate"]["differences"]["patch/shuffle/8/confidence"]["high"] < 1e-6


def test_different_image_sizes_are_reported_as_confounder_and_exclude_patch_metrics(
    tmp_path, trained_run, shift_image_directory
):
    audits = [
        vitproof.audit(
            shift_image_directory, tmp_path / f"size-{size}", model=trained_run, image_size=size, probes="patch"
        )
        for size in (32, 48)
    ]
    summary = vitproof.compare(audits, tmp_path / "out").summary
    assert "image size (48 against 32)" in " ".join(summary["comparisons"]["size-48"]["verdict"]["details"])
    assert summary["left_out"] == ["patch: a tile covers a different fraction of each model's input"]


def test_different_training_images_are_reported_as_confounder(
    tmp_path, trained_run, image_directory, shift_image_directory, fast_train_settings
):
    other_run = vitproof.train(image_directory, tmp_path / "run", recipe="plain", val_share=0.4, **fast_train_settings)
    audits = [
        vitproof.audit(shift_image_directory, tmp_path / name, model=run, probes="clean", workers=0)
        for name, run in (("baseline", trained_run), ("candidate", other_run))
    ]
    (comparison,) = vitproof.compare(audits, tmp_path / "out").summary["comparisons"].values()
    assert "different training images or labels (27 against 36 images)" in " ".join(comparison["verdict"]["details"])
