"""What every kind of model provides, and the capabilities that only some kinds have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from vitproof.artifacts.training_images import TrainingImages
from vitproof.errors import InputError
from vitproof.label_map import LabelMap
from vitproof.preprocessing import Preprocessing


class Capability(StrEnum):
    """Something that a model provides in addition to logits. The value describes it in messages."""

    FEATURES = "pre-logits"
    TOKENS = "the tokens of each layer"
    ATTENTION = "attention maps"
    WEIGHTS = "the weight matrices of each block"


@dataclass(kw_only=True)
class BaseClassifier(ABC):
    """A model of any kind, with the preprocessing of its inputs and the class names of its outputs.

    Attributes:
        name: The name or path from which it was loaded.
        label_map: The class name of each output.
        preprocessing: The evaluation transform, including the input size.
        directory: The local directory from which it was loaded, if any.
        training_images: The images on which it was trained, if its file records them.
    """

    name: str
    label_map: LabelMap
    preprocessing: Preprocessing
    directory: Path | None = None
    training_images: TrainingImages | None = None

    @property
    def bit_depth(self) -> int | None:
        """The depth by which its deep training images were scaled, if it had any."""
        return self.training_images.bit_depth if self.training_images else None

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What it provides in addition to logits."""
        return frozenset()

    @property
    def stages(self) -> tuple[int, ...]:
        """The stage index of each block, or empty if the blocks are not accessible."""
        return ()

    @property
    def patch_size(self) -> int | None:
        """The patch size of a ViT in pixels, if it is known."""
        return None

    @property
    @abstractmethod
    def description(self) -> str:
        """A noun phrase for its kind or architecture, such as "an ONNX file"."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a hash of the class names, the preprocessing and the weights."""

    def require_head(self) -> None:
        """Raise InputError if the model has no classification head."""
        if not self.label_map.names:
            raise InputError(f"{self.name} has no classification head. Fine-tune it first, with `vitproof train`.")
