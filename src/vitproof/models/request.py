"""The argument and the result that the loaders of all kinds of PyTorch model share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vitproof.config.schema import ModelConfig
from vitproof.models.metadata import ModelMetadata
from vitproof.preprocessing import Preprocessing


@dataclass(frozen=True)
class LoadRequest:
    """How to load the model `name`. `load_model` describes the other attributes."""

    name: str
    config: ModelConfig
    pretrained: bool
    for_training: bool
    model_arguments: dict[str, Any]

    def resolve_preprocessing(self, metadata: ModelMetadata) -> Preprocessing:
        """Complete `metadata` from `config`. Training needs no class names, because it can replace the head."""
        return metadata.resolve_preprocessing(self.config, self.name, requires_classes=not self.for_training)


class LoadedModule(NamedTuple):
    """A timm model or a `ModuleAdapter`, and what its source states about it."""

    model: Any
    metadata: ModelMetadata
