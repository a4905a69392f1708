import numpy as np
import pytest
import torch
from augment_samples import create_generator, create_uniform_images

from vitproof import InputError, augment


def test_batch_order_is_transformed_then_clean_then_repeated():
    images, labels = create_uniform_images(20), torch.arange(20)
    original_images = images.clone()
    outputs, output_labels = augment.primitives(images, labels, create_generator(), share=0.5, repeat=0.25, depth=8)
    assert output_labels.tolist() == [*range(20), *range(5)]
    assert (outputs == images[output_labels]).flatten(1).all(1).tolist() == [False] * 10 + [True] * 15
    assert outputs.dtype == torch.uint8
    assert torch.equal(images, original_images)


def test_transformed_fraction_is_unbiased_for_batch_size_one():
    images, labels, generator = create_uniform_images(1, 8, 8), torch.zeros(1), create_generator()
    outputs = [augment.primitives(images, labels, generator, kinds="ripple", strength=4)[0] for _ in range(200)]
    assert np.mean([not torch.equal(output, images) for output in outputs]) == pytest.approx(0.65, abs=0.1)


def test_output_depends_on_generator_and_not_on_autocast():
    images, labels, global_rng_state = create_uniform_images(), torch.arange(6), torch.get_rng_state()
    expected, _ = augment.primitives(images, labels, create_generator(0), depth=8)
    reseeded_output, _ = augment.primitives(images, labels, create_generator(1), depth=8)
    with torch.autocast("cpu", torch.bfloat16):
        actual, _ = augment.primitives(images, labels, create_generator(0), depth=8)
    assert torch.equal(actual, expected)
    assert not torch.equal(reseeded_output, expected)
    assert torch.equal(torch.get_rng_state(), global_rng_state)


@pytest.mark.parametrize(
    ("images", "settings", "expected_message"),
    [
        (create_uniform_images() / 255, {}, "uint8"),
        (create_uniform_images(5), {}, "6 labels for 5 images"),
        (create_uniform_images(), {"kinds": ["wrap"]}, "one of warp"),
        (create_uniform_images(), {"share": 2}, "from 0 to 1"),
    ],
)
def test_invalid_argument_raises_input_error(images, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        augment.primitives(images, torch.arange(6), **settings)


@pytest.mark.parametrize(("settings", "is_mixed"), [({}, False), ({"overlay_source": "batch"}, True)])
def test_overlay_mixes_images_only_with_batch_source(settings, is_mixed):
    images = torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, 3, 8, 8)
    settings = settings | {"kinds": "overlay", "share": 1, "repeat": 0}
    outputs, _ = augment.primitives(images, torch.arange(2), create_generator(), **settings)
    assert torch.equal(outputs, images) != is_mixed
