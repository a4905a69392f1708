import numpy as np
import pytest
import timm
import torch
from samples import create_image, create_tiny_model
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from vitproof.errors import InputError
from vitproof.models.loading import load_classifier
from vitproof.preprocessing import convert_to_grayscale


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("crop_pct", [0.85, 1.0, 1.15, 1.1])
@pytest.mark.parametrize("input_shape", [(3, 32, 32), (3, 16, 56), (1, 40, 24)])
def test_preprocessing_matches_timm_transform(crop_mode, crop_pct, input_shape):
    channel_count, *size = input_shape
    model = create_tiny_model("plain", img_size=size, in_chans=channel_count, depth=1)
    model.pretrained_cfg |= {"crop_mode": crop_mode, "crop_pct": crop_pct, "mean": (0.1, 0.2, 0.3)[:channel_count]}
    preprocessing = load_classifier(model).preprocessing
    assert preprocessing.input_shape == input_shape
    transform = timm.data.create_transform(**timm.data.resolve_input_data_config(model))
    rng = np.random.default_rng(0)
    for image_size in [(61, 40), (33, 97), (20, 20), *rng.integers(12, 100, (12, 2)).tolist()]:
        image = create_image("red", rng, image_size)
        actual = preprocessing.normalize(pil_to_tensor(preprocessing.resize_and_crop(image))[None])[0]
        torch.testing.assert_close(actual, transform(image.convert("L" if channel_count == 1 else "RGB")))


def test_grayscale_conversion_matches_pillow():
    image = torch.randint(256, (3, 512, 512), dtype=torch.uint8)
    assert torch.equal(convert_to_grayscale(image[None])[0], pil_to_tensor(to_pil_image(image).convert("L")))


def test_other_channel_counts_are_refused():
    with pytest.raises(InputError, match="in_chans=4"):
        load_classifier(create_tiny_model("plain", in_chans=4))
