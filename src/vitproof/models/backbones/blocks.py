"""The forward pass of a timm block with global attention, as in ViT, EVA and BEiT."""

from typing import Any, NamedTuple

import torch
from timm.layers import Attention, AttentionFlex, AttentionRope, apply_rot_embed_cat
from timm.models import beit, eva, vision_transformer
from torch import Tensor
from torch.nn import functional as F

from vitproof.models.backbones.attention import compute_attention_maps, project_query_key_value

# Above this token count, storing full attention maps for the backward pass outweighs the speedup of unfused attention.
_MAX_UNFUSED_ATTENTION_TOKENS = 600
_BLOCK_TYPES = (vision_transformer.Block, eva.EvaBlock, eva.EvaBlockPostNorm, beit.Block)
_ATTENTION_TYPES = (Attention, AttentionFlex, AttentionRope, eva.EvaAttention, beit.Attention)


class PositionEncoding(NamedTuple):
    """The position information that a block's attention receives.

    Attributes:
        rope: Sines and cosines of the rotary embedding of the patch tokens, of shape (..., patches, 2 * head width).
        bias: Relative position bias of the attention scores, of shape (..., heads, N, N).
    """

    rope: Tensor | None = None
    bias: Tensor | None = None


def supports_block(block: Any) -> bool:
    """Return whether `run_block` implements the exact types of `block` and its attention."""
    return type(block) in _BLOCK_TYPES and type(block.attn) in _ATTENTION_TYPES


def run_block(
    block: Any, hidden_states: Tensor, position: PositionEncoding, query_count: int | None, return_attention: bool
) -> tuple[Tensor, Tensor | None]:
    """Apply the timm `block` to `hidden_states` (B, N, D).

    Return the output for the first `query_count` tokens, or for all if it is None, and the attention maps
    (B, heads, N, N) if `return_attention` is set.
    """
    is_post_norm = type(block) is eva.EvaBlockPostNorm
    attention_input = hidden_states if is_post_norm else block.norm1(hidden_states)
    update, attention_maps = _run_attention(block.attn, attention_input, position, query_count, return_attention)
    if query_count is not None:
        hidden_states = hidden_states[:, :query_count]
    if is_post_norm:
        hidden_states = hidden_states + block.drop_path1(block.norm1(update))
        return hidden_states + block.drop_path2(block.norm2(block.mlp(hidden_states))), attention_maps
    hidden_states = hidden_states + block.drop_path1(_apply_layer_scale(block, 1, update))
    update = block.mlp(block.norm2(hidden_states))
    return hidden_states + block.drop_path2(_apply_layer_scale(block, 2, update)), attention_maps


def _run_attention(
    attention: Any, inputs: Tensor, position: PositionEncoding, query_count: int | None, return_attention: bool
) -> tuple[Tensor, Tensor | None]:
    """Apply the timm `attention` layer to `inputs` (B, N, D). The other arguments are those of `run_block`."""
    query, key, value = project_query_key_value(attention, inputs)
    if position.rope is not None:
        query, key = (_apply_rope(attention, vectors, position.rope).type_as(value) for vectors in (query, key))
    if (group_count := getattr(attention, "num_kv_groups", 1)) > 1:
        key, value = key.repeat_interleave(group_count, dim=1), value.repeat_interleave(group_count, dim=1)
    bias = position.bias
    attention_maps = compute_attention_maps(query, key, attention.scale, bias) if return_attention else None
    if query_count is not None:
        query, bias = query[:, :, :query_count], None if bias is None else bias[..., :query_count, :]

    # On a CPU in half precision, two matrix products are twice as fast as the fused kernel.
    is_cpu_half_precision = value.device.type == "cpu" and value.dtype.itemsize == 2
    if is_cpu_half_precision and key.shape[2] <= _MAX_UNFUSED_ATTENTION_TOKENS:
        scores = (query * attention.scale) @ key.mT
        output = attention.attn_drop((scores if bias is None else scores + bias).softmax(dim=-1)) @ value
    else:
        dropout_probability = attention.attn_drop.p if attention.training else 0.0
        output = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, dropout_p=dropout_probability)
    output = output.transpose(1, 2).flatten(2)
    if hasattr(attention, "norm"):
        output = attention.norm(output)
    if getattr(attention, "gate", None) is not None:
        output = output * attention.gate(inputs[:, :query_count]).sigmoid()
    return attention.proj_drop(attention.proj(output)), attention_maps


def _apply_rope(attention: Any, vectors: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary embedding `rope` to the patch tokens of the queries or keys `vectors` (B, heads, N, D)."""
    prefix_count = vectors.shape[2] - rope.shape[-2]
    rotated = apply_rot_embed_cat(vectors[:, :, prefix_count:], rope, half=attention.rotate_half)
    return torch.cat([vectors[:, :, :prefix_count], rotated], dim=2)


def _apply_layer_scale(block: Any, branch_number: int, update: Tensor) -> Tensor:
    """Scale `update`, the output of the attention branch (`branch_number` 1) or the MLP branch (2) of `block`."""
    if type(block) is vision_transformer.Block:
        return getattr(block, f"ls{branch_number}")(update)
    gamma = getattr(block, f"gamma_{branch_number}")
    return update if gamma is None else gamma * update
