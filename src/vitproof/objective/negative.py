"""Patch-based negative augmentation (Qin et al., 2022): the negative views and their loss."""

import functools
from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from vitproof import losses, patches
from vitproof.config.schema import NegativeConfig
from vitproof.errors import InputError
from vitproof.models.backbones.base import Backbone, BackboneOutput, FeatureRequest
from vitproof.objective.plugins import resolve_function
from vitproof.runtime import distributed
from vitproof.runtime.device import to_device

_BUILTIN_VIEWS: dict[str, Callable[..., Tensor]] = {
    "shuffle": patches.shuffle,
    "rotate": patches.rotate,
    "infill": patches.infill,
}


class NegativeViewSampler:
    """Transforms each image with a view, a tile size and an infill rate that are sampled uniformly from a config.

    `default_tile_size` applies if `config.tiles` is None.
    """

    def __init__(self, config: NegativeConfig, default_tile_size: int) -> None:
        self.tile_sizes = config.tiles or (default_tile_size,)
        # A view that takes no rate is also listed once per infill rate, so that all views are equally likely.
        self.transforms = [
            functools.partial(resolve_function(name, _BUILTIN_VIEWS, "view"), tile=tile_size, **rate_argument)
            for name in config.views
            for tile_size in self.tile_sizes
            for rate_argument in ({"rate": rate} if name == "infill" else {} for rate in config.infill_rates)
        ]

    def __call__(self, images: Tensor, generator: Generator | None = None) -> Tensor:
        """Return one view of each of `images` (B, 3, H, W). Raise InputError if an image has fewer than two tiles."""
        height, width = images.shape[2:]
        if max(self.tile_sizes) * 2 > max(height, width):
            raise InputError(
                f"negative.tiles contains {max(self.tile_sizes)}, which divides a {height} x {width} px image into "
                "fewer than two tiles. Lower negative.tiles or increase the image size."
            )
        if len(self.transforms) == 1:
            return self.transforms[0](images, generator=generator)
        transform_indices = torch.randint(len(self.transforms), (len(images),), generator=generator)
        views = torch.empty_like(images)
        for transform_index in transform_indices.unique().tolist():
            image_indices = to_device((transform_indices == transform_index).nonzero().flatten(), images.device)
            views[image_indices] = self.transforms[transform_index](images[image_indices], generator=generator)
        return views


class NegativeLoss:
    """Runs `backbone` on the negative `views` of a batch, and computes the loss that `config.loss` names.

    Attributes:
        term_name: Key of this loss in `ObjectiveOutput.terms`.

    Raises:
        InputError: If `config.loss` is "contrastive" and `backbone` provides no pre-logits.
    """

    def __init__(self, backbone: Backbone, config: NegativeConfig, views: NegativeViewSampler) -> None:
        if config.loss == "contrastive" and not backbone.has_features:
            raise InputError(
                f"negative.loss=contrastive requires pre-logits, which {backbone.name} does not provide. "
                "Use a timm model, or set negative.loss to uniform or l2."
            )
        self.backbone = backbone
        self.config = config
        self.views = views
        self.term_name = f"negative_{config.loss}"
        self.feature_request = FeatureRequest(features=config.loss == "contrastive")

    def __call__(
        self,
        images: Tensor,
        targets: Tensor,
        clean_output: BackboneOutput,
        generator: Generator | None,
        gather_across_processes: bool,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the unweighted scalar loss, and its statistics by name.

        Args:
            images: Normalized images of shape (B, 3, H, W).
            targets: Class indices of shape (B,), or class probabilities of shape (B, K).
            clean_output: Output of the backbone for `images`, with pre-logits if the loss is contrastive.
            generator: CPU generator that samples the subset of `images` and their views.
            gather_across_processes: Whether the contrastive loss includes the batches of all processes.
        """
        if self.config.loss == "contrastive":
            return self._compute_contrastive_loss(images, targets, clean_output, generator, gather_across_processes)
        image_indices, negative_output = self._run_negative_pass(images, generator)
        if self.config.loss == "l2":
            return losses.l2(clean_output.logits[image_indices], negative_output.logits), {}
        return losses.uniform(negative_output.logits), {}

    def _run_negative_pass(self, images: Tensor, generator: Generator | None) -> tuple[slice | Tensor, BackboneOutput]:
        """Sample `config.fraction` of `images`. Return their indices and the backbone's output for their views."""
        image_indices: slice | Tensor = slice(None)
        if self.config.fraction < 1:
            view_count = max(round(len(images) * self.config.fraction), 1)
            image_indices = to_device(torch.randperm(len(images), generator=generator)[:view_count], images.device)
        with self.backbone.freeze_batch_norm():
            return image_indices, self.backbone(self.views(images[image_indices], generator), self.feature_request)

    def _compute_contrastive_loss(
        self,
        images: Tensor,
        targets: Tensor,
        clean_output: BackboneOutput,
        generator: Generator | None,
        gather_across_processes: bool,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        features = clean_output.features
        assert features is not None
        negative_features = self._run_negative_pass(images, generator)[1].features if self.config.views else None
        if gather_across_processes and torch.distributed.is_initialized():
            # Only some processes may have mixed their batch, so all send probabilities to keep the shapes equal.
            probabilities = F.one_hot(targets, clean_output.logits.shape[1]) if targets.ndim == 1 else targets
            features = distributed.all_gather_with_grad(features)
            targets = distributed.all_gather_with_grad(probabilities.float())
            if negative_features is not None:
                negative_features = distributed.all_gather_with_grad(negative_features)
        loss = losses.contrastive(features, targets, negative_features, self.config.temperature)
        has_positive = losses.compute_positive_weights(targets).any(dim=1)
        return loss, {"anchors_with_positive": has_positive.float().mean()}
