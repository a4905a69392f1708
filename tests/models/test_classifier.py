import pytest
import timm
import torch
from huggingface_samples import CHECKPOINT_SPECS, save_huggingface_checkpoint
from PIL import Image
from samples import create_tiny_model, save_model

import vitproof
from vitproof.models.loading import load_classifier


def assert_predictions_match_timm(run, image_directory):
    model = timm.create_model(f"local-dir:{run.directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files, labels, confidences = zip(*vitproof.predict(image_directory, model=run, precision="fp32"), strict=True)
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(file)) for file in files])).softmax(dim=1).max(dim=1)
    assert list(labels) == [model.pretrained_cfg["label_names"][index] for index in expected.indices]
    assert list(confidences) == pytest.approx(expected.values.tolist(), abs=1e-5)


@pytest.mark.parametrize("name", ["plain", "distilled", "swin", "test_resnet", "test_convnext", *CHECKPOINT_SPECS])
def test_run_with_new_image_size_loads_in_timm_with_equal_predictions(
    name, tmp_path, image_directory, shift_image_directory, fast_train_settings
):
    model_directory = tmp_path / "initial-model"
    if name in CHECKPOINT_SPECS:
        save_huggingface_checkpoint(name, model_directory)
    else:
        save_model(timm.create_model(name) if name.startswith("test_") else create_tiny_model(name), model_directory)
    settings = fast_train_settings | {"model": model_directory, "epochs": 2, "image_size": 48, "drop_path": 0.1}
    run = vitproof.train(image_directory, tmp_path / "run", **settings)
    assert_predictions_match_timm(run, shift_image_directory)


def test_set_image_size_preserves_swin_window_size():
    classifier = load_classifier(create_tiny_model("swin"))
    classifier.set_image_size(16)
    assert {block.window_size for stage in classifier.model.layers for block in stage.blocks} == {(3, 3)}


def test_set_image_size_preserves_the_window_size_of_each_stage():
    model = timm.create_model("swin_s3_tiny_224", embed_dim=6, depths=(1, 1, 1, 1), num_heads=(1, 1, 1, 1))
    classifier = load_classifier(model)
    classifier.set_image_size(448)
    assert [stage.blocks[0].window_size[0] for stage in classifier.model.layers] == [7, 7, 14, 7]


def test_set_image_size_rejects_a_size_that_is_no_multiple_of_the_naflex_patch():
    classifier = load_classifier(timm.create_model("naflexvit_base_patch16_gap", embed_dim=24, depth=1, num_heads=3))
    with pytest.raises(vitproof.InputError, match="multiple of the 16 px patch"):
        classifier.set_image_size(72)
