import json

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_samples import save_huggingface_checkpoint
from model_kind_samples import CLASS_NAMES, MEAN, MODEL_SETTINGS, STD, assert_predictions_equal
from samples import create_image, create_tiny_model, save_model
from torchvision.transforms.v2.functional import pil_to_tensor

import vitproof
from vitproof import InputError
from vitproof.config.schema import ModelConfig
from vitproof.models.base import Capability
from vitproof.models.huggingface.processor import measure_processor
from vitproof.models.loading import load_classifier, load_for_inference

LABEL_CONFIG = {"id2label": dict(enumerate(CLASS_NAMES))}
CROP_SIZE = {"height": 32, "width": 32}
# By model type: the arguments of the configuration, the image processor's class prefix, and its arguments.
MODEL_SPECS = {
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNext",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8, "image_mean": MEAN, "image_std": STD},
    ),
    "swin": (
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
        "ViT",
        {"size": CROP_SIZE},
    ),
    # Its processor reverses the channels.
    "mobilevitv2": (
        {"image_size": 32, "width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1], "output_stride": 8},
        "MobileViT",
        {"size": {"shortest_edge": 36}, "crop_size": CROP_SIZE},
    ),
}


def save_checkpoint(model_type, directory, auto_class=transformers.AutoModelForImageClassification):
    config_arguments, processor_prefix, processor_arguments = MODEL_SPECS[model_type]
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.3, **config_arguments, **LABEL_CONFIG)
    model = auto_class.from_config(config).eval()
    processor = getattr(transformers, f"{processor_prefix}ImageProcessorPil")(**processor_arguments)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, lambda image: processor(image, return_tensors="pt").pixel_values[0]


@pytest.mark.parametrize("model_type", MODEL_SPECS)
def test_predictions_equal_those_with_the_image_processor(model_type, tmp_path, shift_image_directory):
    model, transform = save_checkpoint(model_type, tmp_path)
    for source in (tmp_path, transformers.AutoModelForImageClassification.from_pretrained(tmp_path)):
        predictions = vitproof.predict(shift_image_directory, model=source, precision="fp32")
        assert_predictions_equal(
            predictions, lambda images: model(images).logits.softmax(dim=1), transform, tolerance=1e-4
        )


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("CLIP", (224, 224, "center")),
        ("DeiT", (224, 256, "squash")),
        ("ConvNext", (384, 384, "squash")),
        ("Levit", (224, 256, "center")),
        ("PoolFormer", (224, 248, "center")),
        ("EfficientNet", (346, 346, "squash")),
    ],
)
def test_measured_sizes_equal_the_documented_ones(prefix, expected):
    metadata = measure_processor(getattr(transformers, f"{prefix}ImageProcessor")()).metadata
    assert (metadata.size.height, int(metadata.size.height / metadata.crop_pct), metadata.crop_mode) == expected


def test_processor_that_pads_states_no_preprocessing():
    metadata = measure_processor(transformers.DonutImageProcessor(size={"height": 64, "width": 48})).metadata
    assert (metadata.size, metadata.mean) == (None, None)


@pytest.mark.parametrize("model_type", ["resnet", "swin"])
def test_run_from_headless_checkpoint_loads_in_transformers(model_type, tmp_path, image_directory, fast_train_settings):
    save_checkpoint(model_type, tmp_path / "model", transformers.AutoModel)
    with pytest.raises(InputError, match="no classification head"):
        load_for_inference(tmp_path / "model")
    settings = fast_train_settings | {"model": tmp_path / "model", "max_steps": 2}
    settings |= {"mean": MEAN, "std": STD, "interpolation": "bilinear"}
    run = vitproof.train(image_directory, tmp_path / "run", recipe="plain", **settings)
    model = transformers.AutoModelForImageClassification.from_pretrained(run.directory)
    assert model.config.id2label == LABEL_CONFIG["id2label"]
    predictions = vitproof.predict(image_directory / "red", model=run, precision="fp32")
    assert_predictions_equal(predictions, lambda images: model(images).logits.softmax(dim=1))


def test_vit_instance_supports_every_probe_unless_modified(tmp_path):
    model, _ = save_huggingface_checkpoint("ViTForImageClassification", tmp_path)
    config = ModelConfig(**MODEL_SETTINGS)
    for for_training in (False, True):
        assert load_classifier(model, config, for_training=for_training).capabilities == set(Capability)
    model.classifier = torch.nn.Sequential(torch.nn.Tanh(), model.classifier)
    classifier, images = load_classifier(model, config), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(classifier.model(images), model(images).logits)


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_timm_wrapper_loads_as_the_timm_model(max_shard_size, tmp_path):
    save_model(create_tiny_model("plain", num_classes=3), tmp_path / "timm", label_names=CLASS_NAMES)
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "timm")
    wrapper.save_pretrained(tmp_path / "wrapper", max_shard_size=max_shard_size)
    assert json.loads((tmp_path / "wrapper/config.json").read_text())["model_type"] == "timm_wrapper"
    expected = load_classifier(timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True))
    for source in (tmp_path / "wrapper", wrapper):
        classifier = load_classifier(source)
        assert classifier.label_map.names == tuple(CLASS_NAMES)
        assert classifier.compute_fingerprint() == expected.compute_fingerprint()


@pytest.mark.parametrize("model_type", ["vit", "resnet"])
def test_checkpoint_without_image_processor_requires_normalization_flags(model_type, tmp_path, shift_image_directory):
    if model_type == "vit":
        model, _ = save_huggingface_checkpoint("ViTForImageClassification", tmp_path)
    else:
        model, _ = save_checkpoint(model_type, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"--mean.*\n.*--std"):
        load_classifier(tmp_path)
    predictions = vitproof.predict(shift_image_directory, model=tmp_path, precision="fp32", **MODEL_SETTINGS)
    assert_predictions_equal(predictions, lambda images: model(images).logits.softmax(dim=1), tolerance=1e-4)


def test_repository_code_is_never_run(tmp_path, run_cli):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    save_checkpoint("resnet", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageClassification": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "custom", "auto_map": auto_map}))
    exit_code, _, error = run_cli("predict", tmp_path / "custom.py", "--model", tmp_path)
    assert (exit_code, error.count("\n"), (tmp_path / "marker").exists()) == (2, 1, False)


def test_timm_wrapper_built_from_an_architecture_loads_with_its_class_order(tmp_path, shift_image_directory):
    config = transformers.TimmWrapperConfig(architecture="test_vit", model_args={"img_size": 32}, **LABEL_CONFIG)
    wrapper = transformers.TimmWrapperForImageClassification(config).eval()
    config.model_args["checkpoint_path"] = "must-not-be-read.pt"
    wrapper.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"--mean.*\n.*--std"):
        load_classifier(tmp_path)
    wrapper.config.id2label = dict(reversed(wrapper.config.id2label.items()))
    settings = {"mean": MEAN, "std": STD, "crop_pct": 1, "crop_mode": "squash", "interpolation": "bilinear"}
    for source in (tmp_path, wrapper):
        predictions = vitproof.predict(shift_image_directory, model=source, precision="fp32", **settings)
        assert_predictions_equal(predictions, lambda images: wrapper(images).logits.softmax(dim=1))


@pytest.mark.parametrize("kind", ["timm", "vit", "resnet"])
def test_truncated_file_of_a_directory_is_named(kind, tmp_path, run_cli):
    if kind == "timm":
        save_model(create_tiny_model("plain"), tmp_path)
    elif kind == "vit":
        save_huggingface_checkpoint("ViTForImageClassification", tmp_path, max_shard_size="20KB")
    else:
        save_checkpoint(kind, tmp_path)
    paths = sorted(tmp_path.iterdir())
    assert len(paths) >= 2
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        exit_code, _, error = run_cli("predict", path, "--model", tmp_path)
        assert (exit_code, error.count("\n"), f"Cannot read {path}: " in error) == (2, 1, True)
        path.write_bytes(content)


@pytest.mark.parametrize("model_type", ["resnet", "vit"])
def test_crop_equals_that_of_the_image_processor_for_every_margin(model_type, tmp_path):
    if model_type == "vit":
        save_huggingface_checkpoint("ViTForImageClassification", tmp_path)
    else:
        save_checkpoint(model_type, tmp_path)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 35}, crop_size=CROP_SIZE)
    processor.save_pretrained(tmp_path)
    preprocessing = load_for_inference(tmp_path).preprocessing
    for width in range(35, 39):
        image = create_image("gray", np.random.default_rng(0), (width, 35))
        actual = preprocessing.normalize(pil_to_tensor(preprocessing.resize_and_crop(image))[None])
        torch.testing.assert_close(actual, processor(image, return_tensors="pt").pixel_values, atol=1e-4, rtol=0)
