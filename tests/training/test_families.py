"""Both papers' methods, and the probes on tokens and attention, through `train` and `audit` on each family."""

import math

import pytest
import timm
import torch
from samples import PUBLISHED_FAMILIES, create_tiny_model, write_textured_directories
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

import vitproof
from vitproof.config.recipes import resolve_recipe
from vitproof.models.loading import load_classifier
from vitproof.training.defaults import resolve_defaults


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Textured images. On a flat color, tokens are equal, where the gradient of their cosine is zero."""
    return write_textured_directories(tmp_path_factory.mktemp("train"), image_count=15)


@pytest.fixture(scope="module")
def shift_image_directory(tmp_path_factory):
    return write_textured_directories(tmp_path_factory.mktemp("test"), image_count=2, seed=1)


def compute_auxiliary_losses(model, run, image_directory):
    """Return the weighted negative and diversity losses of `model` on all images, with fixed views and no mixing."""
    preprocessing = load_classifier(run).preprocessing
    dataset = ImageFolder(image_directory, lambda image: image.resize(preprocessing.input_shape[:0:-1]))
    images = preprocessing.normalize(torch.stack([pil_to_tensor(image) for image, _ in dataset]))
    objective = vitproof.Objective(model, "diverse", negative={"loss": "uniform"}).eval()
    with torch.no_grad():
        terms = objective(images, torch.tensor(dataset.targets), torch.Generator().manual_seed(0)).terms
    return {
        method: sum(objective.term_weights[name] * value for name, value in terms.items() if name.startswith(method))
        for method in ("negative", "diversity")
    }


@pytest.mark.parametrize("family", [*PUBLISHED_FAMILIES, "convnext"])
def test_both_losses_decrease_and_the_run_is_audited(
    family, image_directory, shift_image_directory, fast_train_settings, tmp_path
):
    # The uniform loss of a new head starts at its minimum, so the model keeps a head that is confident from the start.
    model = create_tiny_model(family, num_classes=2)
    model.get_classifier().bias.data[0] = 2
    model.pretrained_cfg["label_names"] = ["a", "b"]
    settings = fast_train_settings | {
        "model": model,
        "image_size": 64 if family == "convnext" else 32,
        "head": "keep",
        "lr": 1e-2,
    }
    run = vitproof.train(image_directory, tmp_path / "run", recipe="diverse", negative={"loss": "uniform"}, **settings)

    initial_losses = compute_auxiliary_losses(model, run, image_directory)
    final_losses = compute_auxiliary_losses(load_classifier(run).model, run, image_directory)
    assert final_losses["negative"] < initial_losses["negative"]
    assert final_losses["diversity"] < initial_losses["diversity"]

    probes = ["redundancy"] if family == "convnext" else ["redundancy", "attention"]
    audit = vitproof.audit(shift_image_directory, tmp_path / "audit", model=run, probes=probes, workers=0)
    assert 0 < audit.metrics["redundancy/token_similarity/2"]["value"] < 1
    assert ("redundancy/head_similarity/2" in audit.metrics) == (family != "convnext")
    assert ("redundancy/effective_rank/2" in audit.metrics) == (family != "convnext")


@pytest.mark.parametrize(
    ("architecture", "width", "layer_decay", "tile_size"),
    [("eva02_base_patch14_224", 768, 0.85, 14), ("twins_svt_small", 512, 0.85, 16), ("resnet50_clip", 192, 1, 16)],
)
def test_defaults_follow_the_width_of_the_attention_layers(architecture, width, layer_decay, tile_size):
    classifier = load_classifier(create_tiny_model("plain"))
    with torch.device("meta"):
        classifier.model = timm.create_model(architecture)
    settings = {"batch_size": 64, "optimizer.position_lr_scale": 1}  # Its default would read the meta tensors.
    recipe = resolve_defaults(resolve_recipe("negative", settings), classifier, image_count=1000)
    assert recipe.lr == pytest.approx(3e-4 * math.sqrt(192 / width), rel=0.03)
    assert recipe.optimizer.layer_decay == layer_decay
    assert vitproof.Objective(classifier.model, recipe).backbone.tile_size == tile_size
