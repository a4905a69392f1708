"""The part of timm's model interface that training and inference use, for a module from any other library."""

import copy
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from vitproof.models.scores import (
    compute_scores,
    convert_to_logits,
    create_sample_inputs,
    extract_scores,
    sample_scores,
)
from vitproof.preprocessing import Preprocessing

TORCHVISION_PREFIX = "torchvision:"
TRANSFORMERS_PREFIX = "transformers:"
MODULE_PREFIX = "module:"
"""Marks the architecture of a user's own class, which only an instance of that class can rebuild."""


class ModuleAdapter(nn.Module):
    """Wraps a `module` that classifies normalized images, and whose last layers with weights are linear heads.

    Attributes:
        module: The wrapped module. Only its heads are ever replaced.
        head_names: The submodule name of each head. A distilled model has two.
        pretrained_cfg: The `architecture`, with one of the prefixes above, under timm's key.
        model_arguments: The keyword arguments that build the architecture.
        returns_head_output: Whether `module` returns the output of its head unchanged.
        outputs_probabilities: Whether `module` ends in a softmax or a sigmoid.
        flips_channels: Whether `module` takes BGR images.
    """

    def __init__(self, module: nn.Module, architecture: str, head_names: tuple[str, ...]) -> None:
        super().__init__()
        self.module, self.head_names = module, head_names
        self.pretrained_cfg = {
            "architecture": architecture,
            "classifier": tuple(f"module.{name}" for name in head_names),
        }
        self.model_arguments: dict[str, Any] = {}
        self.returns_head_output = self.outputs_probabilities = self.flips_channels = False

    @classmethod
    def from_module(cls, module: nn.Module, architecture: str, preprocessing: Preprocessing, name: str) -> Self | None:
        """Run `module` on synthetic images to find its heads, and wrap it. Return None if it has none.

        Raises:
            InputError: If `module` cannot classify images with `preprocessing`. The message refers to it as `name`.
        """
        layer_names = {layer: key for key, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        outputs: dict[Any, Tensor] = {}

        def record_output(layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            outputs.pop(layer, None)
            outputs[layer] = output[..., :0] if output.ndim > 2 else output.clone()

        handles = [layer.register_forward_hook(record_output) for layer in layer_names]
        scores = compute_scores(module.eval(), create_sample_inputs(preprocessing), name)
        for handle in handles:
            handle.remove()
        heads = list(outputs)[-2:]
        if not heads or len(heads[-1].weight) != scores.shape[1]:
            return None
        # Two last layers of one shape cannot feed each other, unless they are square.
        if heads[0].weight.shape != heads[-1].weight.shape or heads[0].weight.shape[1] == scores.shape[1]:
            heads = heads[-1:]
        adapter = cls(module, architecture, tuple(layer_names[head] for head in heads)).eval()
        adapter.returns_head_output = torch.equal(outputs[heads[-1]], scores)
        if architecture.startswith(MODULE_PREFIX) and not adapter.returns_head_output:
            adapter.outputs_probabilities = sample_scores(module, preprocessing, name).are_probabilities
        return adapter

    @property
    def architecture(self) -> str:
        """The name of the architecture, with the prefix of its library."""
        return str(self.pretrained_cfg["architecture"])

    @property
    def num_classes(self) -> int:
        """The number of logits. A single output decides between two classes."""
        return max(len(self.get_classifier()[0].weight), 2)

    @property
    def num_features(self) -> int:
        """The width of the pre-logits."""
        return self.get_classifier()[0].weight.shape[1]

    def get_classifier(self) -> tuple[Any, ...]:
        """Return the heads."""
        return tuple(self.module.get_submodule(name) for name in self.head_names)

    def reset_classifier(self, num_classes: int) -> None:
        """Replace each head with a randomly initialized one that has `num_classes` outputs."""
        for name, head in zip(self.head_names, self.get_classifier(), strict=True):
            new_head = copy.deepcopy(head)
            resize_output_layer(new_head, num_classes)
            new_head.reset_parameters()
            self.module.set_submodule(name, new_head)

    def disable_fused_attention(self) -> None:
        """Make a transformers model compute attention step by step, which the ONNX exporter needs for Swin."""
        if self.architecture.startswith(TRANSFORMERS_PREFIX):
            cast(Any, self.module).set_attn_implementation("eager")

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits (B, K) of normalized `images` (B, C, H, W)."""
        if self.flips_channels:
            images = images.flip(1)
        if not self.architecture.startswith(TORCHVISION_PREFIX):
            images = images.contiguous()  # Code that calls Tensor.view fails on channels-last activations.
        return convert_to_logits(extract_scores(self.module(images), images.shape[0]), self.outputs_probabilities)

    def forward_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of the first head, averaged over any positions to (B, D), and the logits (B, K)."""
        head, head_inputs = self.get_classifier()[0], []
        # A foreign module has no method that returns its pre-logits.
        with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            logits = self.forward(images)
        features = head_inputs[-1].movedim(1, -1) if isinstance(head, nn.Conv2d) else head_inputs[-1]
        return features.reshape(len(images), -1, features.shape[-1]).mean(dim=1), logits

    def forward_head(self, outputs: tuple[Tensor, Tensor], pre_logits: bool = False) -> Tensor:
        """Return the logits, or with `pre_logits` the features, from the `outputs` of `forward_features`."""
        return outputs[0] if pre_logits else outputs[1]


def get_output_layer(head: nn.Module) -> Any:
    """Return the last linear or convolutional layer of `head`, or `head` itself if it has none."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return layers[-1] if layers else head


def resize_output_layer(layer: Any, output_count: int) -> None:
    """Give the linear or convolutional `layer` `output_count` outputs, whose parameters are zero."""
    for name in ("weight", "bias"):
        if (parameter := getattr(layer, name)) is not None:
            setattr(layer, name, nn.Parameter(parameter.new_zeros(output_count, *parameter.shape[1:])))
    setattr(layer, "out_channels" if isinstance(layer, nn.Conv2d) else "out_features", output_count)
