"""The weighted sum of the cross-entropy, diversity and negative loss terms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from vitproof.augment import mixing
from vitproof.config.recipes import RecipeSource, resolve_recipe
from vitproof.errors import InputError
from vitproof.models.backbones import create_backbone
from vitproof.models.backbones.base import FeatureRequest
from vitproof.objective.negative import NegativeLoss, NegativeViewSampler
from vitproof.objective.presets import find_nearest_preset, resolve_diversity_weights
from vitproof.objective.regularizers import DiversityRegularizer
from vitproof.objective.token_mixing import TokenMixingLoss

# The default is not `robust`, which consists only of augmentation that is applied before the objective.
_DEFAULT_RECIPE = resolve_recipe("negative", {"negative.fraction": 0.25})


@dataclass
class ObjectiveOutput:
    """The loss of one batch, with its components.

    Attributes:
        loss: Weighted sum of `terms`, as a scalar tensor.
        logits: Logits of shape (B, K), for the images after any mixup or CutMix.
        terms: Unweighted scalar loss terms by name: `cross_entropy` and, if the recipe enables them,
            `negative_<loss>` and `diversity_<term>`.
        statistics: Scalar diagnostics by name. The contrastive loss reports `anchors_with_positive`, the fraction of
            anchors that have at least one positive in the batch.
    """

    loss: Tensor
    logits: Tensor
    terms: dict[str, Tensor]
    statistics: dict[str, Tensor]


class Objective(nn.Module):
    """Computes the training loss of a recipe for a batch of augmented, normalized images.

    The objective applies mixup, CutMix and the negative views. It ignores the recipe's other augmentation, its
    optimizer and its schedule. The model is a submodule, and the recipe may add parameters: pass
    `objective.parameters()` to the optimizer, and apply `DistributedDataParallel` or `torch.compile` to the objective.

    Args:
        model: Classifier that maps images to logits. The contrastive loss requires a timm or torchvision model, and
            the diversity terms require one of the timm families in `docs/backbones.md`.
        recipe: Recipe name, path of a YAML file, or `Recipe`. The default is `negative` with `negative.fraction=0.25`.
        **settings: Overrides of the recipe's settings, nested (`negative={"loss": "l2"}`) or with dotted keys.

    Attributes:
        model: The classifier, which is not copied.
        recipe: The recipe with `settings` applied.
        backbone: Wrapper that runs `model` and returns its intermediate activations.
        token_mixing: Submodule that computes the token mixing loss and owns the patch classifier, or None if that
            term is disabled.
        term_weights: Weight of each enabled loss term, by name, before `recipe.ramp` and
            `diversity.average_class_token` are applied.
        diversity_preset: The value of `diversity.preset`, with "auto" resolved for `model`.
        gather_across_processes: Whether the contrastive loss includes the batches of all processes, in training mode
            under `torch.distributed`. The batches must then have equal sizes. The default is True.

    Raises:
        InputError: If a setting is invalid, if `model` does not support an enabled term, or if `model` is wrapped in
            `DistributedDataParallel` or `DataParallel`.

    Example:
        ```python
        objective = vitproof.Objective(model, recipe="diverse", negative={"loss": "uniform"})
        optimizer = torch.optim.AdamW(objective.parameters(), lr=1e-4)
        objective(images, labels).loss.backward()
        optimizer.step()
        ```
    """

    def __init__(self, model: nn.Module, recipe: RecipeSource = _DEFAULT_RECIPE, **settings: Any) -> None:
        super().__init__()
        if any(isinstance(module, DistributedDataParallel | nn.DataParallel) for module in model.modules()):
            raise InputError(
                "model is wrapped in DistributedDataParallel or DataParallel. "
                "Pass the bare model, and wrap the Objective in DistributedDataParallel instead."
            )
        self.model = model
        self.recipe = resolve_recipe(recipe, settings)
        self.backbone = create_backbone(model)
        self.gather_across_processes = True
        negative, diversity = self.recipe.negative, self.recipe.diversity

        self._views = NegativeViewSampler(negative, self.backbone.tile_size)
        self._negative_loss = None if negative.loss == "none" else NegativeLoss(self.backbone, negative, self._views)

        self.diversity_preset = find_nearest_preset(self.backbone) if diversity.preset == "auto" else diversity.preset
        diversity_weights = resolve_diversity_weights(diversity, self.diversity_preset, self.backbone)
        self._regularizer = DiversityRegularizer(self.backbone, diversity, diversity_weights)
        self.token_mixing = None
        if "mixing" in diversity_weights:
            shares_class_head = diversity.patch_head == "shared"
            self.token_mixing = TokenMixingLoss(self.backbone, shares_class_head, self.recipe.label_smoothing)

        self.term_weights = {"cross_entropy": 1.0}
        self.term_weights |= {f"diversity_{term}": weight for term, weight in diversity_weights.items()}
        if self._negative_loss is not None:
            self.term_weights[self._negative_loss.term_name] = negative.weight
        self.feature_request = FeatureRequest(
            features=negative.loss == "contrastive",
            tokens=self._regularizer.token_layers,
            attention=self._regularizer.attention_blocks,
            final_tokens=self.token_mixing is not None,
        )

    def forward(
        self, images: Tensor, labels: Tensor, generator: Generator | None = None, progress: float = 1.0
    ) -> ObjectiveOutput:
        """Compute the loss of one batch. Mixup and CutMix are applied only in training mode.

        Args:
            images: Normalized floating-point images of shape (B, 3, H, W).
            labels: Class indices of shape (B,), or class probabilities of shape (B, K). Token mixing requires indices.
            generator: CPU generator for the objective's random sampling. None uses torch's global generator.
            progress: Completed fraction of training, from 0 to 1. The weights of the negative and diversity terms
                increase linearly from 0 until `progress` reaches `recipe.ramp`. It is ignored if `recipe.ramp` is 0.

        Returns:
            The loss, the logits, the unweighted terms and the statistics.

        Raises:
            InputError: If `images` is not floating-point or is smaller than two tiles of a negative view; if a custom
                diversity measure returns the wrong shape; or, with token mixing, if `labels` are probabilities or
                the optimizer does not update the patch classifier.
        """
        if not images.is_floating_point():
            raise InputError(f"images must be floating-point, but has dtype={images.dtype}. Normalize it first.")
        if self.recipe.train_on_views:
            images = self._views(images, generator)
        mixing_mask = None
        if self.training:
            mixing_mask = mixing.sample_mixing_mask(images.shape[2], images.shape[3], self.recipe.mixing, generator)
        if mixing_mask is not None:
            images = mixing.mix_with_reversed_batch(images, mixing_mask)

        output = self.backbone(images, self.feature_request)
        logits = output.logits.to(torch.promote_types(output.logits.dtype, torch.float32))
        targets = labels
        if mixing_mask is not None:
            probabilities = F.one_hot(labels, logits.shape[1]) if labels.ndim == 1 else labels
            targets = mixing.mix_with_reversed_batch(probabilities.to(logits.dtype), mixing_mask.mean())

        terms = {"cross_entropy": F.cross_entropy(logits, targets, label_smoothing=self.recipe.label_smoothing)}
        terms |= {f"diversity_{term}": value for term, value in self._regularizer(output, generator).items()}
        if self.token_mixing is not None:
            terms["diversity_mixing"] = self.token_mixing(output.final_tokens, labels, mixing_mask)
        statistics: dict[str, Tensor] = {}
        if self._negative_loss is not None:
            terms[self._negative_loss.term_name], statistics = self._negative_loss(
                images, targets, output, generator, self.training and self.gather_across_processes
            )

        weights = self._compute_step_weights(progress, output.final_tokens)
        if self.training and self.token_mixing is not None and weights["diversity_mixing"] > 0:
            self.token_mixing.check_patch_head_updates()
        loss = torch.stack([weights[name] * value for name, value in terms.items()]).sum()
        return ObjectiveOutput(loss, output.logits, terms, statistics)

    def _compute_step_weights(self, progress: float, final_tokens: Tensor | None) -> dict[str, float]:
        """Return `term_weights` at `progress`. `final_tokens` (B, rows, columns, D) is None without token mixing."""
        ramp_factor = min(progress / self.recipe.ramp, 1) if self.recipe.ramp else 1
        weights = {name: weight * ramp_factor for name, weight in self.term_weights.items()} | {"cross_entropy": 1.0}
        if final_tokens is not None and self.recipe.diversity.average_class_token:
            patch_count = final_tokens.shape[1] * final_tokens.shape[2]
            weights["cross_entropy"] /= patch_count + 1
            weights["diversity_mixing"] *= patch_count / (patch_count + 1)
        return weights
