import pytest
import torch
from samples import FAMILIES, create_tiny_model
from torch import nn
from torch.nn import functional as F

from vitproof import InputError, Objective, diversity, patches
from vitproof.augment import mixing
from vitproof.objective.regularizers import MEASURES

DIVERSE_RECIPE_TERMS = {
    "cross_entropy",
    "diversity_mixing",
    "diversity_within",
    "diversity_across",
    "diversity_attention",
    "diversity_weights",
}


def create_objective_with_all_terms(family, model, **settings):
    # The Swin presets disable the across term, whose layers must be in the last stage.
    family_settings = {"diversity.across": 0.5, "diversity.across_layers": [3]} if family.startswith("swin") else {}
    return Objective(model, "diverse", **family_settings | settings)


def test_plain_recipe_equals_cross_entropy(images, labels):
    model = create_tiny_model("plain")
    output = Objective(model, "plain")(images, labels)
    torch.testing.assert_close(output.loss, F.cross_entropy(model(images), labels))
    assert list(output.terms) == ["cross_entropy"]


def test_train_on_views_uses_original_labels(images, labels, create_generator):
    model = create_tiny_model("plain")
    objective = Objective(model, "plain", train_on_views=True, negative={"views": "shuffle"})
    actual = objective(images, labels, create_generator()).loss
    expected = F.cross_entropy(model(patches.shuffle(images, 8, create_generator())), labels)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("matches_released_code", [False, True])
def test_diverse_recipe_equals_weighted_sum_of_reference_terms(images, labels, create_generator, matches_released_code):
    model, generator = create_tiny_model("plain"), create_generator()
    settings = {"patch_head": "shared", "average_class_token": True} if matches_released_code else {}
    objective = Objective(model, "diverse", diversity=settings)
    actual = objective(images, labels, create_generator()).loss

    mask = mixing.sample_mixing_mask(32, 32, objective.recipe.mixing, generator)
    mixed_images = mask * images + (1 - mask) * images.flip(0)
    first_tokens = model._pos_embed(model.patch_embed(mixed_images))
    last_tokens = model.blocks(first_tokens)
    qkv = model.blocks[0].attn.qkv(model.blocks[0].norm1(first_tokens))
    query, key, _ = qkv.view(8, 17, 3, 3, 8).permute(2, 0, 3, 1, 4)
    label_weights = torch.cat([mask.mean()[None], F.avg_pool2d(mask[None], 8).flatten()])[:, None]
    one_hot_labels = F.one_hot(labels)[:, None]
    targets = label_weights * one_hot_labels + (1 - label_weights) * one_hot_labels.flip(0)
    token_logits = model.head(model.norm(last_tokens))
    token_losses = F.cross_entropy(token_logits.mT, targets.mT, label_smoothing=0.1, reduction="none")
    matrices = torch.cat([block.attn.qkv.weight.view(3, 24, 24) for block in model.blocks])
    expected = (
        (token_losses.mean() if matches_released_code else token_losses[:, 0].mean() + token_losses[:, 1:].mean())
        + 0.5 * diversity.cosine(last_tokens[:, 1:]).mean()
        + 0.5 * diversity.contrastive(first_tokens[:, 1:], last_tokens[:, 1:]).mean()
        + 1e-4 * diversity.cosine((query @ key.mT / 8**0.5).softmax(-1).flatten(2)).mean()
        + 5e-4 * diversity.eigenvalue_gap(matrices, generator).sum()
    )
    torch.testing.assert_close(actual, expected)
    parameters = [model.pos_embed, model.blocks[0].attn.qkv.weight]
    torch.testing.assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("family", FAMILIES)
def test_training_with_all_terms_decreases_loss(images, labels, create_generator, family, measure):
    model = create_tiny_model(family)
    negative_loss = ("uniform", "l2", "contrastive")[list(MEASURES).index(measure) % 3]
    settings = {f"diversity.{term}_measure": measure for term in ("within", "attention", "weights")}
    objective = create_objective_with_all_terms(family, model, **settings, negative={"loss": negative_loss})
    optimizer = torch.optim.AdamW(objective.parameters(), 1e-3)

    def evaluate_objective():
        with torch.no_grad():
            return objective.eval()(images, labels, create_generator())

    initial_output = evaluate_objective()
    torch.testing.assert_close(initial_output.logits, model(images))
    assert set(initial_output.terms) == DIVERSE_RECIPE_TERMS | {f"negative_{negative_loss}"}
    for _ in range(8):
        optimizer.zero_grad()
        objective.train()(images, labels).loss.backward()
        assert all(parameter.grad.isfinite().all() for parameter in objective.parameters())
        optimizer.step()
    assert evaluate_objective().loss < initial_output.loss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("initialization", ["random", "zero"])
@pytest.mark.parametrize("family", ["plain", "swin"])
def test_gradients_are_finite_under_autocast(images, labels, family, initialization, dtype):
    model = create_tiny_model(family)
    if initialization == "zero":
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
    objective = create_objective_with_all_terms(family, model, negative={"loss": "l2"})
    with torch.autocast("cpu", dtype):
        output = objective(images, labels)
    output.loss.backward()
    assert all(term.dtype == torch.float32 for term in output.terms.values())
    assert all(parameter.grad.isfinite().all() for parameter in objective.parameters())


@pytest.mark.parametrize("family", [*FAMILIES, "eva02", "beit", "swinv2"])
def test_backbone_compiles_without_graph_breaks(images, family):
    torch.compiler.reset()
    model = create_tiny_model(family).eval()
    objective = create_objective_with_all_terms(family, model, negative={"loss": "contrastive"})
    compiled_backbone = torch.compile(
        lambda batch: objective.backbone(batch, objective.feature_request), backend="eager", fullgraph=True
    )
    torch.testing.assert_close(compiled_backbone(images).logits, objective.model(images))


def test_compiled_objective_matches_eager_objective(images, labels, create_generator):
    torch.compiler.reset()
    objective = Objective(create_tiny_model("plain"), "diverse", negative={"loss": "uniform"})
    actual = torch.compile(objective, backend="aot_eager")(images, labels, create_generator()).loss
    expected = objective(images, labels, create_generator()).loss
    torch.testing.assert_close(actual, expected)


def test_diverse_recipe_supports_non_square_images(labels):
    model = create_tiny_model("plain", img_size=(24, 40))
    output = Objective(model, "diverse")(torch.randn(8, 3, 24, 40), labels)
    assert set(output.terms) == DIVERSE_RECIPE_TERMS
    assert output.loss.isfinite()


def test_one_hot_labels_and_class_indices_give_equal_loss(images, labels, create_generator):
    objective = Objective(create_tiny_model("plain"), "negative")
    actual = objective(images, F.one_hot(labels).float(), create_generator()).loss
    expected = objective(images, labels, create_generator()).loss
    torch.testing.assert_close(actual, expected)


def test_data_parallel_model_is_rejected():
    with pytest.raises(InputError, match="bare model"):
        Objective(nn.DataParallel(create_tiny_model("plain")))


def test_objective_uses_uniform_negative_loss_by_default():
    output = Objective(create_tiny_model("plain"))(torch.randn(4, 3, 32, 32), torch.arange(4))
    assert set(output.terms) == {"cross_entropy", "negative_uniform"}
