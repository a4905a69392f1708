"""Each backbone family against timm's forward pass, recorded by hooks with fused attention disabled."""

import functools

import pytest
import torch
from samples import TRANSFORMER_FAMILIES, create_tiny_model
from timm.models.swin_transformer import window_reverse

from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import FeatureRequest

SWIN_FAMILIES = ("swin", "swinv2")
TOKEN_POOL_FAMILIES = {
    "plain",
    "registers",
    "pre_norm",
    "dinov2",
    "clip",
    "gated",
    "attention_backend",
    "eva02_unfused",
}
TOKEN_POOL_FAMILIES |= {"eva02_post_norm", "dinov3_token_pool", "mixed_rope", "grouped_queries", "beit_token_pool"}
TOLERANCES = {"rtol": 0, "atol": 1e-12}

for_each_transformer = pytest.mark.parametrize("family", TRANSFORMER_FAMILIES)
for_each_family = pytest.mark.parametrize("family", [*TRANSFORMER_FAMILIES, "convnext"])
for_each_image_size = pytest.mark.parametrize("image_size", [(32, 32), (16, 40)], ids=["square", "rectangular"])


def create_model(family, **model_arguments):
    """Create a float64 model whose biases, norms and layer scales are not their neutral initial values."""
    model, generator = create_tiny_model(family, **model_arguments), torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.2)
    return model.double().eval()


def create_images(image_size=(32, 32)):
    return torch.randn(2, 3, *image_size, dtype=torch.float64)


def list_blocks(model):
    return [module for module in model.modules() if hasattr(module, "attn")]


def record_timm_activations(family, images):
    """Return timm's logits, its patch tokens (B, N, D) per layer and its maps (B, windows, heads, N, N) per block."""
    model = create_model(family, img_size=images.shape[2:])
    tokens, attention_maps = [], []

    def record_tokens(hidden_states):
        is_grid = family in SWIN_FAMILIES
        tokens.append(hidden_states.flatten(1, 2) if is_grid else hidden_states[:, model.num_prefix_tokens :])

    def record_attention_maps(module, inputs, output):
        attention_maps.append(inputs[0].unflatten(0, (len(images), -1)))

    list_blocks(model)[0].register_forward_pre_hook(lambda module, inputs: record_tokens(inputs[0]))
    for block in list_blocks(model):
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(record_attention_maps)
        block.register_forward_hook(lambda module, inputs, output: record_tokens(output))
    return model(images), tokens, attention_maps


def request_all_features(backbone):
    tokens, attention = tuple(range(backbone.depth + 1)), tuple(range(len(backbone.stages)))
    return FeatureRequest(features=True, tokens=tokens, attention=attention, final_tokens=True)


def build_dense_swin_attention(block, window_maps):
    """Assemble the `window_maps` (windows, N, N) of `block` into one attention matrix over all tokens of the grid."""
    row_count, column_count = block.input_resolution
    height, width = (
        -(-size // window) * window for size, window in zip(block.input_resolution, block.window_size, strict=True)
    )
    window_indices = torch.arange(height * width).view(-1, *block.window_size, 1)
    index_grid = window_reverse(window_indices, block.window_size, height, width)
    indices = index_grid[0, :row_count, :column_count, 0].roll(block.shift_size, (0, 1)).flatten()
    return torch.block_diag(*window_maps)[indices][:, indices]


@for_each_transformer
@for_each_image_size
def test_activations_match_timm(family, image_size):
    backbone, images = create_backbone(create_model(family, img_size=image_size)), create_images(image_size)
    expected_logits, expected_tokens, expected_maps = record_timm_activations(family, images)
    expected_features = backbone.model.forward_head(backbone.model.forward_features(images), pre_logits=True)
    actual = backbone(images, request_all_features(backbone))
    torch.testing.assert_close(actual.logits, expected_logits, **TOLERANCES)
    torch.testing.assert_close(actual.features, expected_features, **TOLERANCES)
    torch.testing.assert_close([grid.flatten(1, 2) for grid in actual.tokens.values()], expected_tokens, **TOLERANCES)
    torch.testing.assert_close(list(actual.attention.values()), expected_maps, **TOLERANCES)
    expected_final_tokens = getattr(backbone.model, "fc_norm", lambda x: x)(backbone.model.norm(expected_tokens[-1]))
    torch.testing.assert_close(actual.final_tokens.flatten(1, 2), expected_final_tokens, **TOLERANCES)
    assert backbone.token_stride == backbone.tile_size == (4 if family in SWIN_FAMILIES else 8)
    assert actual.final_tokens.shape[1:3] == tuple(size // backbone.token_stride for size in image_size)


@pytest.mark.parametrize("head_arguments", [{}, {"head_norm_first": True}, {"head_hidden_size": 10}], ids=str)
def test_convnext_activations_match_timm(head_arguments):
    model, images = create_model("convnext", **head_arguments), create_images((64, 96))
    backbone = create_backbone(model)
    actual, expected_tokens = backbone(images, request_all_features(backbone)), []
    for layer in (model.stem, *model.stages):
        layer.register_forward_hook(lambda module, inputs, output: expected_tokens.append(output.permute(0, 2, 3, 1)))
    torch.testing.assert_close(actual.logits, model(images), **TOLERANCES)
    torch.testing.assert_close(list(actual.tokens.values()), expected_tokens, **TOLERANCES)
    # A final token equals the pre-logits of a feature map that holds only its position.
    expected_token = model.forward_head(model.forward_features(images)[:, :, 1:2, 2:3], pre_logits=True)
    torch.testing.assert_close(actual.final_tokens[:, 1, 2], expected_token, **TOLERANCES)
    assert actual.final_tokens.shape[1:3] == (64 // backbone.token_stride, 96 // backbone.token_stride)


@for_each_family
@pytest.mark.parametrize("gradient_checkpointing", [False, True])
def test_logits_and_gradients_match_timm(family, gradient_checkpointing):
    model, images = create_model(family), create_images()
    parameters = list(model.parameters())
    expected = model(images)
    expected_gradients = torch.autograd.grad(expected.square().sum(), parameters)
    model.set_grad_checkpointing(gradient_checkpointing)
    backbone = create_backbone(model)
    for request in (FeatureRequest(), request_all_features(backbone)):
        actual = backbone(images, request).logits
        torch.testing.assert_close(actual, expected, **TOLERANCES)
        torch.testing.assert_close(torch.autograd.grad(actual.square().sum(), parameters), expected_gradients)


@for_each_family
def test_gradient_checkpointing_stores_fewer_activations(family):
    backbone, images = create_backbone(create_model(family)), create_images()

    def count_stored_values(gradient_checkpointing):
        sizes = []
        backbone.model.set_grad_checkpointing(gradient_checkpointing)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            backbone(images, FeatureRequest(final_tokens=True))
        return sum(sizes)

    assert count_stored_values(True) < 0.6 * count_stored_values(False)


@for_each_transformer
def test_bfloat16_gradient_error_is_less_than_twice_that_of_timm(family):
    model, images = create_model(family).float(), torch.randn(8, 3, 32, 32)

    def compute_gradient(compute_logits, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = compute_logits(images).float().square().mean()
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])

    float32_gradient = compute_gradient(model, autocast=False)
    backbone_gradient = compute_gradient(lambda batch: create_backbone(model)(batch).logits, autocast=True)
    timm_gradient = compute_gradient(model, autocast=True)
    assert (backbone_gradient - float32_gradient).norm() < 2 * (timm_gradient - float32_gradient).norm()


@for_each_transformer
@for_each_image_size
def test_rollout_matches_product_of_dense_attention_matrices(family, image_size):
    backbone, images = create_backbone(create_model(family, img_size=image_size)), create_images(image_size)
    _, _, attention_maps = record_timm_activations(family, images)
    matrices = [block_maps[0].mean(dim=1) for block_maps in attention_maps]
    if family in SWIN_FAMILIES:
        matrices = list(map(build_dense_swin_attention, backbone.get_blocks(), matrices))
    matrices = [(matrix.squeeze(0) + torch.eye(matrix.shape[-1])) / 2 for matrix in matrices]
    if family in SWIN_FAMILIES:
        # Patch merging averages pairs of rows and pairs of columns.
        pair_averages = (torch.eye(size // 4).double().repeat_interleave(2, dim=1) / 2 for size in image_size)
        matrices.insert(2, torch.kron(*pair_averages))
    product = functools.reduce(torch.matmul, matrices[::-1])
    prefix_count = getattr(backbone.model, "num_prefix_tokens", 0)
    head_token_count = 2 if family == "distilled" else int(family in TOKEN_POOL_FAMILIES)
    expected = (product[:head_token_count] if head_token_count else product[prefix_count:]).sum(dim=0)[prefix_count:]
    _, actual = backbone.compute_rollout(images)
    torch.testing.assert_close(actual[0].flatten(), expected / expected.sum())


@for_each_transformer
def test_weight_matrices_hold_the_linear_layers_of_a_block(family):
    model = create_model(family)
    matrices = create_backbone(model).get_weight_matrices(1)
    weights = [
        module.weight
        for name, module in list_blocks(model)[1].named_modules()
        if isinstance(module, torch.nn.Linear) and not name.startswith(("attn.cpb_mlp", "attn.gate"))
    ]
    names = ("query", "key", "value", "projection", "fc1", "fc2")
    assert torch.equal(
        *(torch.cat([matrix.flatten() for matrix in group]) for group in (map(matrices.get, names), weights))
    )
    assert matrices["key"].shape == matrices["value"].shape
    assert len(matrices["query"]) == matrices["projection"].shape[1]


@pytest.mark.parametrize("family", ["distilled", "eva02", "convnext"])
def test_compiled_model_has_the_activations_of_the_plain_model(family):
    model, images = create_model(family), create_images()
    actual, expected = (
        backbone(images, request_all_features(backbone))
        for backbone in map(create_backbone, (torch.compile(model, backend="eager"), model))
    )
    torch.testing.assert_close((actual.logits, actual.tokens), (expected.logits, expected.tokens), rtol=0, atol=0)
