"""The token mixing loss of Chen et al. (2022, eq. 9), and its patch classifier."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitproof import diversity
from vitproof.errors import InputError
from vitproof.models.backbones.base import Backbone
from vitproof.runtime.device import to_device

_MAX_STEPS_WITHOUT_HEAD_UPDATE = 5


class TokenMixingLoss(nn.Module):
    """Classifies each patch token against the labels of the two images that were mixed in its patch.

    Attributes:
        patch_head: The patch classifier, initialized as a copy of the classification head. It is None if
            `shares_class_head` is set, in which case the classification head also classifies the patches.

    Raises:
        InputError: If `backbone` has no linear classification head.
    """

    def __init__(self, backbone: Backbone, shares_class_head: bool, label_smoothing: float) -> None:
        super().__init__()
        class_head = backbone.get_class_head()
        if not isinstance(class_head, nn.Linear):
            raise InputError(
                f"diversity.mixing requires a linear classification head, but the head of {backbone.name} is "
                f"{type(class_head).__name__}. Create the model with num_classes > 0 or set diversity.mixing=0."
            )
        self.backbone = backbone
        self.label_smoothing = label_smoothing
        self.patch_head = None if shares_class_head else copy.deepcopy(class_head)
        self._is_checking_updates = self.patch_head is not None
        self._previous_weights: list[Tensor] = []
        self._steps_without_update = 0

    def forward(self, tokens: Tensor, labels: Tensor, mixing_mask: Tensor | None) -> Tensor:
        """Return the mean cross-entropy over all patches.

        Args:
            tokens: Patch tokens after the final norm, of shape (B, rows, columns, D).
            labels: Class indices of the unmixed images, of shape (B,).
            mixing_mask: Per-pixel weight (H, W) of each image against its partner in the reversed batch, or None if
                the batch is not mixed.

        Raises:
            InputError: If `labels` are probabilities.
        """
        if labels.ndim != 1:
            raise InputError(
                f"diversity.mixing requires class indices, but labels has shape {tuple(labels.shape)}: soft labels do "
                "not identify the source image of each patch. Pass unmixed images and class indices, and the "
                "objective will mix them."
            )
        logits = (self.patch_head or self.backbone.get_class_head())(tokens.flatten(1, 2))
        if mixing_mask is None:
            label_weights = torch.ones(())
        else:
            label_weights = compute_patch_weights(mixing_mask, self.backbone.token_stride, *tokens.shape[1:3])
        label_weights = to_device(label_weights, logits.device)
        return diversity.token_mixing(logits, labels, labels.flip(0), label_weights, self.label_smoothing)

    def check_patch_head_updates(self) -> None:
        """Raise InputError if the classification head has changed repeatedly between calls, and `patch_head` never.

        This detects an optimizer that was created from `model.parameters()`. It compares values, because fused
        optimizers do not increment a tensor's version counter. That synchronizes the device, so the check ends with
        the first update of `patch_head`.
        """
        if torch.compiler.is_compiling() or not self._is_checking_updates:
            return
        assert self.patch_head is not None
        if not self.patch_head.weight.requires_grad:
            return
        heads = (self.patch_head, self.backbone.get_class_head())
        weights = [head.weight.detach().to("cpu", copy=True) for head in heads]
        previous_weights, self._previous_weights = self._previous_weights or weights, weights
        if not torch.equal(weights[0], previous_weights[0]):
            self._is_checking_updates, self._previous_weights = False, []
        elif not torch.equal(weights[1], previous_weights[1]):
            self._steps_without_update += 1
            if self._steps_without_update >= _MAX_STEPS_WITHOUT_HEAD_UPDATE:
                raise InputError(
                    f"The patch classifier was not updated in {_MAX_STEPS_WITHOUT_HEAD_UPDATE} optimizer steps. "
                    "Pass objective.parameters() to the optimizer, not model.parameters()."
                )


def compute_patch_weights(mixing_mask: Tensor, patch_size: int, row_count: int, column_count: int) -> Tensor:
    """Average `mixing_mask` (H, W) over each patch, and flatten the result to (`row_count` * `column_count`,).

    A partial patch at the border is averaged over its pixels if the grid includes it, and is dropped otherwise.
    """
    return F.avg_pool2d(mixing_mask[None], patch_size, ceil_mode=True)[0, :row_count, :column_count].flatten()
