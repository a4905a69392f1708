import math
import re

import numpy as np
import pytest
import torch
from samples import write_class_directories
from training_samples import compute_weighted_loss, load_weights, read_log_entries

import vitproof
from vitproof import InputError
from vitproof.config.recipes import RECIPES
from vitproof.errors import DivergedError
from vitproof.training.loop import LossMonitor
from vitproof.training.step import TrainStep

SETTINGS_BY_VARIANT = {
    **{name: {"recipe": name} for name in RECIPES},
    "sgd_from_scratch": {"optimizer.name": "sgd", "lr": 0.05, "pretrained": False},
    "contrastive": {"negative.loss": "contrastive", "images_per_class": 4},
    "multiple_views": {"negative": {"loss": "l2", "views": ["shuffle", "infill"], "tiles": [8, 16]}},
    "bf16": {"precision": "bf16", "ema_decay": 0.9, "keep": "best"},
    "fp16": {"precision": "fp16", "optimizer.accumulate": 2, "gradient_checkpointing": True},
}


def inject_keyboard_interrupt(monkeypatch, interrupted_step):
    """Make the first attempt at `interrupted_step` raise KeyboardInterrupt. Return the list of attempted steps."""
    attempted_steps, original_call = [], TrainStep.__call__

    def run_step(self, step, *arguments):
        attempted_steps.append(step)
        if attempted_steps == list(range(interrupted_step + 1)):
            raise KeyboardInterrupt
        return original_call(self, step, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", run_step)
    return attempted_steps


@pytest.mark.parametrize("variant", SETTINGS_BY_VARIANT)
def test_training_converges_and_logs_every_loss_term(tmp_path, image_directory, fast_train_settings, variant):
    settings = fast_train_settings | {"epochs": 10} | SETTINGS_BY_VARIANT[variant]
    run = vitproof.train(image_directory, tmp_path, **settings)
    assert run.summary["validation"]["top1"] > 0.85
    last_entry = read_log_entries(run, "loss")[-1]
    assert last_entry["loss"] == pytest.approx(compute_weighted_loss(run, last_entry), abs=1e-4)
    assert not any("patch_head" in name for name in load_weights(run))


def test_ramp_scales_all_loss_terms_except_cross_entropy(tmp_path, image_directory, fast_train_settings):
    settings = fast_train_settings | {"recipe": "diverse", "negative": {"loss": "uniform"}, "ramp": 0.5}
    run = vitproof.train(image_directory, tmp_path, **settings)
    for step, entry in enumerate(read_log_entries(run, "loss")):
        auxiliary_loss = compute_weighted_loss(run, entry) - entry["cross_entropy"]
        expected = entry["cross_entropy"] + min(step / 6, 1) * auxiliary_loss
        assert entry["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        {"recipe": "diverse", "ema_decay": 0.9, "ramp": 0.9},
        {"keep": "best", "optimizer.name": "sgd"},
        {"fit_head": True, "interpolate": 0.3},
    ],
)
def test_resumed_run_matches_uninterrupted_run(tmp_path, image_directory, fast_train_settings, monkeypatch, overrides):
    settings = fast_train_settings | overrides | {"drop_path": 0.1, "checkpoint_seconds": 0, "device": "cpu"}
    expected = vitproof.train(image_directory, tmp_path / "uninterrupted", **settings)

    attempted_steps = inject_keyboard_interrupt(monkeypatch, interrupted_step=7)
    with pytest.raises(KeyboardInterrupt):
        vitproof.train(image_directory, tmp_path / "interrupted", **settings)
    with pytest.raises(InputError, match=r"settings\.lr \(0.003 against 0.1\)"):
        vitproof.train(image_directory, tmp_path / "interrupted", **settings | {"lr": 0.1})
    actual = vitproof.train(image_directory, tmp_path / "interrupted", **settings)

    assert attempted_steps[8:] == list(range(7, 12))
    torch.testing.assert_close(load_weights(actual), load_weights(expected), rtol=0, atol=0)
    assert read_log_entries(actual) == read_log_entries(expected)


def test_truncated_checkpoint_raises_input_error_with_its_path(
    tmp_path, image_directory, fast_train_settings, monkeypatch
):
    settings = fast_train_settings | {"recipe": "plain", "checkpoint_seconds": 0, "max_steps": 3}
    inject_keyboard_interrupt(monkeypatch, interrupted_step=2)
    with pytest.raises(KeyboardInterrupt):
        vitproof.train(image_directory, tmp_path, **settings)

    checkpoint_path = tmp_path / "resume.safetensors"
    content = checkpoint_path.read_bytes()
    for size_bytes in (0, 100, len(content) - 1):  # Empty, truncated in the header, and truncated in the tensor data.
        checkpoint_path.write_bytes(content[:size_bytes])
        with pytest.raises(InputError, match=re.escape(f"{checkpoint_path} is corrupt")):
            vitproof.train(image_directory, tmp_path, **settings)

    checkpoint_path.unlink()
    run = vitproof.train(image_directory, tmp_path, **settings)
    assert [entry["step"] for entry in read_log_entries(run, "loss")] == [1, 2, 3]


def test_keep_best_saves_weights_of_best_epoch(tmp_path, image_directory, fast_train_settings):
    mislabeled_directory = write_class_directories(tmp_path / "mislabeled", {"red": 4}, seed=5)
    (mislabeled_directory / "red").rename(mislabeled_directory / "blue")
    run = vitproof.train(
        image_directory, tmp_path / "run", val=mislabeled_directory, keep="best", recipe="plain", **fast_train_settings
    )
    val_losses = [entry["val_loss"] for entry in read_log_entries(run, "val_loss")]
    assert run.summary["validation"]["loss"] == min(val_losses) < val_losses[-1]
    predictions = vitproof.predict(mislabeled_directory, model=run, precision="fp32")
    mean_confidence = np.mean([prediction.confidence for prediction in predictions])
    assert 1 - mean_confidence > math.exp(-min(val_losses))


def test_divergence_error_names_non_finite_term(tmp_path, image_directory, fast_train_settings):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("def divide_by_zero(images, tile, generator=None):\n    return images / 0\n")
    settings = fast_train_settings | {"recipe": "negative", "negative": {"views": f"{plugin_path}:divide_by_zero"}}
    with pytest.raises(InputError, match="negative_uniform was not finite"):
        vitproof.train(image_directory, tmp_path / "run", **settings)
    assert not (tmp_path / "run/model.safetensors").exists()


def test_out_of_memory_error_names_flags_that_reduce_memory_use(
    tmp_path, image_directory, fast_train_settings, monkeypatch
):
    def raise_out_of_memory_error(*_arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TrainStep, "__call__", raise_out_of_memory_error)
    with pytest.raises(InputError, match=r"--batch-size.*--gradient-checkpointing"):
        vitproof.train(image_directory, tmp_path, **fast_train_settings)


def test_finite_loss_explosion_exits_with_code_2(tmp_path, image_directory, model_directory, run_cli):
    flags = ("--lr", 10, "--epochs", 4, "--batch-size", 12, "--precision", "fp32", "--workers", 0)
    exit_code, _, stderr = run_cli(
        "train", "--data", image_directory, "--model", model_directory, "--out", tmp_path, *flags
    )
    assert (exit_code, "Training diverged: cross_entropy rose from 1.1 to" in stderr) == (2, True)
    assert not (tmp_path / "model.safetensors").exists()


def test_resumed_run_reports_same_divergence(tmp_path, image_directory, fast_train_settings, monkeypatch):
    settings = fast_train_settings | {"lr": 10, "checkpoint_seconds": 0, "device": "cpu"}
    with pytest.raises(DivergedError) as expected:
        vitproof.train(image_directory, tmp_path / "uninterrupted", **settings)
    inject_keyboard_interrupt(monkeypatch, interrupted_step=10)
    with pytest.raises(KeyboardInterrupt):
        vitproof.train(image_directory, tmp_path / "interrupted", **settings)
    for _ in range(2):  # The second attempt resumes after the last step.
        with pytest.raises(DivergedError) as actual:
            vitproof.train(image_directory, tmp_path / "interrupted", **settings)
        assert str(actual.value) == str(expected.value)


def replay_losses(losses, val_loss=1.1, class_weights=(1, 1, 1)):
    monitor = LossMonitor(np.array(class_weights))
    for loss in losses:
        monitor.record_loss(loss)
    monitor.check_recovery(val_loss)


@pytest.mark.parametrize(
    ("losses", "val_loss"),
    [
        pytest.param([1.1, 1.4, 3.0] + [1.2] * 50, 1.3, id="never_learns"),
        pytest.param([1.1] + [500.0] * 19 + [0.3] * 50, 1.3, id="recovers_from_spike"),
        pytest.param([1.1] + [0.2] * 50 + [80.0], 1.3, id="spike_in_last_step"),
        pytest.param([1.1, 0.2, 80.0] + [1.2] * 50, 0.2, id="saved_epoch_precedes_spike"),
        pytest.param([30.0] * 50, 30.0, id="high_initial_loss"),
        pytest.param([0.001] + [1.2] * 50, 1.3, id="low_initial_loss"),
        pytest.param([math.nan, 1.1, math.inf, 1.1], 1.3, id="skipped_steps"),
    ],
)
def test_loss_monitor_accepts_run(losses, val_loss):
    replay_losses(losses, val_loss)


@pytest.mark.parametrize(
    ("losses", "class_weights", "message"),
    [
        ([1.2] + [50.0] * 20 + [0.1] * 50, (1, 1, 1), "stayed above 12 for 20 steps"),
        ([1.2, 11036.0] + [1.1] * 50, (1, 1, 1), "rose from 1.2 to 11036, and ended at 1.1"),
        ([1.2, 11036.0] + [0.33] * 50, (9, 1, 0), "guessing gives 0.325"),
    ],
)
def test_loss_monitor_reports_explosion(losses, class_weights, message):
    with pytest.raises(DivergedError, match=message):
        replay_losses(losses, class_weights=class_weights)
