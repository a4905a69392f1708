import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from model_kind_samples import CLASS_NAMES, MEAN, MODEL_FLAGS, MODEL_SETTINGS, STD, assert_predictions_equal
from safetensors.torch import load_file, save_file
from samples import create_tiny_model
from torchvision import transforms

import vitproof
from vitproof import InputError
from vitproof.config.schema import ModelConfig
from vitproof.models.loading import load_classifier, load_for_inference

VIT_SETTINGS = MODEL_SETTINGS | {
    "architecture": "vit_tiny_patch16_224",
    "model_args": ("patch_size=8", "embed_dim=24", "depth=3", "num_heads=3"),
    "precision": "fp32",
}
VIT_TRANSFORM = timm.data.create_transform(32, mean=MEAN, std=STD, crop_pct=0.9, interpolation="bicubic")
TORCHVISION_NAME = "shufflenet_v2_x0_5"


class FileCreator:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def create_zeros(state_dict):
    return {key: torch.zeros_like(tensor) for key, tensor in state_dict.items()}


CHECKPOINT_LAYOUTS = {
    "model.pt": lambda weights: weights,
    "distributed.pth": lambda weights: {"model": add_prefix("module._orig_mod.", weights), "best": np.float64(0.9)},
    "model_best.pth.tar": lambda weights: {
        "args": argparse.Namespace(data=Path("data")),
        "state_dict_ema": create_zeros(weights),
        "state_dict": weights,
        "optimizer": {"state": {0: {"step": torch.ones(())}}},
    },
    "lightning.ckpt": lambda weights: {"state_dict": add_prefix("net.", weights) | {"loss.weight": torch.ones(3)}},
}


@pytest.fixture
def vit():
    return create_tiny_model("plain", num_classes=3).eval()


@pytest.fixture
def vit_path(vit, tmp_path):
    save_file(vit.state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("filename", ["model.safetensors", *CHECKPOINT_LAYOUTS])
def test_predictions_equal_timm(filename, vit, vit_path, shift_image_directory):
    path = vit_path.with_name(filename)
    if filename in CHECKPOINT_LAYOUTS:
        torch.save(CHECKPOINT_LAYOUTS[filename](vit.state_dict()), path)
    predictions = vitproof.predict(shift_image_directory, model=path, **VIT_SETTINGS)
    assert_predictions_equal(predictions, lambda images: vit(images).softmax(dim=1), VIT_TRANSFORM)


def test_torchvision_predictions_equal_those_with_its_own_transform(tmp_path, shift_image_directory):
    model = torchvision.models.get_model(TORCHVISION_NAME, num_classes=3)
    model(torch.randn(4, 3, 32, 32))  # Updates the BatchNorm statistics.
    torch.save(model.eval().state_dict(), tmp_path / "model.pt")
    transform = torchvision.models.get_model_weights(TORCHVISION_NAME).DEFAULT.transforms()
    files = sorted(shift_image_directory.glob("*/0.png"))
    settings = {"classes": CLASS_NAMES, "precision": "fp32"}
    file_predictions = vitproof.predict(
        files, model=tmp_path / "model.pt", architecture=f"torchvision:{TORCHVISION_NAME}.IMAGENET1K_V1", **settings
    )
    assert_predictions_equal(file_predictions, lambda images: model(images).softmax(dim=1), transform)
    settings |= {"mean": transform.mean, "std": transform.std, "image_size": 224}
    assert vitproof.predict(files, model=model, **settings) == file_predictions


def test_crop_flags_override_the_architecture(vit, vit_path, shift_image_directory):
    settings = VIT_SETTINGS | {"crop_pct": 0.8, "crop_mode": "squash", "interpolation": "nearest"}
    resize = transforms.Resize((40, 40), transforms.InterpolationMode.NEAREST)
    transform = transforms.Compose([resize, transforms.CenterCrop(32), *VIT_TRANSFORM.transforms[-2:]])
    predictions = vitproof.predict(shift_image_directory, model=vit_path, **settings)
    assert_predictions_equal(predictions, lambda images: vit(images).softmax(dim=1), transform)


@pytest.mark.parametrize("key", ["architecture", "classes", "mean", "std", "image_size"])
def test_missing_setting_is_named(key, vit_path, shift_image_directory):
    with pytest.raises(InputError, match=f"(Pass|\n ) --{key.replace('_', '-')}"):
        vitproof.predict(shift_image_directory, model=vit_path, **VIT_SETTINGS | {key: None})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_args": (*VIT_SETTINGS["model_args"], "depth=2")}, r"unexpected: blocks\.2"),
        ({"model_args": (*VIT_SETTINGS["model_args"], "depth=4")}, r"missing: blocks\.3"),
        ({"architecture": "test_resnet", "model_args": ()}, "do not fit test_resnet"),
        ({"architecture": "torchvision:resnet81"}, "Closest: resnet"),
        ({"architecture": "torchvision:googlenet"}, "transform_input"),
    ],
)
def test_wrong_architecture_is_rejected(settings, message, vit_path, shift_image_directory):
    with pytest.raises(InputError, match=message):
        vitproof.predict(shift_image_directory, model=vit_path, **VIT_SETTINGS | settings)


def test_file_with_two_models_is_rejected(vit, tmp_path, shift_image_directory):
    torch.save({"teacher": vit.state_dict(), "student": vit.state_dict()}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"several models.*teacher.*student"):
        vitproof.predict(shift_image_directory, model=tmp_path / "model.pt", **VIT_SETTINGS)


def test_position_embeddings_are_resampled_to_another_image_size(vit, vit_path):
    settings = {key: value for key, value in VIT_SETTINGS.items() if key != "precision"}
    classifier = load_for_inference(vit_path, ModelConfig(**settings | {"image_size": 48}))
    vit.set_input_size((48, 48))
    torch.testing.assert_close(classifier.model.state_dict(), vit.state_dict())


def test_grayscale_stem_determines_the_channel_count(tmp_path):
    torch.save(timm.create_model("test_resnet", in_chans=1, num_classes=3).state_dict(), tmp_path / "model.pt")
    config = ModelConfig(architecture="test_resnet", **MODEL_SETTINGS | {"mean": (0.5,), "std": (0.2,)})
    assert load_classifier(tmp_path / "model.pt", config).preprocessing.input_shape == (1, 32, 32)


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".ckpt", ".safetensors", ".onnx"])
@pytest.mark.parametrize("content", ["code", "bare_pickle", "module", "truncated", "empty", "list"])
def test_malformed_or_pickled_code_file_exits_with_one_message(content, suffix, vit, tmp_path, run_cli):
    path, marker_path = tmp_path / f"model{suffix}", tmp_path / "marker"
    objects = {"code": {"state_dict": vit.state_dict(), "hook": FileCreator(marker_path)}, "module": vit, "list": [1]}
    torch.save(objects.get(content, vit.state_dict()), path)
    contents = {
        "bare_pickle": pickle.dumps(FileCreator(marker_path)),
        "truncated": path.read_bytes()[:999],
        "empty": b"",
    }
    path.write_bytes(contents.get(content, path.read_bytes()))
    flags = [] if suffix == ".onnx" else ["--architecture", "test_vit"]
    exit_code, output, error = run_cli("predict", path, "--model", path, *flags, *MODEL_FLAGS)
    assert (exit_code, output, error.count("\n"), marker_path.exists()) == (2, "", 1, False)
    assert str(path) in error
    assert "weights_only" not in error


def test_run_from_timm_weights_file_loads_in_timm(vit_path, tmp_path, image_directory, fast_train_settings):
    settings = fast_train_settings | VIT_SETTINGS | {"model": vit_path, "classes": None, "max_steps": 2}
    run = vitproof.train(image_directory, tmp_path / "run", recipe="plain", **settings)
    model = timm.create_model(f"local-dir:{run.directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert model.pretrained_cfg["mean"] == list(MEAN)
    predictions = vitproof.predict(image_directory / "red", model=run, precision="fp32")
    assert_predictions_equal(predictions, lambda images: model(images).softmax(dim=1), transform)

    file_settings = VIT_SETTINGS | {"model": run.directory / "model.safetensors", "probes": "clean"}
    audit = vitproof.audit(image_directory, tmp_path / "audit", **file_settings)
    assert audit.metrics["clean/top1"]["n"] == run.record.data.val_image_count


@pytest.mark.parametrize("source", ["file", "instance"])
def test_run_from_torchvision_loads_in_torchvision(source, tmp_path, image_directory, fast_train_settings):
    model = torchvision.models.get_model(TORCHVISION_NAME, num_classes=5)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    settings = fast_train_settings | MODEL_SETTINGS | {"model": model, "classes": None, "max_steps": 2}
    if source == "file":
        settings |= {"model": tmp_path / "model.pth", "architecture": f"torchvision:{TORCHVISION_NAME}"}
    run = vitproof.train(image_directory, tmp_path / "run", recipe="plain", **settings)
    trained_model = torchvision.models.get_model(TORCHVISION_NAME, num_classes=3).eval()
    trained_model.load_state_dict(load_file(run.directory / "model.safetensors"))
    assert not torch.equal(trained_model.conv1[0].weight, model.conv1[0].weight)
    predictions = vitproof.predict(image_directory / "red", model=run, precision="fp32")
    assert_predictions_equal(predictions, lambda images: trained_model(images).softmax(dim=1))


def test_file_named_after_a_timm_architecture_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = timm.create_model("repvit_m0_9", num_classes=3)  # Its reset_classifier drops the second head.
    torch.save(model.state_dict(), "repvit_m0_9.pth")
    classifier = load_classifier("repvit_m0_9.pth", ModelConfig(architecture="repvit_m0_9", **MODEL_SETTINGS))
    assert all(map(torch.equal, classifier.model.state_dict().values(), model.state_dict().values()))


@pytest.mark.parametrize("layer_count", [1, 2])
def test_sequential_head_loads_only_if_it_has_one_linear_layer(layer_count, vit, tmp_path, shift_image_directory):
    hidden_layers = [torch.nn.Linear(24, 24), torch.nn.ReLU()] * (layer_count - 1)
    vit.head = torch.nn.Sequential(*hidden_layers, torch.nn.Dropout().eval(), vit.head)
    torch.save(vit.state_dict(), tmp_path / "model.pt")
    settings = VIT_SETTINGS | {"model": tmp_path / "model.pt"}
    if layer_count == 1:
        predictions = vitproof.predict(shift_image_directory, **settings)
        assert_predictions_equal(predictions, lambda images: vit(images).softmax(dim=1), VIT_TRANSFORM)
    else:
        with pytest.raises(InputError, match=r"unexpected: head\.0"):
            vitproof.predict(shift_image_directory, **settings)


def test_torchvision_head_loads_from_a_sequential(tmp_path):
    model, images = torchvision.models.get_model(TORCHVISION_NAME), torch.randn(2, 3, 32, 32)
    model.fc = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(model.fc.in_features, 3))
    torch.save(model.eval().state_dict(), tmp_path / "model.pt")
    config = ModelConfig(architecture=f"torchvision:{TORCHVISION_NAME}", **MODEL_SETTINGS)
    torch.testing.assert_close(load_classifier(tmp_path / "model.pt", config).model(images), model(images))


def test_second_head_beside_the_architecture_is_rejected(vit, tmp_path, shift_image_directory):
    weights = add_prefix("backbone.", vit.state_dict()) | add_prefix("head.", torch.nn.Linear(24, 3).state_dict())
    torch.save({"state_dict": weights}, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match=r"state_dict\.head\.weight outside the architecture"):
        vitproof.predict(shift_image_directory, model=tmp_path / "model.ckpt", **VIT_SETTINGS)
