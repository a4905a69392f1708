"""A stored manifest that lacks a setting must match a request in which that setting has its legacy default."""

import json

import pytest

from vitproof import InputError
from vitproof.artifacts.manifests import build_corrupt_manifest, build_harden_manifest, build_train_manifest
from vitproof.artifacts.output_directory import check_manifest
from vitproof.config.fields import apply_overrides, create_legacy_config
from vitproof.config.identity import get_result_settings
from vitproof.config.schema import AuditConfig, CorruptConfig, Recipe


def create_train_manifest(recipe):
    return build_train_manifest(
        recipe,
        plugin_hashes={},
        world_size=1,
        precision="fp32",
        initial_model_fingerprint="a",
        train_fingerprint="b",
        val_fingerprint="c",
    )


def create_harden_manifest(config):
    return build_harden_manifest(config, dataset_fingerprints=["a"], shift_names=[], cue_conflict_fingerprint=None)


def create_corrupt_manifest(config):
    return build_corrupt_manifest(config, "a")


def write_manifest(directory, command, inputs):
    (directory / "request.json").write_text(json.dumps({"format": 1, "command": command, "request": inputs}))


@pytest.mark.parametrize(
    ("create_manifest", "config"),
    [
        (create_train_manifest, create_legacy_config(Recipe)),
        (create_harden_manifest, create_legacy_config(AuditConfig)),
        (create_corrupt_manifest, create_legacy_config(CorruptConfig)),
    ],
)
def test_absent_settings_have_their_legacy_defaults(tmp_path, create_manifest, config):
    manifest = create_manifest(config)
    setting_keys = get_result_settings(config)
    inputs = {
        key: {} if key == "settings" else value for key, value in manifest.inputs.items() if key not in setting_keys
    }
    write_manifest(tmp_path, manifest.command, inputs | ({"precision": "fp32"} if manifest.command == "train" else {}))
    check_manifest(tmp_path, create_manifest(apply_overrides(config, {"workers": 3})))
    with pytest.raises(InputError, match=r"seed \(0 against 1\)"):
        check_manifest(tmp_path, create_manifest(apply_overrides(config, {"seed": 1})))


def test_stored_value_counts_only_if_the_recipe_uses_it(tmp_path):
    recipe = create_legacy_config(Recipe)
    inputs = create_train_manifest(recipe).inputs
    write_manifest(tmp_path, "train", inputs | {"settings": {"negative.weight": 2.0, "search": ["ramp=0,1"]}})
    check_manifest(tmp_path, create_train_manifest(recipe))

    write_manifest(tmp_path, "train", inputs | {"settings": {"negative.weight": 2.0, "negative.loss": "l2"}})
    with pytest.raises(InputError, match=r"negative\.weight \(2\.0 against 1\.0\)"):
        check_manifest(tmp_path, create_train_manifest(apply_overrides(recipe, {"negative.loss": "l2"})))


def test_stored_setting_that_this_version_lacks_is_refused(tmp_path):
    inputs = create_train_manifest(Recipe()).inputs
    write_manifest(tmp_path, "train", inputs | {"settings": {"optimizer.unknown": 1}})
    with pytest.raises(InputError, match=r"optimizer\.unknown"):
        check_manifest(tmp_path, create_train_manifest(Recipe()))
