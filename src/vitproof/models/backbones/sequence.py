"""The backbone of a timm transformer whose blocks attend over one sequence of tokens."""

from typing import Any, override

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitproof.errors import InputError
from vitproof.models.backbones.attention import propagate_attention
from vitproof.models.backbones.base import LOGITS_ONLY, Backbone, BackboneOutput, FeatureRequest
from vitproof.models.backbones.blocks import PositionEncoding, run_block, supports_block


class SequenceBackbone(Backbone):
    """Runs a transformer with global attention block by block. Subclasses embed the images.

    Attributes:
        prefix_token_count: Number of class, distillation and register tokens, which precede the patch tokens.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.stages = (0,) * len(self.model.blocks)
        self.prefix_token_count: int = self.model.num_prefix_tokens
        self._run_block = run_block

    @classmethod
    @override
    def supports_model(cls, model: Any) -> bool:
        return super().supports_model(model) and all(map(supports_block, model.blocks))

    @property
    def head_token_count(self) -> int | None:
        """The number of leading tokens that the classification head reads, or None if it pools the patch tokens."""
        return 1 if self.model.global_pool == "token" and getattr(self.model, "attn_pool", None) is None else None

    @override
    def __call__(self, images: Tensor, request: FeatureRequest = LOGITS_ONLY) -> BackboneOutput:
        model, depth = self.model, self.depth
        hidden_states, positions = self._embed_images(images)
        tokens = {0: self._extract_patch_grid(hidden_states, images)} if 0 in request.tokens else {}
        attention = {}
        needs_last_patch_tokens = request.final_tokens or depth in request.tokens
        for block_index, block in enumerate(model.blocks):
            # The last block can skip the tokens that neither the head nor the caller reads.
            query_count = self.head_token_count if block_index == depth - 1 and not needs_last_patch_tokens else None
            arguments = (block, hidden_states, positions[block_index], query_count, block_index in request.attention)
            if model.grad_checkpointing and torch.is_grad_enabled():
                hidden_states, attention_maps = checkpoint(self._run_block, *arguments, use_reentrant=False)
            else:
                hidden_states, attention_maps = self._run_block(*arguments)
            if attention_maps is not None:
                attention[block_index] = attention_maps.unsqueeze(1)
            if block_index + 1 in request.tokens:
                tokens[block_index + 1] = self._extract_patch_grid(hidden_states, images)
        hidden_states = model.norm(hidden_states)
        output = self._apply_head(hidden_states, request)
        output.tokens, output.attention = tokens, attention
        if request.final_tokens:
            # With average pooling, the final norm is fc_norm, which timm applies after pooling.
            output.final_tokens = model.fc_norm(self._extract_patch_grid(hidden_states, images))
        return output

    @override
    def get_blocks(self) -> list[Any]:
        return list(self.model.blocks)

    @override
    def compile_blocks(self) -> None:
        self._run_block = torch.compile(run_block)

    @override
    def compute_rollout(self, images: Tensor) -> tuple[Tensor, Tensor]:
        output = self(images, FeatureRequest(attention=tuple(range(self.depth))))
        head_tokens = slice(self.head_token_count) if self.head_token_count else slice(self.prefix_token_count, None)
        # Propagating one row vector backward from the head avoids products of full (N, N) matrices.
        relevance = torch.zeros_like(output.attention[0][:, :, 0, 0])
        relevance[..., head_tokens] = 1
        for attention_maps in reversed(output.attention.values()):
            relevance = (relevance + propagate_attention(relevance, attention_maps)) / 2
        patch_relevance = self._extract_patch_grid(relevance[:, 0], images)
        return output.logits, patch_relevance / patch_relevance.sum(dim=(1, 2), keepdim=True)

    def _embed_images(self, images: Tensor) -> tuple[Tensor, list[PositionEncoding]]:
        """Return the input (B, N, D) of the first block, and the position encoding of each block."""
        raise NotImplementedError

    def _get_patch_embedding(self) -> Any:
        return self.model.patch_embed

    def _extract_patch_grid(self, sequence: Tensor, images: Tensor) -> Tensor:
        """Drop the prefix tokens of `sequence` (B, N, ...) and reshape the rest to (B, rows, columns, ...)."""
        row_count, column_count = self._get_patch_embedding().dynamic_feat_size(images.shape[2:])
        patch_count = sequence.shape[1] - self.prefix_token_count
        if patch_count != row_count * column_count:
            raise InputError(
                f"Loss terms on tokens require all {row_count * column_count} patch tokens, but the model kept "
                f"{patch_count}. Create the model with patch_drop_rate=0."
            )
        return sequence[:, self.prefix_token_count :].unflatten(1, (row_count, column_count))
