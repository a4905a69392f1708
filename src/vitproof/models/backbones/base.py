"""The backbone interface, and its implementation for a classifier of any architecture."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vitproof.errors import InputError
from vitproof.models.backbones.attention import get_query_key_value_weights
from vitproof.models.backbones.structure import find_attention_widths, find_patch_size

_CNN_TILE_SIZE = 16
_BLOCK_FAMILIES = "ViT, DeiT, DINOv2, DINOv3, EVA, CLIP, SigLIP, BEiT, Swin or SwinV2"


@dataclass(frozen=True)
class FeatureRequest:
    """The activations that a forward pass returns in addition to the logits.

    Attributes:
        features: Whether to return the pre-logits.
        tokens: Layer indices of the patch tokens to return. Layer 0 is the input of the first block, and layer i + 1
            is the output of block i, or of stage i of a ConvNeXt.
        attention: Zero-based block indices of the attention maps to return.
        final_tokens: Whether to return the patch tokens after the final norm.
    """

    features: bool = False
    tokens: tuple[int, ...] = ()
    attention: tuple[int, ...] = ()
    final_tokens: bool = False


@dataclass
class BackboneOutput:
    """The result of a forward pass. An activation that was not requested is None or empty.

    Attributes:
        logits: Logits of shape (B, K).
        features: Pre-logits of shape (B, D).
        tokens: Patch tokens of shape (B, rows, columns, D), by layer index.
        attention: Attention maps of shape (B, windows, heads, N, N), by block index. N includes the prefix tokens.
            A ViT has one window.
        final_tokens: Patch tokens after the final norm, of shape (B, rows, columns, D).
    """

    logits: Tensor
    features: Tensor | None = None
    tokens: dict[int, Tensor] = field(default_factory=dict)
    attention: dict[int, Tensor] = field(default_factory=dict)
    final_tokens: Tensor | None = None


LOGITS_ONLY = FeatureRequest()


def get_uncompiled_model(model: nn.Module) -> Any:
    """Return the module that `torch.compile` wrapped in `model`, or `model` itself if it is no such wrapper."""
    return getattr(model, "_orig_mod", model)


class Backbone:
    """Provides the logits of any classifier and the pre-logits of a timm model. Subclasses add tokens and attention.

    Attributes:
        model_types: The model classes that a subclass implements.
        model: The wrapped classifier without any `torch.compile` wrapper. It is neither copied nor modified.
        stages: Stage index of each transformer block, or empty if the blocks are not accessible. Tokens and attention
            maps are comparable only within a stage.
        attention_width: Largest input width of a self-attention layer, or None if the model has no such layer.
        patch_size: Patch size in pixels of a single-scale transformer, such as a ViT. It is None for a hierarchical
            transformer or a CNN.
        tile_size: Default tile size of negative views, in pixels.
        token_stride: Size in pixels of the image region of one final token, if `has_tokens`.
    """

    model_types: ClassVar[tuple[type[nn.Module], ...]] = ()
    stages: tuple[int, ...] = ()

    def __init__(self, model: nn.Module) -> None:
        self.model, self._run_model = get_uncompiled_model(model), model
        self.attention_width = max(find_attention_widths(self.model).values(), default=None)
        self.patch_size = find_patch_size(self.model)
        self.tile_size = self.token_stride = self.patch_size or _CNN_TILE_SIZE

    @classmethod
    def supports_model(cls, model: Any) -> bool:
        """Return whether this class implements the exact type of `model`. A subclass may override the forward pass."""
        return type(model) in cls.model_types

    @property
    def name(self) -> str:
        """The timm architecture name of the model, or its class name if it has none."""
        return getattr(self.model, "pretrained_cfg", {}).get("architecture", type(self.model).__name__)

    @property
    def is_transformer(self) -> bool:
        """Whether the model has self-attention layers, as hybrids do. Its blocks need not be accessible."""
        return self.attention_width is not None

    @property
    def depth(self) -> int:
        """The index of the last layer of tokens, or 0 if the model provides no tokens."""
        return len(self.stages)

    @property
    def input_width(self) -> int:
        """The width of the tokens of layer 0, if `has_tokens`."""
        return self.get_weight_matrices(0)["query"].shape[1]

    @property
    def has_tokens(self) -> bool:
        """Whether the model provides patch tokens, which `RedundancyProbe` requires."""
        return self.depth > 0

    @property
    def has_blocks(self) -> bool:
        """Whether the model provides the attention maps and the weight matrices of transformer blocks."""
        return bool(self.stages)

    @property
    def has_features(self) -> bool:
        """Whether the model provides pre-logits."""
        return hasattr(self.model, "forward_features") and hasattr(self.model, "forward_head")

    def __call__(self, images: Tensor, request: FeatureRequest = LOGITS_ONLY) -> BackboneOutput:
        """Run the model on normalized `images` (B, 3, H, W). Return the logits and the activations in `request`."""
        if request.features:
            return self._apply_head(self.model.forward_features(images), request)
        output = self._run_model(images)
        return BackboneOutput(getattr(output, "logits", output))

    def require_blocks(self, purpose: str) -> None:
        """Raise InputError if the transformer blocks are not accessible. `purpose` is the subject of the message."""
        if not self.has_blocks:
            self._raise_unsupported(purpose, _BLOCK_FAMILIES)

    def require_tokens(self, purpose: str) -> None:
        """Raise InputError if the model provides no patch tokens. `purpose` is the subject of the message."""
        if not self.has_tokens:
            self._raise_unsupported(purpose, f"ConvNeXt, {_BLOCK_FAMILIES}")

    def get_blocks(self) -> list[Any]:
        """Return the transformer blocks in execution order, or an empty list if they are not accessible."""
        return []

    def get_weight_matrices(self, block_index: int) -> dict[str, Tensor]:
        """Return the (out_features, in_features) weight matrices of the block at `block_index`, by name."""
        block = self.get_blocks()[block_index]
        query, key, value = get_query_key_value_weights(block.attn)
        attention_matrices = {"query": query, "key": key, "value": value, "projection": block.attn.proj.weight}
        mlp_matrices = {name: getattr(block.mlp, name).weight for name in ("fc1", "fc2") if hasattr(block.mlp, name)}
        return attention_matrices | mlp_matrices

    def get_heads(self) -> tuple[Any, ...]:
        """Return the classification heads: two for a distilled DeiT, and none if the model does not identify them."""
        heads = self.model.get_classifier() if hasattr(self.model, "get_classifier") else ()
        return heads if isinstance(heads, tuple) else (heads,)

    def get_class_head(self) -> Any:
        """Return the first of `get_heads`, which is that of the class token, or None if there is none."""
        return next(iter(self.get_heads()), None)

    def reset_head(self, class_count: int) -> None:
        """Replace the heads with randomly initialized ones of `class_count` outputs, or raise InputError."""
        if not hasattr(self.model, "reset_classifier"):
            raise InputError(
                f"Cannot replace the head of {self.name}, because its output layer is unknown. Use data with the "
                "model's own classes and head=keep, or a timm model, or a torchvision model that ends in nn.Linear."
            )
        self.model.reset_classifier(class_count)

    def compile_blocks(self) -> None:
        """Apply `torch.compile` to each block, or to the whole model if the blocks are not accessible.

        The blocks share one graph, which compiles much faster than the graph of the whole model.
        """
        for module in self.get_blocks() or [self.model]:
            module.compile()

    def compute_rollout(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (B, K) and the attention rollout (B, rows, columns) of normalized `images` (B, 3, H, W).

        The rollout (Abnar and Zuidema, 2020) sums to 1 per image. Only backbones with `stages` implement it.
        """
        raise NotImplementedError

    @contextmanager
    def freeze_batch_norm(self) -> Iterator[None]:
        """Make BatchNorm layers use their running statistics without updating them, as they do in inference."""
        modules = list(self.model.modules())
        flags = [(module, "training") for module in modules if isinstance(module, _BatchNorm) and module.training]
        if flags:
            # Gradient checkpointing would recompute the forward pass later, with BatchNorm back in training mode.
            flags += [
                (module, "grad_checkpointing") for module in modules if getattr(module, "grad_checkpointing", False)
            ]
        for module, flag_name in flags:
            setattr(module, flag_name, False)
        try:
            yield
        finally:
            for module, flag_name in flags:
                setattr(module, flag_name, True)

    def _raise_unsupported(self, purpose: str, families: str) -> NoReturn:
        raise InputError(
            f"{purpose} requires the blocks of a timm {families}, but the model is {self.name}. "
            "Disable it or use one of those architectures."
        )

    def _apply_head(self, hidden_states: Tensor, request: FeatureRequest) -> BackboneOutput:
        features = self.model.forward_head(hidden_states, pre_logits=True) if request.features else None
        return BackboneOutput(self.model.forward_head(hidden_states), features)
