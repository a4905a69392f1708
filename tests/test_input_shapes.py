"""A rectangular grayscale model on 12-bit images, from training to the examples in docs/export.md."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from samples import create_image, create_tiny_model, save_model
from torchvision.transforms.v2.functional import pil_to_tensor

import vitproof
from vitproof.artifacts.outcomes import read_thumbnails
from vitproof.models.loading import load_classifier
from vitproof.report.galleries import render_attention_overlay

CLASS_NAMES = ("left", "right")
EXPORT_PATHS = {"timm": "robust-timm", "transformers": "robust-hf", "onnx": "robust.onnx"}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Wide 12-bit images whose class is the end that is bright."""
    root, rng = tmp_path_factory.mktemp("strips"), np.random.default_rng(0)
    for label, columns in zip(CLASS_NAMES, (slice(0, 20), slice(100, 120)), strict=True):
        (root / label).mkdir()
        for index in range(16):
            samples = rng.integers(0, 1200, (30, 120), np.uint16)
            samples[:, columns] += 2800
            Image.fromarray(samples).save(root / label / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, data_directory, fast_train_settings):
    directory = tmp_path_factory.mktemp("hardened")
    settings = fast_train_settings | {"image_size": (16, 64), "model_args": "in_chans=1", "epochs": 10, "group": "none"}
    vitproof.harden(data_directory, directory, recipes=["plain", "robust"], **settings)
    return directory / "robust-0"


def test_run_stores_its_shape_and_classifies_by_the_ends(run_directory, data_directory):
    assert json.loads((run_directory / "config.json").read_bytes())["pretrained_cfg"]["input_size"] == [1, 16, 64]
    predictions = vitproof.predict(data_directory, model=run_directory)
    assert [label for _, label, _ in predictions] == [Path(file).parent.name for file, _, _ in predictions]


def test_audit_has_every_corruption_and_rectangular_attention_maps(run_directory):
    audit = json.loads((run_directory / "audit/audit.json").read_bytes())
    assert audit["protocol"]["preprocessing"]["size"] == [16, 64]
    expected_metrics = {f"corruption/{name}/top1" for name in vitproof.corruptions.NAMES} | {"patch/shuffle/8/top1"}
    assert expected_metrics <= audit["metrics"].keys()
    thumbnail = read_thumbnails(run_directory / "audit", ["attention"])["attention"][0]
    assert thumbnail.get_attention_grid().shape == (2, 8)
    assert Image.open(io.BytesIO(render_attention_overlay(thumbnail))).size == (64, 16)


def test_corruption_probe_scores_the_copies_that_corrupt_writes(run_directory, tmp_path):
    rng, data_directory = np.random.default_rng(1), tmp_path / "data"
    for label, color in zip(CLASS_NAMES, ("red", "blue"), strict=True):
        (data_directory / label).mkdir(parents=True)
        create_image(color, rng, (64, 16)).save(data_directory / label / "0.png")
    vitproof.corrupt(data_directory, tmp_path / "copies", corruptions="shot_noise", severities=5, image_size="16x64")
    settings = {"precision": "fp32", "corruption.sweep": "full", "probes": "corruption"}
    shift = {"noise": tmp_path / "copies/shot_noise/5"}
    outcomes = vitproof.audit(
        data_directory, tmp_path / "audit", model=run_directory, shift=shift, **settings
    ).read_outcomes()
    actual, expected = (
        sorted(outcomes[name]["confidence"].to_pylist()) for name in ("shift/noise", "corruption/shot_noise/5")
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("recipe", ["randaugment", "augmix", "negative", "diverse"])
def test_recipe_trains_tall_grayscale_model_instance(recipe, data_directory, tmp_path):
    model = create_tiny_model("plain", in_chans=1, img_size=(48, 16))
    views = {"negative.views": ["shuffle", "rotate", "infill"]} if recipe == "negative" else {}
    vitproof.train(data_directory, tmp_path, model=model, recipe=recipe, max_steps=2, workers=0, **views)
    classifier = load_classifier(tmp_path)
    assert classifier.preprocessing.input_shape == (1, 48, 16)
    assert not torch.equal(classifier.model.patch_embed.proj.weight, model.patch_embed.proj.weight)


def test_cue_conflict_input_is_rectangular_and_gray(tmp_path):
    model = create_tiny_model("plain", num_classes=1000, in_chans=1, img_size=(16, 48))
    rng = np.random.default_rng(0)
    for name in ("cues/cat/cat1-dog1.png", "cues/dog/dog1-cat1.png", "data/n01443537/0.png", "data/n01440764/0.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        create_image("red", rng).save(tmp_path / name)
    model.pretrained_cfg["label_names"] = vitproof.label_map.get_imagenet_ids()
    model_directory = save_model(model, tmp_path / "model")
    audit = vitproof.audit(
        tmp_path / "data", tmp_path / "audit", model=model_directory, cue_conflict=tmp_path / "cues", probes="clean"
    )
    assert len(audit.read_outcomes()["cue_conflict/shape"]) == 2


@pytest.mark.parametrize("export_format", EXPORT_PATHS)
def test_documented_example_matches_predict(export_format, run_directory, data_directory, tmp_path, monkeypatch):
    sections = (Path(__file__).parents[1] / "docs/export.md").read_text().split("\n## ")
    examples = {
        section.split("\n")[0].lower(): re.findall(r"```python\n(.*?)```", section, re.S) for section in sections
    }
    monkeypatch.chdir(tmp_path)
    vitproof.export(run_directory, EXPORT_PATHS[export_format], format=export_format)
    # An ambiguous image, whose confidence is sensitive to its scale.
    samples = np.random.default_rng(2).integers(0, 2000, (25, 130), np.uint16)
    Image.fromarray(samples).save("deep.png")
    create_image("green", np.random.default_rng(0), (90, 31)).save("color.png")
    for file in ("deep.png", "color.png"):
        shutil.copy(file, "photo.png")
        namespace = {}
        exec(examples["reading images"][0] + examples[export_format][0], namespace)
        if export_format == "transformers":
            label, confidence = (namespace["predictions"][0][key] for key in ("label", "score"))
        else:
            confidence, class_index = torch.as_tensor(namespace["logits"])[0].detach().softmax(0).max(0)
            label = namespace["class_names"][class_index]
        ((_, expected_label, expected_confidence),) = vitproof.predict(file, model=run_directory, precision="fp32")
        assert label == expected_label
        assert float(confidence) == pytest.approx(
            expected_confidence, abs=1e-2 if export_format == "transformers" else 1e-5
        )


def test_rectangular_grayscale_transformers_checkpoint_keeps_its_logits(tmp_path):
    dimensions = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 48}
    config = transformers.ViTConfig(
        image_size=(16, 48), patch_size=8, num_channels=1, initializer_range=0.2, **dimensions
    )
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 48}, image_mean=[0.4], image_std=[0.3])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = create_image("gray", np.random.default_rng(0), (48, 16)).convert("L")
    classifier = load_classifier(tmp_path)
    inputs = classifier.preprocessing.normalize(pil_to_tensor(classifier.preprocessing.resize_and_crop(image))[None])
    torch.testing.assert_close(classifier.model(inputs), model(**processor(image, return_tensors="pt")).logits)
