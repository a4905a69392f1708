import numpy as np
import pytest
import torch
import transformers
from samples import create_image, create_tiny_model
from torchvision.transforms.v2.functional import pil_to_tensor

import vitproof
from vitproof import InputError
from vitproof.commands.export import export
from vitproof.models.loading import load_classifier


def test_pipeline_reproduces_run_predictions(trained_run, shift_image_directory, assert_no_library_output, tmp_path):
    directory = export(trained_run, tmp_path / "out", format="transformers")
    assert_no_library_output()
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1
    pipeline = transformers.pipeline("image-classification", model=str(directory), device="cpu")
    assert type(pipeline.model) is transformers.ViTForImageClassification
    for file, expected_label, _ in vitproof.predict(shift_image_directory, model=trained_run, precision="fp32"):
        assert pipeline(file)[0]["label"] == expected_label


@pytest.mark.parametrize(
    ("family", "model_arguments"),
    [("plain", {}), ("plain", {"qkv_bias": False, "act_layer": "gelu_tanh", "mlp_ratio": 2}), ("distilled", {})],
)
def test_export_loads_in_transformers_and_vitproof_with_equal_logits(family, model_arguments, tmp_path):
    model, images = create_tiny_model(family, **model_arguments).eval(), torch.randn(4, 3, 32, 32)
    directory = export(model, tmp_path / "out", format="transformers")
    exported_model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    expected = model(images)
    torch.testing.assert_close(exported_model(images).logits, expected)
    torch.testing.assert_close(load_classifier(directory).model(images), expected)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize(("input_size", "crop_pct"), [(32, 0.875), (32, 0.9), (32, 1.1), ((16, 48), 0.875)])
def test_image_processor_matches_preprocessing(crop_mode, input_size, crop_pct, tmp_path):
    model = create_tiny_model("plain", img_size=input_size, depth=1)
    model.pretrained_cfg |= {"crop_mode": crop_mode, "crop_pct": crop_pct, "mean": (0.1, 0.2, 0.3)}
    processor = transformers.AutoImageProcessor.from_pretrained(export(model, tmp_path, format="transformers"))
    preprocessing = load_classifier(model).preprocessing
    instances = [transformers.AutoModelForImageClassification.from_pretrained(tmp_path)] if crop_pct <= 1 else []
    for source in (tmp_path, *instances):
        reloaded = load_classifier(source).preprocessing
        assert (reloaded.resize_size, reloaded.size) == (preprocessing.resize_size, preprocessing.size)
        assert (reloaded.crop_mode, reloaded.mean) == (crop_mode, pytest.approx(preprocessing.mean))
    # The last four give every crop margin modulo 4.
    for image_size in [(80, 60), (30, 90), (20, 20), (37, 36), (38, 36), (39, 36), (40, 36)]:
        image = create_image("gray", np.random.default_rng(0), image_size)
        actual = processor(image, return_tensors="pt").pixel_values
        expected = preprocessing.normalize(pil_to_tensor(preprocessing.resize_and_crop(image))[None])
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "model_arguments", "message"),
    [
        ("swin", {}, "swin_tiny_patch4_window7_224 is not a standard ViT"),
        ("registers", {}, "register tokens, layer scale"),
        ("average_pool", {}, "pooling over patch tokens"),
        ("attention_pool", {}, "pooling over patch tokens"),
        ("pre_norm", {}, "a norm before the first block, query-key normalization"),
        ("plain", {"act_layer": "silu"}, "activations other than"),
        ("plain", {"norm_layer": "rmsnorm"}, "other than LayerNorm"),
        ("plain", {"pretrained_cfg_overlay": {"crop_mode": "border"}}, "crop_mode='border'"),
    ],
)
def test_unsupported_feature_is_named_in_error(family, model_arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(create_tiny_model(family, **model_arguments), tmp_path / "out", format="transformers")
    assert not any(tmp_path.iterdir())


def test_imagenet_classes_round_trip_through_display_names(model_directory, tmp_path):
    directory = export(model_directory, tmp_path / "out", format="transformers")
    assert transformers.AutoConfig.from_pretrained(directory).id2label[1] == "goldfish"
    assert load_classifier(directory).label_map.is_imagenet
