import pytest
import torch
from safetensors.torch import load_file
from samples import create_tiny_model, write_class_directories

import vitproof
from vitproof import InputError
from vitproof.models.loading import load_classifier


def test_weights_depend_on_seed_but_not_on_worker_count(tmp_path, image_directory, fast_train_settings):
    settings = fast_train_settings | {"epochs": 2, "drop_path": 0.2, "device": "cpu"}

    def train_and_load_weights(run_name, **overrides):
        run = vitproof.train(image_directory, tmp_path / run_name, **settings | overrides)
        return load_file(run.directory / "model.safetensors")

    baseline_weights = train_and_load_weights("baseline")
    torch.testing.assert_close(train_and_load_weights("two_workers", workers=2), baseline_weights, rtol=0, atol=0)
    assert not torch.equal(train_and_load_weights("seed_1", seed=1)["head.weight"], baseline_weights["head.weight"])


def test_small_imbalanced_dataset_trains_with_clamped_batch_size(tmp_path, fast_train_settings):
    data_directory = write_class_directories(tmp_path / "data", {"red": 5, "blue": 1})
    run = vitproof.train(data_directory, tmp_path / "run", **fast_train_settings)
    assert run.summary["settings"]["batch_size"] == 5


def test_single_class_dataset_is_rejected(tmp_path, fast_train_settings):
    data_directory = write_class_directories(tmp_path / "data", {"red": 5})
    with pytest.raises(InputError, match="one class, 'red'"):
        vitproof.train(data_directory, tmp_path / "run", **fast_train_settings)


def test_model_instance_is_not_modified(tmp_path, image_directory, fast_train_settings):
    model = create_tiny_model("plain")
    run = vitproof.train(image_directory, tmp_path, **fast_train_settings | {"model": model})
    torch.testing.assert_close(model.state_dict(), create_tiny_model("plain").state_dict())
    assert load_classifier(run).label_map.names == ("blue", "green", "red")


def test_integer_labels_map_to_equal_output_indices(tmp_path, fast_train_settings):
    dataset = torch.utils.data.TensorDataset(torch.rand(24, 3, 32, 32), torch.arange(24) % 12)
    run = vitproof.train(dataset, tmp_path / "run", **fast_train_settings | {"max_steps": 1})
    assert load_classifier(run).label_map.names == tuple(map(str, range(12)))

    model = create_tiny_model("plain", num_classes=12)
    audit = vitproof.audit(dataset, tmp_path / "audit", model=model, classes="abcdefghijkl", probes="clean")
    label_by_image_name = {row["name"]: row["label"] for row in audit.read_outcomes()["clean"].to_pylist()}
    assert label_by_image_name["#10"] == "k"


def test_run_summary_lists_inactive_settings_at_their_defaults(trained_run):
    expected = {"primitives.share": 0.65, "primitives.repeat": 0.3, "ramp": 0, "fit_head": False, "interpolate": 0}
    assert {key: trained_run.summary["settings"][key] for key in expected} == expected


def test_train_leaves_the_global_generator_unchanged(tmp_path, image_directory, fast_train_settings):
    expected = torch.get_rng_state()
    vitproof.train(image_directory, tmp_path, max_steps=1, **fast_train_settings)
    assert torch.equal(torch.get_rng_state(), expected)
