import json

import onnxruntime
import pytest
import timm
import torch
from samples import create_tiny_model
from torchvision import transforms

from vitproof.commands.export import export


def test_onnx_runtime_reproduces_run_predictions(
    trained_run, assert_predictions_match_run, assert_no_library_output, tmp_path
):
    path = export(trained_run, tmp_path / "model", format="onnx")
    assert_no_library_output()
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", 3, 32, 32]
    metadata = session.get_modelmeta().custom_metadata_map
    class_names, preprocessing = json.loads(metadata["class_names"]), json.loads(metadata["preprocessing"])
    assert preprocessing["crop_mode"] == "squash"
    interpolation = transforms.InterpolationMode(preprocessing["interpolation"])
    transform = transforms.Compose(
        [
            transforms.Resize([preprocessing["resized"]] * 2, interpolation),
            transforms.CenterCrop(preprocessing["size"]),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing["mean"], preprocessing["std"]),
        ]
    )

    def compute_logits(image):
        (logits,) = session.run(["logits"], {"pixel_values": transform(image)[None].numpy()})
        return torch.from_numpy(logits)

    assert_predictions_match_run(compute_logits, class_names)


@pytest.mark.parametrize("family", ["swin", "resnet"])
def test_non_vit_model_exports_with_dynamic_batch_size(family, tmp_path):
    if family == "swin":
        model = create_tiny_model(family, depths=(2,), num_heads=(2,)).eval()
    else:
        model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)}).eval()
    session = onnxruntime.InferenceSession(export(model, tmp_path / "model.onnx", format="onnx"))
    images = torch.randn(5, *session.get_inputs()[0].shape[1:])
    (actual,) = session.run(None, {"pixel_values": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["beit_base_patch16_224", "vit_relpos_small_patch16_224"])
def test_model_with_attention_bias_exports_with_imagenet_ids(architecture, tmp_path):
    model = timm.create_model(architecture, num_classes=1000, img_size=32, depth=1, embed_dim=24, num_heads=3).eval()
    model.pretrained_cfg["label_names"] = timm.data.ImageNetInfo().label_names()
    session = onnxruntime.InferenceSession(export(model, tmp_path / "model.onnx", format="onnx"))
    images = torch.randn(3, 3, 32, 32)
    (actual,) = session.run(None, {"pixel_values": images.numpy()})
    expected = model(images)
    torch.testing.assert_close(torch.from_numpy(actual), expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    assert [json.loads(metadata[key])[1] for key in ("class_ids", "class_names")] == ["n01443537", "goldfish"]
    assert metadata["patch_size"] == "16"
