"""A fine-tuned model sees the whole image, in vitproof and in the libraries that load its exports."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from PIL import Image
from samples import create_image

import vitproof
from vitproof.auditing.corrupter import DatasetCorrupter
from vitproof.models.loading import load_classifier


@pytest.fixture(scope="module")
def wide_directory(tmp_path_factory):
    """6:1 images whose class is the color of one end."""
    directory, rng = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    for class_name in ("blue", "red"):
        (directory / class_name).mkdir()
        for index in range(20):
            image = create_image("gray", rng, (240, 40))
            image.paste(create_image(class_name, rng, (40, 40)), (200 * (index % 2), 0))
            image.save(directory / class_name / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory, wide_directory, fast_train_settings):
    settings = fast_train_settings | {"recipe": "plain", "epochs": 15, "group": "none"}
    return vitproof.train(wide_directory, tmp_path_factory.mktemp("run"), **settings)


def load_timm_predictor(path):
    model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: model(transform(image)[None])


def load_transformers_predictor(path):
    model = transformers.AutoModelForImageClassification.from_pretrained(path)
    processor = transformers.AutoImageProcessor.from_pretrained(path)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


def load_onnx_predictor(path):
    session = onnxruntime.InferenceSession(path)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (metadata["crop_mode"], metadata["resized"]) == ("squash", metadata["size"])

    def compute_logits(image):
        image = image.resize((metadata["size"],) * 2, Image.Resampling[metadata["interpolation"].upper()])
        inputs = (np.asarray(image) / 255 - metadata["mean"]) / metadata["std"]
        (logits,) = session.run(["logits"], {"pixel_values": inputs.transpose(2, 0, 1)[None].astype(np.float32)})
        return torch.from_numpy(logits)

    return compute_logits


def test_run_learns_classes_at_ends_of_image(wide_run):
    assert wide_run.summary["validation"]["top1"] > 0.85


@pytest.mark.parametrize(
    ("format", "load_predictor"),
    [("timm", load_timm_predictor), ("transformers", load_transformers_predictor), ("onnx", load_onnx_predictor)],
)
def test_export_reproduces_predictions_on_wide_images(wide_run, wide_directory, tmp_path, format, load_predictor):
    compute_logits = load_predictor(vitproof.export(wide_run, tmp_path / "export", format=format))
    for file, label, confidence in vitproof.predict(wide_directory, model=wide_run, precision="fp32"):
        probabilities = compute_logits(Image.open(file))[0].softmax(0).tolist()
        assert probabilities[("blue", "red").index(label)] == pytest.approx(confidence, abs=1e-3)


def test_second_stage_keeps_whole_image(wide_run, wide_directory, fast_train_settings, tmp_path):
    settings = fast_train_settings | {"model": wide_run, "image_size": 48, "max_steps": 1, "group": "none"}
    preprocessing = load_classifier(vitproof.train(wide_directory, tmp_path, **settings).directory).preprocessing
    assert (preprocessing.crop_mode, preprocessing.resize_size, preprocessing.size) == ("squash", (48, 48), (48, 48))


def test_disabling_whole_image_keeps_initial_preprocessing(image_directory, fast_train_settings, tmp_path):
    run = vitproof.train(image_directory, tmp_path, whole_image=False, max_steps=1, **fast_train_settings)
    expected = load_classifier(fast_train_settings["model"]).preprocessing
    assert expected.crop_mode == "center"
    assert load_classifier(run.directory).preprocessing == expected


@pytest.mark.parametrize("profile", ["imagenet", "cifar"])
def test_corruption_probe_keeps_ends_of_image(wide_run, profile):
    preprocessing, corrupter = load_classifier(wide_run.directory).preprocessing, DatasetCorrupter(profile, 0, None)
    image = Image.new("RGB", (60, 10))
    image.paste("red", (0, 0, 6, 10))
    inputs = np.array(corrupter.get_input_transform(preprocessing).resize_and_crop(image))
    outputs = corrupter.resize_for_model(torch.from_numpy(inputs).permute(2, 0, 1)[None], preprocessing)
    assert outputs[0, 0, :, 0].min() > 200


def test_explicit_crop_is_kept(tmp_path, image_directory, fast_train_settings):
    run = vitproof.train(image_directory, tmp_path, crop_pct=0.8, max_steps=1, **fast_train_settings)
    preprocessing = load_classifier(run).preprocessing
    assert (preprocessing.crop_pct, preprocessing.crop_mode, run.record.recipe.whole_image) == (0.8, "center", False)
