import numpy as np
import pytest
from PIL import Image
from samples import create_tiny_model, write_textured_directories

import vitproof
from vitproof.artifacts.training_images import read_training_images
from vitproof.data.scanning import filter_readable_images
from vitproof.data.sources import open_source

TRAIN_SETTINGS = {"recipe": "plain", "epochs": 1, "workers": 0}
AUDIT_SETTINGS = {"probes": ["clean"], "workers": 0}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A run that was trained on all 20 images of train/, and leaky/, which has 12 new images and 4 copies."""
    root = tmp_path_factory.mktemp("exclusion")
    write_textured_directories(root / "train", 10)
    write_textured_directories(root / "val", 3, seed=1)
    write_textured_directories(root / "leaky", 6, seed=2)
    for label in "ab":
        (root / f"leaky/{label}/exact.png").write_bytes((root / f"train/{label}/0.png").read_bytes())
        Image.open(root / f"train/{label}/1.png").resize((64, 48)).save(root / f"leaky/{label}/resized.jpg")
    model = create_tiny_model("plain")
    vitproof.train(root / "train", root / "run", val=root / "val", model=model, **TRAIN_SETTINGS)
    return root


def count_scored_and_excluded(data, output_directory, model, **settings):
    audit = vitproof.audit(data, output_directory, model=model, **AUDIT_SETTINGS | settings)
    return audit.metrics["clean/top1"]["n"], audit.summary["protocol"]["sets"]["clean"]["excluded"]


@pytest.mark.parametrize(("group", "expected"), [("auto", (12, 4)), ("none", (14, 2))])
def test_training_images_and_their_copies_are_excluded(workspace, tmp_path, group, expected):
    assert count_scored_and_excluded(workspace / "leaky", tmp_path, workspace / "run", group=group) == expected


@pytest.mark.parametrize("format", ["timm", "transformers"])
def test_exclusion_follows_an_export(workspace, tmp_path, format):
    pytest.importorskip(format)
    export = vitproof.export(workspace / "run", tmp_path / "export", format=format)
    assert count_scored_and_excluded(workspace / "leaky", tmp_path / "audit", export) == (12, 4)


def test_exclusion_follows_a_second_stage(workspace, tmp_path):
    data = write_textured_directories(tmp_path / "data", 10, seed=3)
    run = vitproof.train(data, tmp_path / "run", model=workspace / "run", **TRAIN_SETTINGS)
    assert count_scored_and_excluded(workspace / "leaky", tmp_path / "audit", run) == (12, 4)


@pytest.mark.parametrize("jpeg_quality", [None, 85])
def test_exclusion_follows_corrupt(workspace, tmp_path, jpeg_quality):
    settings = {"corruptions": ["gaussian_noise"], "severities": [5], "jpeg_quality": jpeg_quality, "workers": 0}
    vitproof.corrupt(workspace / "leaky", tmp_path / "corrupted", **settings)
    data = tmp_path / "corrupted/gaussian_noise/5"
    assert count_scored_and_excluded(data, tmp_path / "audit", workspace / "run") == (12, 4)


def test_audit_of_only_training_images_raises(workspace, tmp_path):
    with pytest.raises(vitproof.InputError, match="trained on all 20 images"):
        vitproof.audit(workspace / "train", tmp_path, model=workspace / "run", **AUDIT_SETTINGS)


def test_gate_on_a_shift_set_of_training_images_fails(workspace, tmp_path):
    shift, gates = {"seen": workspace / "train"}, ["shift/seen/top1>=0"]
    audit = vitproof.audit(
        workspace / "val", tmp_path, model=workspace / "run", shift=shift, gates=gates, **AUDIT_SETTINGS
    )
    assert not audit.passed
    assert "shift/seen/top1" not in audit.metrics


def test_weights_store_only_hashes_of_the_training_images(workspace):
    stored = read_training_images(workspace / "run/model.safetensors")
    images = filter_readable_images(open_source(workspace / "train")["all"]())
    assert np.array_equal(stored.content_hashes, np.sort(images.content_hashes))
    assert stored.perceptual_hashes.shape == (20, 19)
