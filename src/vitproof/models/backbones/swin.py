"""The backbones of timm's Swin Transformer, versions 1 and 2."""

import math
from typing import Any, ClassVar, override

import torch
from timm.models.swin_transformer import SwinTransformer, window_partition
from timm.models.swin_transformer_v2 import SwinTransformerV2
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from vitproof.models.backbones.attention import compute_attention_maps, project_query_key_value, propagate_attention
from vitproof.models.backbones.base import LOGITS_ONLY, Backbone, BackboneOutput, FeatureRequest

# Constants of timm's SwinV2 attention.
_MAX_LOG_SCALE = math.log(100)
_MAX_POSITION_BIAS = 16


class SwinBackbone(Backbone):
    """Runs a timm Swin Transformer block by block."""

    model_types: ClassVar[tuple[type[nn.Module], ...]] = (SwinTransformer,)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.stages = tuple(stage_index for stage_index, stage in enumerate(self.model.layers) for _ in stage.blocks)
        self.tile_size = self.token_stride = self.model.patch_embed.patch_size[0] * 2 ** self.stages[-1]

    @override
    def __call__(self, images: Tensor, request: FeatureRequest = LOGITS_ONLY) -> BackboneOutput:
        hidden_states = self.model.patch_embed(images)
        tokens = {0: hidden_states} if 0 in request.tokens else {}
        attention = {}
        block_index = 0
        for stage in self.model.layers:
            hidden_states = stage.downsample(hidden_states)
            for block in stage.blocks:
                if block_index in request.attention:
                    attention[block_index] = self._compute_window_attention(block, hidden_states)
                if stage.grad_checkpointing and torch.is_grad_enabled():
                    hidden_states = checkpoint(block, hidden_states, use_reentrant=False)
                else:
                    hidden_states = block(hidden_states)
                if block_index + 1 in request.tokens:
                    tokens[block_index + 1] = hidden_states
                block_index += 1
        hidden_states = self.model.norm(hidden_states)
        output = self._apply_head(hidden_states, request)
        output.tokens, output.attention = tokens, attention
        output.final_tokens = hidden_states if request.final_tokens else None
        return output

    @override
    def get_blocks(self) -> list[Any]:
        return [block for stage in self.model.layers for block in stage.blocks]

    @override
    def compute_rollout(self, images: Tensor) -> tuple[Tensor, Tensor]:
        depth = self.depth
        output = self(images, FeatureRequest(tokens=tuple(range(1, depth + 1)), attention=tuple(range(depth))))
        relevance = output.attention[0].new_ones(output.tokens[depth].shape[:3])
        for block_index, block in reversed(list(enumerate(self.get_blocks()))):
            height, width = output.tokens[block_index + 1].shape[1:3]
            if relevance.shape[1:] != (height, width):
                # Invert patch merging: divide the relevance of a merged token equally among its four source tokens.
                relevance = relevance.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)[:, :height, :width] / 4
            relevance = (relevance + _propagate_window_attention(block, relevance, output.attention[block_index])) / 2
        return output.logits, relevance / relevance.sum(dim=(1, 2), keepdim=True)

    def _compute_window_attention(self, block: Any, hidden_states: Tensor) -> Tensor:
        """Return the attention maps (B, windows, heads, N, N) of `block` for its input (B, rows, columns, D)."""
        attention = block.attn
        query, key, _ = project_query_key_value(attention, _partition_windows(block, block.norm1(hidden_states)))
        bias = _add_shift_mask(block, hidden_states, attention._get_rel_pos_bias())
        return compute_attention_maps(query, key, attention.scale, bias)


class SwinV2Backbone(SwinBackbone):
    """Runs a timm Swin Transformer V2, which has post-norm blocks, cosine attention and a continuous position bias."""

    model_types = (SwinTransformerV2,)

    @override
    def _compute_window_attention(self, block: Any, hidden_states: Tensor) -> Tensor:
        attention = block.attn
        query, key, _ = project_query_key_value(attention, _partition_windows(block, hidden_states))
        scale = attention.logit_scale.clamp(max=_MAX_LOG_SCALE).exp()
        bias_table = attention.cpb_mlp(attention.relative_coords_table).view(-1, attention.num_heads)
        bias = _MAX_POSITION_BIAS * bias_table[attention.relative_position_index].movedim(-1, 0).sigmoid()
        bias = _add_shift_mask(block, hidden_states, bias)
        return compute_attention_maps(F.normalize(query, dim=-1), F.normalize(key, dim=-1), scale, bias)


def _add_shift_mask(block: Any, hidden_states: Tensor, bias: Tensor) -> Tensor:
    """Add to `bias` (..., heads, N, N) the mask of the shifted windows of `block`, if it shifts `hidden_states`."""
    mask = block.get_attn_mask(_pad_to_window_size(block, hidden_states)) if block.dynamic_mask else block.attn_mask
    return bias if mask is None else bias + mask.unsqueeze(1)


def _propagate_window_attention(block: Any, relevance: Tensor, attention_maps: Tensor) -> Tensor:
    """Propagate `relevance` (B, rows, columns) through the `attention_maps` of `block`, keeping its shape."""
    batch_size, height, width = relevance.shape
    window_relevance = propagate_attention(_partition_windows(block, relevance.unsqueeze(3)).squeeze(3), attention_maps)
    # Token indices start at 1, so that index 0 accumulates the relevance of the zero padding.
    token_indices = torch.arange(1, height * width + 1, device=relevance.device).view(1, height, width, 1)
    token_relevance = relevance.new_zeros(batch_size, height * width + 1)
    token_relevance.index_add_(1, _partition_windows(block, token_indices).flatten(), window_relevance.flatten(1))
    return token_relevance[:, 1:].view_as(relevance)


def _partition_windows(block: Any, grid: Tensor) -> Tensor:
    """Shift, zero-pad and partition `grid` (B, rows, columns, C) into the windows (B, windows, N, C) of `block`."""
    grid = grid.roll((-block.shift_size[0], -block.shift_size[1]), dims=(1, 2))
    windows = window_partition(_pad_to_window_size(block, grid), block.window_size)
    return windows.reshape(len(grid), -1, block.window_area, grid.shape[-1])


def _pad_to_window_size(block: Any, grid: Tensor) -> Tensor:
    """Zero-pad the rows and columns of `grid` (B, rows, columns, C) to multiples of `block.window_size`."""
    row_padding, column_padding = (
        -grid_size % window_size for grid_size, window_size in zip(grid.shape[1:3], block.window_size, strict=True)
    )
    return F.pad(grid, (0, 0, 0, column_padding, 0, row_padding))
