import numpy as np
import pytest
import torch
from data_samples import scan_source
from PIL import Image
from samples import create_tiny_model

from vitproof.config.image_size import ImageSize
from vitproof.data.batch_cache import DecodedImageCache
from vitproof.inference.evaluator import DatasetEvaluator, run_inference
from vitproof.inference.torch_model import TorchModel
from vitproof.models.loading import load_classifier
from vitproof.runtime.device import DeviceContext

CPU_CONTEXT = DeviceContext(torch.device("cpu"), "fp32", worker_count=0)
IMAGE_COUNT = 18


@pytest.fixture(scope="module")
def images(shift_image_directory):
    return scan_source(shift_image_directory)


@pytest.fixture(scope="module")
def classifier():
    classifier = load_classifier(create_tiny_model("plain"))
    classifier.model.eval()
    return classifier


@pytest.fixture
def load_reference_crop(shift_image_directory, images):
    """A function that decodes one image directly with Pillow, and returns its uint8 crop (3, H, W)."""

    def load_crop(index, transform):
        with Image.open(shift_image_directory / images.get_name(index)) as image:
            return np.array(transform.resize_and_crop(image)).transpose(2, 0, 1)

    return load_crop


def get_batch_inputs(indices, images):
    return {"index": indices, "crop": images.numpy()}


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_run_inference_writes_outputs_to_rows_of_each_batch(batch_size):
    images = torch.randint(256, (10, 3, 4, 4), dtype=torch.uint8)
    batches = ((rows.numpy(), images[rows]) for rows in torch.randperm(10).split(batch_size))

    def compute_outputs(rows, batch):
        return {"row": rows, "channel_max": batch.amax((2, 3)).numpy()}

    actual = run_inference(batches, compute_outputs, row_count=10)
    expected_channel_max = np.stack([image.numpy().max(axis=(1, 2)) for image in images])
    assert actual.keys() == {"row", "channel_max"}
    np.testing.assert_array_equal(actual["row"], np.arange(10), strict=True)
    np.testing.assert_array_equal(actual["channel_max"], expected_channel_max, strict=True)


def test_run_inference_without_batches_returns_no_outputs():
    assert run_inference([], get_batch_inputs, row_count=0) == {}


@pytest.mark.parametrize("indices", [None, np.array([17, 2, 9, 2, 0, 11, 5])], ids=["all", "unsorted_with_duplicate"])
@pytest.mark.parametrize(("batch_size", "max_batch_size"), [(1, None), (4, None), (64, None), (5, 2), (4, 1), (3, 8)])
def test_evaluator_matches_per_image_loop(images, classifier, load_reference_crop, indices, batch_size, max_batch_size):
    model, batch_sizes = TorchModel(classifier, CPU_CONTEXT, batch_size), []

    def compute_outputs(batch_indices, batch):
        batch_sizes.append(len(batch))
        return get_batch_inputs(batch_indices, batch) | {"logits": model.compute_logits(batch).numpy()}

    actual = DatasetEvaluator(images, model).evaluate(compute_outputs, indices=indices, max_batch_size=max_batch_size)

    expected_indices = np.arange(IMAGE_COUNT) if indices is None else indices
    expected_crops = np.stack([load_reference_crop(index, classifier.preprocessing) for index in expected_indices])
    with torch.no_grad():
        expected_logits = [classifier.model(torch.from_numpy(crop)[None] / 127.5 - 1) for crop in expected_crops]
    np.testing.assert_array_equal(actual["index"], expected_indices)
    np.testing.assert_array_equal(actual["crop"], expected_crops, strict=True)
    torch.testing.assert_close(torch.from_numpy(actual["logits"]), torch.cat(expected_logits))
    assert sum(batch_sizes) == len(expected_indices)
    assert max(batch_sizes) == min(batch_size, max_batch_size or batch_size, len(expected_indices))


def test_evaluator_returns_no_outputs_for_empty_selection(images, classifier):
    evaluator = DatasetEvaluator(images, TorchModel(classifier, CPU_CONTEXT))
    assert evaluator.evaluate(get_batch_inputs, indices=np.empty(0, np.int64)) == {}


def test_cached_evaluator_applies_requested_transform_to_overlapping_selections(
    images, classifier, load_reference_crop
):
    default_transform, resized_transform = (
        classifier.preprocessing,
        classifier.preprocessing.with_size(ImageSize(16, 16)),
    )
    transforms = [default_transform, default_transform, resized_transform]
    model = TorchModel(classifier, CPU_CONTEXT, batch_size=3)
    evaluator = DatasetEvaluator(images, model, transforms, cache=DecodedImageCache(1 << 20))
    rng = np.random.default_rng(0)
    for transform in (None, resized_transform, default_transform, resized_transform):
        indices = rng.permutation(IMAGE_COUNT)[:10]
        actual = evaluator.evaluate(get_batch_inputs, indices=indices, transform=transform)["crop"]
        expected = np.stack([load_reference_crop(index, transform or default_transform) for index in indices])
        np.testing.assert_array_equal(actual, expected, strict=True)
