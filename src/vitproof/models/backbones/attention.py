"""The projections and maps of timm's attention layers, and one step of rollout (Abnar and Zuidema, 2020)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vitproof.runtime.precision import upcast_to_float32


def get_query_key_value_weights(attention: Any) -> tuple[Tensor, ...]:
    """Return the query, key and value weight matrices of the timm `attention` layer."""
    if attention.qkv is None:
        return attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
    return attention.qkv.weight.split(_get_projection_widths(attention))


def project_query_key_value(attention: Any, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values (..., heads, N, D) of the timm `attention` layer for `inputs` (..., N, C).

    Queries and keys include the layer's norms. With grouped-query attention, there are fewer key and value heads.
    """
    if attention.qkv is None:
        projections = (attention.q_proj(inputs), attention.k_proj(inputs), attention.v_proj(inputs))
    else:
        projections = _apply_fused_projection(attention, inputs).split(_get_projection_widths(attention), dim=-1)
    head_width = projections[0].shape[-1] // attention.num_heads
    query, key, value = (projection.unflatten(-1, (-1, head_width)).transpose(-3, -2) for projection in projections)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    return query, key, value


def compute_attention_maps(query: Tensor, key: Tensor, scale: Tensor | float, bias: Tensor | None = None) -> Tensor:
    """Return softmax(`scale` * `query` @ `key`.mT + `bias`) in float32 or wider: (..., N, N) from (..., N, D)."""
    scores = (query * scale) @ key.mT
    if bias is not None:
        scores = scores + bias
    return scores.softmax(dim=-1, dtype=torch.promote_types(scores.dtype, torch.float32))


@upcast_to_float32
def propagate_attention(relevance: Tensor, attention_maps: Tensor) -> Tensor:
    """Propagate `relevance` (B, windows, N) from the queries of a block to its keys.

    `attention_maps` (B, windows, heads, N, N) are averaged over the heads. The result has the shape of `relevance`.
    """
    return (relevance.unsqueeze(2) @ attention_maps.mean(dim=2)).squeeze(2)


def _apply_fused_projection(attention: Any, inputs: Tensor) -> Tensor:
    """Apply `attention.qkv`. EVA, BEiT and SwinV2 store its bias outside it, because the keys have none."""
    if getattr(attention, "q_bias", None) is None:
        return attention.qkv(inputs)
    bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
    if attention.qkv_bias_separate:
        return attention.qkv(inputs).add_(bias)
    return F.linear(inputs, attention.qkv.weight, bias)


def _get_projection_widths(attention: Any) -> list[int]:
    """Return the widths of the queries, the keys and the values in the output of `attention.qkv`."""
    query_width = attention.proj.in_features
    key_width = query_width // getattr(attention, "num_kv_groups", 1)
    return [query_width, key_width, key_width]
