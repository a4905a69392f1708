"""The backbones of timm's transformers with global attention. They differ in how they encode positions."""

from typing import Any, override

import torch
from timm.models.beit import Beit
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva
from timm.models.naflexvit import NaFlexVit
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from vitproof.models.backbones.blocks import PositionEncoding
from vitproof.models.backbones.sequence import SequenceBackbone


class VitBackbone(SequenceBackbone):
    """ViT and DeiT, which include DINOv2 and the image towers of CLIP and SigLIP."""

    model_types = (VisionTransformer, VisionTransformerDistilled)

    @property
    @override
    def head_token_count(self) -> int | None:
        return 2 if isinstance(self.model, VisionTransformerDistilled) else super().head_token_count

    @classmethod
    @override
    def supports_model(cls, model: Any) -> bool:
        return super().supports_model(model) and hasattr(model.patch_embed, "dynamic_feat_size")

    @override
    def _embed_images(self, images: Tensor) -> tuple[Tensor, list[PositionEncoding]]:
        model = self.model
        hidden_states = model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))
        return hidden_states, [PositionEncoding()] * self.depth


class EvaBackbone(SequenceBackbone):
    """EVA, EVA-02 and DINOv3, with optional rotary embeddings."""

    model_types = (Eva,)

    @override
    def get_weight_matrices(self, block_index: int) -> dict[str, Tensor]:
        matrices, mlp = super().get_weight_matrices(block_index), self.model.blocks[block_index].mlp
        if hasattr(mlp, "fc1_g"):
            # The smaller models of the family store these two SwiGLU matrices as one.
            matrices["fc1"] = torch.cat([mlp.fc1_g.weight, mlp.fc1_x.weight])
        return matrices

    @override
    def _embed_images(self, images: Tensor) -> tuple[Tensor, list[PositionEncoding]]:
        hidden_states, rope = self.model._pos_embed(self.model.patch_embed(images))
        return self.model.norm_pre(hidden_states), _list_rope_encodings(rope, self.model.rope_mixed, self.depth)


class BeitBackbone(SequenceBackbone):
    """BEiT, with a relative position bias that is per block, shared, or both."""

    model_types = (Beit,)

    @override
    def _embed_images(self, images: Tensor) -> tuple[Tensor, list[PositionEncoding]]:
        model = self.model
        hidden_states = torch.cat([model.cls_token.expand(len(images), -1, -1), model.patch_embed(images)], dim=1)
        if model.pos_embed is not None:
            hidden_states = hidden_states + model.pos_embed
        shared_bias = None if model.rel_pos_bias is None else model.rel_pos_bias()
        positions = []
        for block in model.blocks:
            bias = shared_bias
            if block.attn.relative_position_bias_table is not None:
                block_bias = block.attn._get_rel_pos_bias()
                bias = block_bias if bias is None else block_bias + bias
            positions.append(PositionEncoding(bias=bias))
        return model.pos_drop(hidden_states), positions


class NaFlexBackbone(SequenceBackbone):
    """NaFlexViT, which includes the NaFlex towers of SigLIP 2, on batches of images of one size."""

    model_types = (NaFlexVit,)

    @override
    def _embed_images(self, images: Tensor) -> tuple[Tensor, list[PositionEncoding]]:
        embeddings = self.model._forward_embeds(images, patch_coord=None, patch_valid=None, attn_mask=None)
        positions = _list_rope_encodings(embeddings["rope_embeds"], self.model.rope_is_mixed, self.depth)
        return embeddings["patches"], positions

    @override
    def _get_patch_embedding(self) -> Any:
        return self.model.embeds


def _list_rope_encodings(rope: Any, is_per_block: bool, depth: int) -> list[PositionEncoding]:
    """Return an encoding for each of `depth` blocks. If `is_per_block`, the first dimension of `rope` is the block."""
    return [PositionEncoding(rope=rope[block_index] if is_per_block else rope) for block_index in range(depth)]
