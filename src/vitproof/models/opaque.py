"""A model that provides nothing but scores: a Python callable, or an ONNX file."""

import dataclasses
from dataclasses import dataclass
from typing import Self, override

import torch
from torch import Tensor

from vitproof.artifacts.model import compute_model_fingerprint
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import ModelConfig
from vitproof.errors import InputError
from vitproof.models.base import BaseClassifier
from vitproof.models.metadata import ModelMetadata
from vitproof.models.scores import (
    ScoreFunction,
    ScoreSample,
    compute_scores,
    convert_to_logits,
    infer_channel_count,
    sample_scores,
)


@dataclass(kw_only=True)
class OpaqueClassifier(BaseClassifier):
    """A classifier whose layers are not accessible. It chooses its own device and precision.

    Attributes:
        function: Computes the scores of a batch on the CPU.
        kind: The value of `description`.
        sample: Its scores on fixed images, which stand in for its weights in the fingerprint.
        file_digest: The hash of its file, if it has one.
        stated_patch_size: The patch size that its file states.
    """

    function: ScoreFunction
    kind: str
    sample: ScoreSample
    file_digest: bytes = b""
    stated_patch_size: int | None = None

    @classmethod
    def from_function(
        cls, function: ScoreFunction, name: str, kind: str, metadata: ModelMetadata, config: ModelConfig
    ) -> Self:
        """Return the classifier of `function`, as `metadata` and `config` describe it.

        Raises:
            InputError: If a setting is missing or contradicts the model, or `function` fails on synthetic images.
        """
        if config.architecture or config.model_args:
            raise InputError(f"{name} is {kind}, which takes neither --architecture nor --model-args.")
        preprocessing = metadata.resolve_preprocessing(config, name, requires_classes=True)
        if config.image_size and ImageSize.parse(config.image_size) != preprocessing.size:
            raise InputError(f"{name} has a fixed input size of {preprocessing.size} px. Omit --image-size.")
        if metadata.channel_count is None:
            metadata = dataclasses.replace(metadata, channel_count=infer_channel_count(function, preprocessing))
            preprocessing = metadata.resolve_preprocessing(config, name, requires_classes=True)
        sample = sample_scores(function, preprocessing, name)
        return cls(
            name=name,
            label_map=metadata.resolve_label_map(config, name, sample.class_count, requires_classes=True),
            preprocessing=preprocessing,
            training_images=metadata.training_images,
            function=function,
            kind=kind,
            sample=sample,
        )

    @property
    @override
    def description(self) -> str:
        return self.kind

    @property
    @override
    def patch_size(self) -> int | None:
        return self.stated_patch_size

    @override
    def compute_fingerprint(self) -> str:
        digest = torch.tensor(list(self.file_digest), dtype=torch.uint8)
        return compute_model_fingerprint(self.label_map.names, self.preprocessing, [self.sample.scores, digest])

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return float32 logits (B, K) for the normalized `inputs` (B, C, H, W). Both are on the CPU.

        Raises:
            InputError: If `function` fails, or returns another number of scores than it did for `sample`.
        """
        scores = compute_scores(self.function, inputs, self.name)
        if scores.shape[1] != (expected_count := self.sample.scores.shape[1]):
            raise InputError(f"{self.name} returned {scores.shape[1]} scores per image, and before {expected_count}.")
        return convert_to_logits(scores, self.sample.are_probabilities)
