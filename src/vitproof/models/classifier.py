"""A PyTorch model with its label map and preprocessing."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch
from timm.models._hub import save_config_for_hf

from vitproof.artifacts.model import CONFIG_FILE, PREPROCESSING_CODEC, WEIGHTS_FILE, compute_model_fingerprint
from vitproof.artifacts.storage import write_atomically, write_tensors, write_text
from vitproof.artifacts.training_images import encode_weights_metadata
from vitproof.config.image_size import ImageSize, ImageSizeSetting
from vitproof.errors import InputError
from vitproof.models.adapter import TRANSFORMERS_PREFIX, ModuleAdapter, get_output_layer, resize_output_layer
from vitproof.models.backbones import create_backbone
from vitproof.models.base import BaseClassifier, Capability
from vitproof.models.huggingface.native import serialize_transformers_model
from vitproof.models.scores import compute_scores, create_sample_inputs
from vitproof.models.timm_models import resolve_preprocessing as resolve_preprocessing
from vitproof.models.timm_models import set_input_size


@dataclass(kw_only=True)
class Classifier(BaseClassifier):
    """A classifier whose layers are accessible.

    Attributes:
        model: A timm model, or a `ModuleAdapter` around any other.
        has_new_head: Whether its head has been replaced with an untrained one.
    """

    model: Any
    has_new_head: bool = False

    @property
    @override
    def capabilities(self) -> frozenset[Capability]:
        backbone = create_backbone(self.model)
        is_provided = {
            Capability.FEATURES: backbone.has_features,
            Capability.TOKENS: backbone.has_tokens,
            Capability.ATTENTION: backbone.has_blocks,
            Capability.WEIGHTS: backbone.has_blocks,
        }
        return frozenset(capability for capability in Capability if is_provided[capability])

    @property
    @override
    def stages(self) -> tuple[int, ...]:
        return create_backbone(self.model).stages

    @property
    @override
    def patch_size(self) -> int | None:
        return create_backbone(self.model).patch_size

    @property
    @override
    def description(self) -> str:
        return create_backbone(self.model).name

    def set_image_size(self, image_size: ImageSizeSetting | None) -> None:
        """Change the input size of the model and its preprocessing, resampling any position embeddings.

        An `image_size` of None keeps the current size.

        Raises:
            InputError: If `image_size` is not a multiple of the patch size, or the model's input size is fixed.
        """
        if image_size is None or (size := ImageSize.parse(image_size)) == self.preprocessing.size:
            return
        patch_size = self.patch_size
        if patch_size and any(length % patch_size for length in size):
            nearest_size = ImageSize(*(max(round(length / patch_size), 1) * patch_size for length in size))
            raise InputError(
                f"image_size={size} must be a multiple of the {patch_size} px patch size of {self.name}. "
                f"Try {nearest_size}."
            )
        preprocessing = self.preprocessing.with_size(size)
        if hasattr(self.model, "set_input_size"):
            set_input_size(self.model, size)
        elif self.model.pretrained_cfg.get("fixed_input_size"):
            raise InputError(f"{self.name} has a fixed input size of {self.preprocessing.size} px. Omit --image-size.")
        else:
            compute_scores(self.model, create_sample_inputs(preprocessing, 1), self.name)
        self.preprocessing = preprocessing

    @torch.no_grad()
    def expand_single_output(self) -> None:
        """Turn a timm model's single logit z into the logits (0, z), whose softmax is its sigmoid."""
        for head in create_backbone(self.model).get_heads():
            layer = get_output_layer(head)
            parameters = list(layer.parameters())
            resize_output_layer(layer, 2)
            for new_parameter, parameter in zip(layer.parameters(), parameters, strict=True):
                new_parameter[1:] = parameter
        self.model.num_classes = 2

    def enable_gradient_checkpointing(self) -> None:
        """Recompute activations in the backward pass. Raise InputError if the model does not support that."""
        try:
            self.model.set_grad_checkpointing()
        except (AttributeError, AssertionError):
            raise InputError(f"{self.name} does not support gradient_checkpointing.") from None

    @override
    def compute_fingerprint(self) -> str:
        return compute_model_fingerprint(self.label_map.names, self.preprocessing, self.model.state_dict().values())

    def save(self, directory: Path) -> None:
        """Write the weights and the configuration to `directory`, in the format of the model's own library.

        For a timm model, `timm.create_model(f"local-dir:{directory}", pretrained=True)` reads them.
        """
        metadata = encode_weights_metadata(self.training_images)
        if not isinstance(self.model, ModuleAdapter):
            write_tensors(directory / WEIGHTS_FILE, self.model.state_dict(), metadata or None)
            self._write_timm_config(directory)
            return
        config: dict[str, Any] = {}
        tensors = self.model.module.state_dict()
        if self.model.architecture.startswith(TRANSFORMERS_PREFIX):
            config, tensors = serialize_transformers_model(self.model, self.label_map.names)
        config |= {
            "architecture": self.model.architecture,
            "model_args": self.model.model_arguments,
            "num_classes": self.model.num_classes,
            "label_names": self.label_map.names,
            "preprocessing": PREPROCESSING_CODEC.encode(self.preprocessing),
        }
        write_tensors(directory / WEIGHTS_FILE, tensors, metadata | {"format": "pt"})
        write_text(directory / CONFIG_FILE, json.dumps(config, indent=1))

    def _write_timm_config(self, directory: Path) -> None:
        preprocessing = self.preprocessing
        data_config = {
            "input_size": preprocessing.input_shape,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop_pct,
            "crop_mode": preprocessing.crop_mode,
        }
        with write_atomically(directory / CONFIG_FILE) as temporary_path:
            model_config = {"label_names": self.label_map.names}
            save_config_for_hf(self.model, str(temporary_path), model_config, data_config=data_config)
            # The labels of the pretrained model would contradict the new ones.
            config = json.loads(temporary_path.read_bytes())
            for key in ("label_names", "label_descriptions"):
                config["pretrained_cfg"].pop(key, None)
            temporary_path.write_text(json.dumps(config, indent=1))
