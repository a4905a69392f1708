import struct

import numpy as np
import pytest
from data_samples import compute_source_fingerprint, count_images_per_class, scan_source
from torch.utils.data import Subset
from torchvision import datasets, transforms

from vitproof import InputError
from vitproof.config.schema import Recipe
from vitproof.data.training_data import load_training_data
from vitproof.label_map import LabelMap, get_imagenet_lemmas


def test_torchvision_dataset_is_loaded_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    raw_directory = tmp_path / "datasets/MNIST/raw"
    raw_directory.mkdir(parents=True)
    for split, image_count in (("train", 20), ("t10k", 4)):
        image_bytes = np.random.default_rng(image_count).bytes(image_count * 784)
        label_bytes = bytes([3, 7] * (image_count // 2))
        image_header, label_header = (
            struct.pack(">4I", 2051, image_count, 28, 28),
            struct.pack(">2I", 2049, image_count),
        )
        (raw_directory / f"{split}-images-idx3-ubyte").write_bytes(image_header + image_bytes)
        (raw_directory / f"{split}-labels-idx1-ubyte").write_bytes(label_header + label_bytes)
    assert count_images_per_class(scan_source("mnist")) == {"3 - three": 2, "7 - seven": 2}
    assert len(load_training_data("mnist", None, Recipe()).train) == 16


def test_pil_and_tensor_datasets_have_the_same_fingerprint(shift_image_directory):
    expected = scan_source(datasets.ImageFolder(shift_image_directory))
    assert count_images_per_class(expected) == {"blue": 6, "green": 6, "red": 6}
    tensor_dataset = datasets.ImageFolder(shift_image_directory, transforms.ToTensor())
    assert compute_source_fingerprint(tensor_dataset) == expected.compute_fingerprint()


def test_subset_uses_the_class_names_of_its_dataset(shift_image_directory):
    dataset = datasets.ImageFolder(shift_image_directory, transforms.ToTensor())
    assert count_images_per_class(scan_source(Subset(dataset, [0, 17]))) == {"blue": 1, "red": 1}


def test_normalized_tensors_raise(shift_image_directory):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    with pytest.raises(InputError, match="already normalized"):
        scan_source(datasets.ImageFolder(shift_image_directory, transform))


def test_repeated_class_names_stay_distinct(shift_image_directory):
    dataset = datasets.ImageFolder(shift_image_directory)
    dataset.classes = ["bat", "cat", "bat"]
    assert count_images_per_class(scan_source(dataset)) == {"bat (0)": 6, "bat (2)": 6, "cat": 6}


def test_imagenet_lemmas_match_a_model_with_the_same_list(shift_image_directory):
    dataset = datasets.ImageFolder(shift_image_directory)
    dataset.classes = [lemmas.split(",")[0] for lemmas in get_imagenet_lemmas().values()]
    dataset.targets = [0, 134, 517] * 6  # The last two are both "crane".
    assert scan_source(dataset).map_labels(LabelMap(tuple(dataset.classes))).tolist() == dataset.targets
