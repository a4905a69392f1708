"""Audits of small synthetic datasets in the directory layouts of the published benchmarks."""

import json
import pkgutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from samples import create_image, create_tiny_model, save_model, write_class_directories

import vitproof
from vitproof import InputError
from vitproof.analysis.metrics import ALEXNET_ERRORS
from vitproof.corruptions import GROUPS, SEVERITIES
from vitproof.data.sources.benchmarks import CIFAR10_CLASS_NAMES, CIFAR100_CLASS_NAMES
from vitproof.label_map import get_imagenet_lemmas

IMAGENET_SYNSETS = list(get_imagenet_lemmas())


def create_constant_model(ranked_class_indices):
    """Create an ImageNet model whose logits do not depend on the image, and rank `ranked_class_indices` first."""
    model = create_tiny_model("plain", num_classes=1000)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias.zero_()
        model.head.bias[ranked_class_indices] = torch.arange(len(ranked_class_indices), 0, -1.0)
    return model


def run_accuracy_audit(data_directory, output_directory, **arguments):
    """Run an fp32 audit without the optional probes."""
    return vitproof.audit(data_directory, output_directory, probes="clean", precision="fp32", **arguments)


def write_imagenet_c(root):
    """Write one image of class 10 per condition, and three of class 1 (one for the fog conditions)."""
    for group, corruptions in GROUPS.items():
        for corruption in corruptions:
            image_counts = {IMAGENET_SYNSETS[1]: 1 if corruption == "fog" else 3, IMAGENET_SYNSETS[10]: 1}
            for severity in SEVERITIES:
                write_class_directories(root / group / corruption / str(severity), image_counts, size=(32, 32))
    return root


@pytest.fixture(scope="module")
def imagenet_directory(tmp_path_factory):
    image_counts = {IMAGENET_SYNSETS[1]: 3, IMAGENET_SYNSETS[10]: 1}
    return write_class_directories(tmp_path_factory.mktemp("imagenet"), image_counts)


@pytest.mark.parametrize("variant", ["a", "r"])
def test_imagenet_a_and_r_are_scored_with_and_without_logit_mask(tmp_path, imagenet_directory, variant):
    synsets = pkgutil.get_data("timm.data", f"_info/imagenet_{variant}_synsets.txt").decode().split()
    benchmark_directory = write_class_directories(tmp_path / "benchmark", dict.fromkeys(synsets, 1))
    (benchmark_directory / "README.txt").write_text("classes")
    masked_class_index = next(index for index, synset in enumerate(IMAGENET_SYNSETS) if synset not in synsets)
    model = create_constant_model([masked_class_index, IMAGENET_SYNSETS.index(synsets[5])])

    audit = run_accuracy_audit(imagenet_directory, tmp_path / "out", model=model, shift={variant: benchmark_directory})
    assert audit.metrics[f"shift/{variant}/top1"]["value"] == 1 / 200
    assert audit.metrics[f"shift/{variant}/unmasked/top1"]["value"] == 0
    dataset_metadata = audit.summary["protocol"]["sets"]
    assert dataset_metadata[f"shift/{variant}"]["benchmark"] == f"ImageNet-{variant.upper()}"
    assert not dataset_metadata["clean"]["masked"]


def test_imagenet_v2_directory_names_are_class_indices(tmp_path):
    data_directory = write_class_directories(tmp_path / "data", {"2": 1, "10": 2, "100": 5})
    audit = run_accuracy_audit(data_directory, tmp_path / "out", model=create_constant_model([10]))
    assert audit.metrics["clean/top1"]["value"] == 2 / 8


def test_imagenet_c_reports_mce_only_if_all_main_conditions_exist(tmp_path, imagenet_directory):
    benchmark_directory = write_imagenet_c(tmp_path / "benchmark")
    arguments = {"model": create_constant_model([1]), "shift": {"imagenet-c": benchmark_directory}}
    metrics = run_accuracy_audit(imagenet_directory, tmp_path / "complete", **arguments).metrics
    normalized_errors = [
        (0.5 if corruption == "fog" else 0.25) / alexnet_error for corruption, alexnet_error in ALEXNET_ERRORS.items()
    ]
    assert metrics["shift/imagenet-c/mce"]["value"] == pytest.approx(np.mean(normalized_errors))
    assert metrics["shift/imagenet-c/relative_mce"]["value"] == pytest.approx(0.25 / (0.819324 - 0.4348) / 15)
    assert metrics["shift/imagenet-c/top1"]["n"] == 4

    (benchmark_directory / "weather/fog/5").rename(tmp_path / "removed")
    partial_metrics = run_accuracy_audit(imagenet_directory, tmp_path / "partial", **arguments).metrics
    assert "shift/imagenet-c/mce" not in partial_metrics
    assert partial_metrics["shift/imagenet-c/fog/4/top1"]["value"] == 0.5


def test_imagenet_c_images_are_not_cropped(tmp_path, imagenet_directory):
    condition_directory = write_class_directories(tmp_path / "benchmark/fog/1", {IMAGENET_SYNSETS[1]: 1}, size=(32, 32))
    model, shift = create_tiny_model("plain", num_classes=1000).eval(), {"imagenet-c": tmp_path / "benchmark"}
    audit = run_accuracy_audit(imagenet_directory, tmp_path / "out", model=model, shift=shift, device="cpu")
    actual = audit.read_outcomes()["shift/imagenet-c/fog/1"]["confidence"].to_pylist()

    (image_path,) = condition_directory.glob("*/*")
    images_uint8 = torch.from_numpy(np.array(Image.open(image_path))).permute(2, 0, 1)[None]
    expected = [model(images_uint8 / 127.5 - 1).softmax(dim=1).max().item()]
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("directory_name", "class_names"),
    [("CIFAR-10-C", CIFAR10_CLASS_NAMES.split()), ("CIFAR-100-C", CIFAR100_CLASS_NAMES.split())],
    ids=["cifar10", "cifar100"],
)
def test_cifar_c_arrays_are_split_by_severity_and_pickles_are_rejected(tmp_path, directory_name, class_names):
    benchmark_directory, clean_directory = tmp_path / directory_name, tmp_path / "clean"
    benchmark_directory.mkdir()
    np.save(benchmark_directory / "labels.npy", np.tile([3, 3, 3, 8], 5).astype(np.uint8))
    images = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
    np.save(benchmark_directory / "fog.npy", images)
    # Each severity has four images, so index 13 is image #1 of severity 4.
    (clean_directory / class_names[3]).mkdir(parents=True)
    Image.fromarray(images[13]).save(clean_directory / class_names[3] / "0.png")
    model = create_tiny_model("plain", len(class_names))
    model_directory = save_model(model, tmp_path / "model", label_names=class_names[::-1])
    arguments = {"model": model_directory, "shift": {"cifar-c": benchmark_directory}, "device": "cpu"}

    outcomes = run_accuracy_audit(clean_directory, tmp_path / "out", **arguments).read_outcomes()
    rows_by_name = {row["name"]: row for row in outcomes["shift/cifar-c/fog/4"].to_pylist()}
    assert rows_by_name["#1"]["label"] == class_names[3]
    assert rows_by_name["#3"]["label"] == class_names[8]
    assert rows_by_name["#1"]["confidence"] == pytest.approx(outcomes["clean"]["confidence"][0].as_py(), abs=1e-6)

    np.save(benchmark_directory / "labels.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError, match="not a plain NumPy array"):
        vitproof.audit(clean_directory, tmp_path / "rejected", **arguments)


def test_cifar100_class_names_match_published_dataset(shared_directory):
    schema = pq.read_schema(next(shared_directory.glob("data/cifar100/test-*")))
    expected = json.loads(schema.metadata[b"huggingface"])["info"]["features"]["fine_label"]["names"]
    assert CIFAR100_CLASS_NAMES.split() == expected


def test_shape_bias_averages_probabilities_per_category_and_excludes_stimuli_without_conflict(
    tmp_path, imagenet_directory
):
    stimulus_directory, rng = tmp_path / "stimuli", np.random.default_rng(0)
    for stem in ("oven1-cat1", "oven2-dog1", "oven3-oven1", "cat1-oven1", "dog1-cat2"):
        category_directory = stimulus_directory / stem.split("-")[0][:-1]
        category_directory.mkdir(parents=True, exist_ok=True)
        create_image("red", rng).save(category_directory / f"{stem}.png")
    # The dog class has the largest logit, but the oven category has the largest mean probability over its classes.
    dog_class_index, oven_class_index = 152, 766
    model = create_constant_model([dog_class_index, oven_class_index])

    audit = run_accuracy_audit(imagenet_directory, tmp_path / "out", model=model, cue_conflict=stimulus_directory)
    assert audit.metrics["shape_bias"]["value"] == pytest.approx(2 / 3)
    assert audit.metrics["shape_bias"]["n"] == 3
    assert audit.metrics["shape_bias/oven"]["value"] == 1
    assert audit.metrics["shape_bias/cat"]["value"] == 0
    assert audit.metrics["cue_conflict/shape/top1"]["n"] == 4
