"""The bit depth across training stages and commands, and the setting `val_share`."""

import numpy as np
import pytest
from PIL import Image
from samples import write_class_directories

import vitproof
from vitproof import InputError
from vitproof.artifacts.resumption import StoredSplit
from vitproof.artifacts.training_images import read_training_images
from vitproof.config.schema import Recipe
from vitproof.data.training_data import load_training_data


def write_deep_images(root, levels, seed=0):
    """Write a class of 16-bit PNGs for each of `levels`, with values from the level to 100 above it."""
    rng = np.random.default_rng(seed)
    for label, level in levels.items():
        (root / label).mkdir(parents=True)
        for index in range(10):
            values = rng.integers(level, level + 100, (32, 32), dtype=np.uint16)
            Image.fromarray(values).save(root / label / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def twelve_bit_run(tmp_path_factory, fast_train_settings):
    root = tmp_path_factory.mktemp("deep")
    data = write_deep_images(root / "data", {"dark": 900, "light": 3600})
    return vitproof.train(data, root / "run", recipe="plain", group="none", **fast_train_settings | {"epochs": 10})


@pytest.mark.parametrize(("bit_depth", "expected_label"), [(None, "dark"), (10, "light")])
def test_dark_images_are_scaled_by_the_training_depth(twelve_bit_run, tmp_path, bit_depth, expected_label):
    """On their own, these images would be taken for 10 bits, at which they are as bright as the class "light"."""
    data = write_deep_images(tmp_path / "data", {"dark": 900}, seed=1)
    exported_model = vitproof.export(twelve_bit_run, tmp_path / "export", format="timm")
    settings = {"model": exported_model, "bit_depth": bit_depth, "workers": 0, "precision": "fp32"}
    assert {prediction.label for prediction in vitproof.predict(data, **settings)} == {expected_label}
    audit = vitproof.audit(data, tmp_path / "audit", probes=["clean"], group="none", **settings)
    assert audit.metrics["clean/top1"]["value"] == (expected_label == "dark")


@pytest.mark.parametrize(("bit_depth", "expected_depth"), [(None, 12), (10, 10)])
def test_second_stage_defaults_to_the_previous_depth(
    twelve_bit_run, tmp_path, fast_train_settings, bit_depth, expected_depth
):
    data = write_deep_images(tmp_path / "data", {"dark": 0, "light": 900}, seed=1)
    settings = fast_train_settings | {"model": twelve_bit_run, "epochs": 1, "bit_depth": bit_depth}
    run = vitproof.train(data, tmp_path / "run", recipe="plain", group="none", **settings)
    assert read_training_images(run.directory / "model.safetensors").bit_depth == expected_depth


def test_second_stage_of_a_format1_run_measures_the_depth(tmp_path, request):
    previous_stages = read_training_images(request.config.rootpath / "tests/format1/run/model.safetensors")
    data = write_deep_images(tmp_path, {"dark": 900, "light": 3600})
    assert load_training_data(data, None, Recipe(group="none"), previous_stages=previous_stages).train.bit_depth == 12


def test_val_share_is_refused_if_nothing_is_held_out(tmp_path):
    recipe = Recipe(val_share=0.5)
    train = write_class_directories(tmp_path / "train", {"red": 4, "blue": 4})
    val = write_class_directories(tmp_path / "val", {"red": 1, "blue": 1}, seed=1)
    with pytest.raises(InputError, match=r"val_share=0.5 has no effect, because --val"):
        load_training_data(train, val, recipe)
    with pytest.raises(InputError, match="has a validation split"):
        load_training_data(tmp_path, None, recipe)

    data = load_training_data(tmp_path, None, recipe, include_test_split=True, needs_selection_set=True)
    assert len(data.hold_out_selection_set(recipe).val) == 4
    stored_split = StoredSplit(data.held_out_hashes, data.val.content_hashes)
    assert len(load_training_data(tmp_path, None, recipe, stored_split=stored_split).val) == 2


def test_harden_refuses_val_share_without_a_selection_set(tmp_path, fast_train_settings):
    write_class_directories(tmp_path / "data/train", {"red": 4, "blue": 4})
    write_class_directories(tmp_path / "data/val", {"red": 1, "blue": 1}, seed=1)
    with pytest.raises(InputError, match=r"val_share=0.5 has no effect"):
        vitproof.harden(tmp_path / "data", tmp_path / "out", val_share=0.5, **fast_train_settings)


def test_dark_shift_set_is_scaled_by_the_depth_of_the_clean_set(tmp_path):
    def classify(images):
        return (images.mean(dim=(1, 2, 3)) - 0.5).sigmoid()

    clean = write_deep_images(tmp_path / "clean", {"dark": 900, "light": 3600})
    shift = {"night": write_deep_images(tmp_path / "night", {"dark": 900}, seed=1)}
    settings = {"classes": ["dark", "light"], "mean": [0], "std": [1], "image_size": 32, "group": "none", "workers": 0}
    audit = vitproof.audit(clean, tmp_path / "audit", model=classify, shift=shift, probes=["clean"], **settings)
    assert audit.metrics["shift/night/top1"]["value"] == 1
