import json

import numpy as np
import pytest
import torch
from huggingface_samples import CHECKPOINT_SPECS, save_huggingface_checkpoint
from safetensors.torch import save_file
from samples import create_image
from torchvision.transforms.v2.functional import pil_to_tensor

from vitproof import InputError
from vitproof.models.loading import load_classifier


@pytest.mark.parametrize("architecture", CHECKPOINT_SPECS)
def test_conversion_preserves_logits_class_names_and_preprocessing(architecture, tmp_path):
    max_shard_size = "20KB" if "Teacher" in architecture else "1GB"
    reference_model, processor = save_huggingface_checkpoint(architecture, tmp_path, max_shard_size=max_shard_size)
    classifier = load_classifier(tmp_path)
    images = torch.randn(4, 3, 32, 32)
    torch.testing.assert_close(classifier.model(images), reference_model(images).logits, atol=1e-4, rtol=1e-4)
    assert classifier.label_map.names == ("red", "green", "blue")

    preprocessing = classifier.preprocessing
    if "DeiT" not in architecture:  # DeiT's processor has an odd crop margin, which transformers rounds differently.
        image = create_image("red", np.random.default_rng(0), (80, 60))
        actual = preprocessing.normalize(pil_to_tensor(preprocessing.resize_and_crop(image))[None])
        expected = processor(image, return_tensors="pt").pixel_values
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
    assert (preprocessing.size, preprocessing.mean) == ((32, 32), pytest.approx((0.4, 0.5, 0.6)))
    assert preprocessing.resize_size == (max(size or 0 for size in dict(processor.size).values()),) * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "custom", "auto_map": {"AutoModel": "code.Model"}}, "model_type='custom'"),
        ({"model_type": "dinov2", "hidden_act": "gelu", "use_swiglu_ffn": True}, "use_swiglu_ffn=True"),
        ({"model_type": "vit", "hidden_act": "silu"}, "hidden_act='silu'"),
    ],
)
def test_unsupported_architecture_is_rejected(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": "invalid"}))
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"cannot be converted.*{message}"):
        load_classifier(tmp_path)


def test_missing_shard_is_not_read_from_the_working_directory(tmp_path, monkeypatch):
    save_huggingface_checkpoint("ViTForImageClassification", tmp_path / "model", max_shard_size="20KB")
    shard_path = min((tmp_path / "model").glob("model-*.safetensors"))
    shard_path.rename(tmp_path / shard_path.name)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"lists {shard_path.name}, which does not exist"):
        load_classifier(tmp_path / "model")
