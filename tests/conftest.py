from pathlib import Path

import pytest
import torch
from samples import create_tiny_model, save_model, write_class_directories

import vitproof
from vitproof.cli import main

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_directory():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the real images and reference figures in ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Redirect vitproof's cache. huggingface_hub resolved its own cache directory on import, so it is unaffected."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seed_global_generator():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Three classes that differ in color."""
    return write_class_directories(tmp_path_factory.mktemp("images"), {"blue": 15, "green": 15, "red": 15})


@pytest.fixture(scope="session")
def shift_image_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("shift"), {"blue": 6, "green": 6, "red": 6}, seed=1)


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """The directory of a small ViT with ImageNet's classes and random weights."""
    return save_model(create_tiny_model("plain", num_classes=1000), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def fast_train_settings(model_directory):
    """Settings that fit `image_directory` in under a second."""
    return {"model": model_directory, "epochs": 4, "batch_size": 12, "lr": 3e-3, "precision": "fp32", "workers": 0}


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, image_directory, fast_train_settings):
    return vitproof.train(image_directory, tmp_path_factory.mktemp("run"), recipe="plain", **fast_train_settings)


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command line and returns its exit code, standard output and standard error."""

    def run_command(*arguments):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        return exit_code, *capsys.readouterr()

    return run_command
