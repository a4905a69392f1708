import dataclasses
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import httpx
from samples import create_tiny_model, write_class_directories
from training_samples import load_weights

import vitproof
from vitproof import InputError
from vitproof.config.recipes import resolve_recipe
from vitproof.models.loading import load_classifier
from vitproof.seeding import derive_seed
from vitproof.training.setup import InitialModelLoader


@pytest.fixture
def recipe(model_directory):
    return resolve_recipe("plain", {"model": str(model_directory)})


@pytest.fixture
def load_classifier_spy(monkeypatch):
    spy = Mock(wraps=load_classifier)
    monkeypatch.setattr("vitproof.training.setup.load_classifier", spy)
    return spy


@pytest.mark.parametrize("search", [[], ["lr=1e-3,3e-3", "image_size=32,48"]], ids=["single_run", "search"])
def test_train_loads_initial_model_once(tmp_path, image_directory, fast_train_settings, load_classifier_spy, search):
    vitproof.train(image_directory, tmp_path, search=search, max_steps=1, **fast_train_settings)
    assert load_classifier_spy.call_count == 1


def test_initial_model_copies_are_independent(model_directory, recipe):
    loader = InitialModelLoader()
    modified_classifier = loader.load_initial_model(dataclasses.replace(recipe, image_size=64))
    modified_classifier.has_new_head = True
    for parameter in modified_classifier.model.parameters():
        torch.nn.init.zeros_(parameter)

    actual, expected = loader.load_initial_model(recipe), load_classifier(model_directory)
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert actual.preprocessing == expected.preprocessing
    assert not actual.has_new_head


@pytest.mark.parametrize("pretrained", [True, False])
def test_cached_and_uncached_loads_give_equal_weights_and_global_rng_state(
    model_directory, recipe, load_classifier_spy, pretrained
):
    torch.manual_seed(derive_seed(recipe.seed, "weights"))
    expected_weights = load_classifier(model_directory, pretrained=pretrained).model.state_dict()
    expected_rng_state = torch.get_rng_state()

    loader = InitialModelLoader()
    for unrelated_seed in (1, 2):
        torch.manual_seed(unrelated_seed)
        classifier = loader.load_initial_model(dataclasses.replace(recipe, pretrained=pretrained))
        assert torch.equal(torch.get_rng_state(), expected_rng_state)
        torch.testing.assert_close(classifier.model.state_dict(), expected_weights, rtol=0, atol=0)
    assert load_classifier_spy.call_count == 1


@pytest.mark.parametrize("overrides", [{"seed": 1}, {"pretrained": True}, {"model_args": ("depth=2",)}], ids=str)
def test_changed_model_setting_invalidates_cached_model(recipe, overrides):
    recipe = dataclasses.replace(recipe, pretrained=False)
    changed_recipe = dataclasses.replace(recipe, **overrides)
    loader = InitialModelLoader()
    previous_fingerprint = loader.load_initial_model(recipe).compute_fingerprint()
    actual = loader.load_initial_model(changed_recipe).compute_fingerprint()
    expected = InitialModelLoader().load_initial_model(changed_recipe).compute_fingerprint()
    assert actual == expected != previous_fingerprint


def test_second_stage_keeps_head_and_resizes_position_embeddings(
    tmp_path, trained_run, image_directory, fast_train_settings
):
    settings = fast_train_settings | {"model": trained_run, "image_size": 64, "lr": 0, "epochs": 1}
    weights = load_weights(vitproof.train(image_directory, tmp_path, recipe="negative", **settings))
    assert weights["pos_embed"].shape[1] == 1 + 8 * 8
    assert torch.equal(weights["head.weight"], load_weights(trained_run)["head.weight"])


@pytest.mark.parametrize(("settings", "expected_class_count"), [({"head": "keep"}, 1000), ({}, 2)])
def test_imagenet_head_is_replaced_unless_head_is_keep(tmp_path, fast_train_settings, settings, expected_class_count):
    data_directory = write_class_directories(tmp_path / "data", {"n01440764": 4, "goldfish": 4})
    run = vitproof.train(data_directory, tmp_path / "run", **fast_train_settings | settings)
    assert len(load_weights(run)["head.bias"]) == expected_class_count


def test_new_multilayer_head_has_nonzero_weights_after_training(tmp_path, image_directory, fast_train_settings):
    initial_settings = {"model": "repvit_m0_9", "pretrained": False, "image_size": 32, "max_steps": 1}
    initial_run = vitproof.train(image_directory, tmp_path / "initial", **fast_train_settings | initial_settings)
    settings = fast_train_settings | {"model": initial_run, "head": "new", "max_steps": 2}
    weights = load_weights(vitproof.train(image_directory, tmp_path / "fine_tuned", **settings))
    assert all(tensor.any() for name, tensor in weights.items() if name.startswith("head") and name.endswith("weight"))


def test_model_instance_that_timm_cannot_rebuild_is_rejected_before_training(
    tmp_path, image_directory, fast_train_settings
):
    model = create_tiny_model("plain")
    model.blocks = model.blocks[:2]
    with pytest.raises(InputError, match="could not rebuild"):
        vitproof.train(image_directory, tmp_path / "run", **fast_train_settings | {"model": model})
    assert not (tmp_path / "run").exists()


def test_only_the_first_seed_contacts_the_hub(model_directory, recipe, tmp_path, monkeypatch):
    """The Hub is a stub that serves the files of `model_directory`."""
    requests = []

    def serve_file(request):
        requests.append(request)
        content = (model_directory / request.url.path.rpartition("/")[2]).read_bytes()
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(content)}"', "Content-Length": str(len(content))}
        return httpx.Response(200, headers=headers, content=content if request.method == "GET" else b"")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hooks = {"request": [huggingface_hub.utils._http.hf_request_event_hook]}
    client = httpx.Client(transport=httpx.MockTransport(serve_file), event_hooks=hooks)
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
    loader, hub_recipe = InitialModelLoader(), dataclasses.replace(recipe, model="owner/model")
    loader.load_initial_model(hub_recipe)
    assert requests
    requests.clear()

    actual = loader.load_initial_model(dataclasses.replace(hub_recipe, seed=1)).compute_fingerprint()
    actual_rng_state = torch.get_rng_state()
    assert not requests
    assert not huggingface_hub.is_offline_mode()
    assert actual == InitialModelLoader().load_initial_model(dataclasses.replace(recipe, seed=1)).compute_fingerprint()
    assert torch.equal(actual_rng_state, torch.get_rng_state())
