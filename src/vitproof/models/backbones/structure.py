"""Properties of any transformer, read from its layers without running it."""

import re
from typing import Any

from torch import nn

# The names that timm, torchvision and transformers give to the layer that computes the queries.
_QUERY_LAYER_NAME = re.compile(r"(to_)?(q|qk|qkv|qkvs|query)(_proj)?")
# The attention classes of timm that compute the queries in a first layer with another name.
_ATTENTION_CLASS_NAME = re.compile(r"timm\.models\.\w+\.(Attention|ConvAttention|\w*ParallelScalingBlock)")
_MAX_INITIAL_POSITION_STD = 0.025
_MAX_INITIAL_POSITION_CORRELATION = 0.2


def find_attention_widths(model: nn.Module) -> dict[str, int]:
    """Return the input width of each self-attention layer of `model` by name, in the order of registration.

    Attention pooling, with which some CNNs end, is not self-attention between tokens and is omitted.
    """
    widths = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            widths[name] = module.embed_dim
        elif "Pool" not in type(module).__name__ and (query_layer := _find_query_layer(module)) is not None:
            widths[name] = query_layer.in_features if isinstance(query_layer, nn.Linear) else query_layer.in_channels
    return widths


def find_patch_size(model: Any) -> int | None:
    """Return the size in pixels of the region of one token, or None unless `model` is a single-scale transformer."""
    widths = set(find_attention_widths(model).values())
    if not widths:
        return None
    if hasattr(model, "feature_info"):
        strides = {feature["reduction"] for feature in model.feature_info}
    else:
        # A ViT's only convolution is its patch embedding, and its width is constant.
        strides = {module.stride[0] for module in model.modules() if isinstance(module, nn.Conv2d)}
        if len(widths) > 1 or strides <= {1, 2}:
            return None
    return strides.pop() if len(strides) == 1 else None


def find_layer_indices(model: nn.Module) -> dict[str, int]:
    """Return the layer index of each parameter of `model` by name, for layer-wise learning rate decay.

    A layer starts at each element of an `nn.Sequential` or `nn.ModuleList` that contains self-attention, or, in a
    model without any, a convolution. The parameters that are registered before the first such element are layer 0.
    """
    modules = dict(model.named_modules())
    attention_names = find_attention_widths(model)
    anchor_names = attention_names or [name for name, module in modules.items() if isinstance(module, nn.Conv2d)]
    block_names = set()
    for name in anchor_names:
        while name and not isinstance(modules[name.rpartition(".")[0]], nn.Sequential | nn.ModuleList):
            name = name.rpartition(".")[0]
        block_names.add(name)
    layer_indices: dict[str, int] = {}
    layer_index = 0
    for name, module in modules.items():
        layer_index += name in block_names - {""}
        layer_indices |= dict.fromkeys(dict(module.named_parameters(name, recurse=False)), layer_index)
    return layer_indices


def get_position_embedding(model: nn.Module) -> nn.Parameter | None:
    """Return the learned absolute position embedding of a timm `model`, or None if it has none."""
    embedding = getattr(model, "pos_embed", None)
    return embedding if isinstance(embedding, nn.Parameter) else None


def has_untrained_position_embedding(model: nn.Module) -> bool:
    """Return whether the position embedding of `model` is still timm's initialization: white noise of scale 0.02."""
    embedding = get_position_embedding(model)
    if embedding is None or embedding.ndim != 3:
        return False
    vectors = embedding.detach()[0]
    # DINOv2's trained embedding is as small, but its neighboring positions are correlated.
    correlation = nn.functional.cosine_similarity(vectors[1:], vectors[:-1]).mean()
    return bool(vectors.std() < _MAX_INITIAL_POSITION_STD and correlation < _MAX_INITIAL_POSITION_CORRELATION)


def _find_query_layer(module: nn.Module) -> nn.Linear | nn.Conv2d | None:
    """Return the first linear or convolutional layer of the query projection of `module`, if it has one."""
    projections = [child for name, child in module.named_children() if _QUERY_LAYER_NAME.fullmatch(name)]
    if _ATTENTION_CLASS_NAME.fullmatch(f"{type(module).__module__}.{type(module).__name__}"):
        projections.append(module)
    layers = (layer for projection in projections for layer in projection.modules())
    return next((layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)), None)
