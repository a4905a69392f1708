import pytest
from samples import snapshot_directory

import vitproof
from vitproof import InputError


def test_finished_run_is_reused_and_never_modified(
    trained_run, image_directory, shift_image_directory, fast_train_settings
):
    expected_files = snapshot_directory(trained_run.directory)
    assert vitproof.train(image_directory, trained_run.directory, recipe="plain", **fast_train_settings) == trained_run
    with pytest.raises(InputError, match="training_images"):
        vitproof.train(shift_image_directory, trained_run.directory, recipe="plain", **fast_train_settings)
    assert snapshot_directory(trained_run.directory) == expected_files


def test_modified_plugin_causes_manifest_mismatch(tmp_path, image_directory, fast_train_settings):
    plugin_path = tmp_path / "plugin.py"
    settings = fast_train_settings | {
        "recipe": "negative",
        "negative.views": f"{plugin_path}:flip_images",
        "max_steps": 1,
    }
    plugin_path.write_text("def flip_images(images, tile, generator=None):\n    return images.flip(2)\n")
    vitproof.train(image_directory, tmp_path / "run", **settings)
    plugin_path.write_text("def flip_images(images, tile, generator=None):\n    return images.flip(3)\n")
    with pytest.raises(InputError, match="own_functions"):
        vitproof.train(image_directory, tmp_path / "run", **settings)


def test_directory_of_diverged_run_is_reusable_with_different_settings(tmp_path, image_directory, fast_train_settings):
    with pytest.raises(InputError, match="not finite"):
        vitproof.train(image_directory, tmp_path, **fast_train_settings | {"lr": 1e30})
    assert vitproof.train(image_directory, tmp_path, **fast_train_settings).summary["steps"] == 12
