"""The backbone of timm's ConvNeXt."""

from typing import override

from timm.layers import NormMlpClassifierHead
from timm.models.convnext import ConvNeXt
from torch import Tensor, nn

from vitproof.models.backbones.base import LOGITS_ONLY, Backbone, BackboneOutput, FeatureRequest


class ConvNextBackbone(Backbone):
    """Provides each position of a ConvNeXt's feature maps as a token.

    Layer 0 is the output of the stem, and layer i + 1 is the output of stage i.
    """

    model_types = (ConvNeXt,)

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.token_stride = self.model.feature_info[-1]["reduction"]

    @property
    @override
    def depth(self) -> int:
        return len(self.model.stages)

    @property
    @override
    def input_width(self) -> int:
        return self.model.feature_info[0]["num_chs"]

    @override
    def __call__(self, images: Tensor, request: FeatureRequest = LOGITS_ONLY) -> BackboneOutput:
        if not request.tokens and not request.final_tokens:
            return super().__call__(images, request)
        hidden_states, stage_outputs = self.model.forward_intermediates(images)
        feature_maps = dict(enumerate(stage_outputs, start=1))
        if 0 in request.tokens:
            feature_maps[0] = self.model.stem(images)
        output = self._apply_head(hidden_states, request)
        output.tokens = {index: feature_maps[index].movedim(1, -1) for index in request.tokens}
        if request.final_tokens:
            output.final_tokens = self._compute_final_tokens(hidden_states)
        return output

    def _compute_final_tokens(self, feature_map: Tensor) -> Tensor:
        """Apply the head's layers between its pooling and its output layer to each position of `feature_map`."""
        head = self.model.head
        if isinstance(head, NormMlpClassifierHead):
            return head.pre_logits(head.norm(feature_map).movedim(1, -1))
        return feature_map.movedim(1, -1)
