"""Metrics of pretrained models on real images, compared with those of an independent implementation."""

import json

import pytest
from huggingface_hub import constants

import vitproof

MODEL_NAMES = [
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    pytest.param("deit_small_patch16_224.fb_in1k", marks=pytest.mark.slow),
    pytest.param("resnet50.a1_in1k", marks=pytest.mark.slow),
    pytest.param("swin_tiny_patch4_window7_224.ms_in1k", marks=pytest.mark.slow),
    pytest.param("google/vit-base-patch16-224", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_clean_patch_and_shape_bias_metrics_match_reference(shared_directory, tmp_path, monkeypatch, model_name):
    # A socket selector raises OverflowError for a timeout above 24 days, which the environment may have set.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 86_400))
    expected_values = json.loads((shared_directory / "reference/audit.json").read_text())[model_name]
    actual_metrics = vitproof.audit(
        shared_directory / "data/imagenet-val",
        tmp_path,
        model=model_name,
        cue_conflict=shared_directory / "data/cue-conflict",
        probes="patch",
        patch={"tiles": [16, 32], "infill_rates": [0.25]},
    ).metrics
    for metric_name, expected in expected_values.items():
        tolerance = 0.03 if metric_name.startswith("patch/") else 0.01
        assert actual_metrics[metric_name]["value"] == pytest.approx(expected, abs=tolerance), metric_name
