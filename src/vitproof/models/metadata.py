"""What a model's source states about its inputs and outputs, and how the user's settings complete that."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from vitproof.artifacts.training_images import TrainingImages
from vitproof.config.image_size import ImageSize
from vitproof.config.schema import ModelConfig
from vitproof.errors import InputError
from vitproof.label_map import LabelMap
from vitproof.models.class_names import create_label_map, create_placeholder_label_map, read_class_names
from vitproof.preprocessing import IMAGE_MODES, Preprocessing

_FLAG_DESCRIPTIONS = {
    "--classes": "the class names in output order, a text file with one on each line, or 'imagenet'",
    "--mean": "per channel, on a scale from 0 to 1; 0 if the model normalizes its own inputs",
    "--std": "per channel, on a scale from 0 to 1; 1 if the model normalizes its own inputs",
    "--image-size": "N or HEIGHTxWIDTH, as in training",
}


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What a model's source states. None means that it does not state the value.

    Attributes:
        channel_count: The number of input channels. By default, it is the length of the mean.
        hint: A sentence for the message about missing settings.
    """

    label_map: LabelMap | None = None
    size: ImageSize | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    floors_crop_offset: bool = False
    channel_count: int | None = None
    training_images: TrainingImages | None = None
    hint: str = ""

    @classmethod
    def from_preprocessing(cls, preprocessing: Preprocessing, label_map: LabelMap | None = None) -> Self:
        """Return the metadata of a source that states all of `preprocessing`."""
        return cls(label_map=label_map, channel_count=preprocessing.channel_count, **vars(preprocessing))

    @classmethod
    def from_architecture(cls, preprocessing: Preprocessing) -> Self:
        """Return the metadata of weights whose architecture was published with `preprocessing`.

        Only the crop and the interpolation are adopted. Training scripts choose their own size and normalization.
        """
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (preprocessing.mean, preprocessing.std))
        hint = f"The architecture's default weights use --mean {mean} --std {std} --image-size {preprocessing.size}."
        return dataclasses.replace(cls.from_preprocessing(preprocessing), size=None, mean=None, std=None, hint=hint)

    def resolve_preprocessing(self, config: ModelConfig, name: str, requires_classes: bool) -> Preprocessing:
        """Return the stated preprocessing with the overrides of `config`. A stated size is not overridden.

        Raises:
            InputError: If neither states the size, the mean, the standard deviation or, with `requires_classes`, the
                class names. The message names every missing flag, and refers to the model as `name`.
        """
        size = self.size or (ImageSize.parse(config.image_size) if config.image_size else None)
        mean, std = config.mean or self.mean, config.std or self.std
        has_classes = bool(config.classes or self.label_map or not requires_classes)
        if not (has_classes and mean and std and size):
            values = zip(_FLAG_DESCRIPTIONS, (has_classes, mean, std, size), strict=True)
            lines = [f"{flag}: {_FLAG_DESCRIPTIONS[flag]}" for flag, value in values if not value]
            header = f"{name} does not state the following. Pass each as a flag, or as a keyword in Python."
            raise InputError("\n  ".join([header, *lines, self.hint]).rstrip())
        channel_count = self.channel_count or max(len(mean), len(std))
        if channel_count not in IMAGE_MODES or not {len(mean), len(std)} <= {1, channel_count}:
            raise InputError(
                f"{name} has {channel_count} input channels, with {len(mean)} values in --mean and {len(std)} in "
                "--std. The input must be RGB or grayscale, with one value per channel or one for all."
            )
        # Without a stated mode, a crop margin means the usual center crop, and no margin means the whole image.
        crop_pct = config.crop_pct or self.crop_pct or 1.0
        return Preprocessing(
            size=size,
            mean=mean * (channel_count // len(mean)),
            std=std * (channel_count // len(std)),
            interpolation=config.interpolation or self.interpolation or "bilinear",
            crop_pct=crop_pct,
            crop_mode=config.crop_mode or self.crop_mode or ("squash" if crop_pct == 1 else "center"),
            floors_crop_offset=self.floors_crop_offset,
        )

    def resolve_label_map(self, config: ModelConfig, name: str, class_count: int, requires_classes: bool) -> LabelMap:
        """Return the names of `class_count` classes: those of `config`, else the stated ones, else their indices.

        Raises:
            InputError: If `config.classes` does not have `class_count` names or, with `requires_classes`, if the
                stated names are those of other weights.
        """
        if config.classes is None:
            if self.label_map and len(self.label_map.names) == class_count:
                return self.label_map
            if requires_classes and self.label_map and len(self.label_map.names) > 1:
                raise InputError(f"{name} does not name its {class_count} classes. Pass --classes.")
            return create_placeholder_label_map(class_count)
        label_map = create_label_map(read_class_names(config.classes))
        if len(label_map.names) != class_count:
            hint = " With a single output, name the class of low scores first." if class_count == 2 else ""
            raise InputError(
                f"{name} has outputs for {class_count} classes, but --classes has {len(label_map.names)} names.{hint}"
            )
        return label_map


def compute_crop_pct(size: ImageSize, resize_size: ImageSize) -> float | None:
    """Return a `crop_pct` for which floor(`size` / crop_pct) equals `resize_size` on both axes, if there is one."""
    axes = list(zip(size, resize_size, strict=True))
    largest = min(length / resize_length for length, resize_length in axes)
    # The second candidate is up to half a pixel from the bound, so that rounding error cannot change the floor.
    smallest = max(length / (resize_length + 0.5) for length, resize_length in axes)
    for crop_pct in (largest, smallest):
        if all(int(length / crop_pct) == resize_length for length, resize_length in axes):
            return crop_pct
    return None
