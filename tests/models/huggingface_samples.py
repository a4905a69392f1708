"""Small Hugging Face checkpoints for the tests."""

import transformers

_BASE_CONFIG = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 32,
    "patch_size": 8,
    "layer_norm_eps": 1e-3,
    "initializer_range": 0.3,
    "id2label": {0: "red", 1: "green", 2: "blue"},
}
_CROP_SIZES = {"size": {"height": 37, "width": 37}, "crop_size": {"height": 32, "width": 32}}

# By model class: the config class prefix, config overrides, image processor class prefix and image processor sizes.
CHECKPOINT_SPECS = {
    "ViTForImageClassification": ("ViT", {"intermediate_size": 40}, "ViT", {"size": {"height": 32, "width": 32}}),
    "DeiTForImageClassification": ("DeiT", {"intermediate_size": 48}, "DeiT", _CROP_SIZES),
    "DeiTForImageClassificationWithTeacher": ("DeiT", {"intermediate_size": 48}, "DeiT", _CROP_SIZES),
    "Dinov2ForImageClassification": (
        "Dinov2",
        {"image_size": 56},
        "Bit",
        _CROP_SIZES | {"size": {"shortest_edge": 36}},
    ),
}


def save_huggingface_checkpoint(architecture, directory, **save_arguments):
    """Save a random model of the class `architecture` and its image processor to `directory`, and return both."""
    config_prefix, config_overrides, processor_prefix, sizes = CHECKPOINT_SPECS[architecture]
    config = getattr(transformers, f"{config_prefix}Config")(**_BASE_CONFIG | config_overrides)
    model = getattr(transformers, architecture)(config).eval()
    processor = getattr(transformers, f"{processor_prefix}ImageProcessor")(image_mean=[0.4, 0.5, 0.6], **sizes)
    model.save_pretrained(directory, **save_arguments)
    processor.save_pretrained(directory)
    return model, processor
