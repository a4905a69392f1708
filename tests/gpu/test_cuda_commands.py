"""The commands on a CUDA device, against the same commands on the CPU."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

import vitproof
from vitproof.config.recipes import RECIPES
from vitproof.training.step import TrainStep


def read_losses(run):
    entries = map(json.loads, (run.directory / "metrics.jsonl").read_text().splitlines())
    return [entry["loss"] for entry in entries if "loss" in entry]


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_losses_match_the_cpu(tmp_path, image_directory, fast_train_settings, recipe):
    settings = fast_train_settings | {"recipe": recipe, "max_steps": 4}
    actual, expected = (
        read_losses(vitproof.train(image_directory, tmp_path / device, device=device, **settings))
        for device in ("cuda", "cpu")
    )
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_training_fits_the_data(tmp_path, image_directory, fast_train_settings, precision):
    settings = fast_train_settings | {"precision": precision, "epochs": 8, "workers": 2, "fit_head": True}
    run = vitproof.train(image_directory, tmp_path, device="cuda", ema_decay=0.9, interpolate=0.1, **settings)
    assert (run.summary["hardware"], run.summary["validation"]["top1"]) == (f"cuda, {precision}", 1.0)


def test_interrupted_run_resumes_to_the_same_weights(tmp_path, image_directory, fast_train_settings, monkeypatch):
    settings = fast_train_settings | {"recipe": "diverse", "device": "cuda", "ema_decay": 0.9, "precision": "fp16"}
    expected = vitproof.train(image_directory, tmp_path / "uninterrupted", **settings)
    run_step = TrainStep.__call__

    def interrupt_third_step(train_step, step, *arguments):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return run_step(train_step, step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        vitproof.train(image_directory, tmp_path / "resumed", **settings)
    actual = vitproof.train(image_directory, tmp_path / "resumed", **settings)
    torch.testing.assert_close(*(load_file(run.directory / "model.safetensors") for run in (actual, expected)))


def test_audit_metrics_match_the_cpu(tmp_path, trained_run, shift_image_directory):
    actual, expected = (
        vitproof.audit(
            shift_image_directory, tmp_path / device, model=trained_run, device=device, precision="fp32"
        ).metrics
        for device in ("cuda", "cpu")
    )
    assert actual.keys() == expected.keys()
    for name, estimate in expected.items():
        # A prediction on a corrupted image can be borderline, so only the mean over corruptions is compared.
        if not name.startswith("corruption/") or name == "corruption/mean/top1":
            assert actual[name]["value"] == pytest.approx(estimate["value"], abs=0.01), name


def test_predictions_match_the_cpu(trained_run, shift_image_directory):
    actual, expected = (
        vitproof.predict(shift_image_directory, model=trained_run, device=device, precision="fp32")
        for device in ("cuda", "cpu")
    )
    assert actual == [(file, label, pytest.approx(confidence, abs=1e-3)) for file, label, confidence in expected]
