"""The settings of every command. `None` means that the value is derived from the model or the data.

Field names are public: each is a flag, a YAML key, a Python keyword and a key in stored files.
"""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from vitproof.config import prerequisites
from vitproof.config.classes import parse_classes_setting
from vitproof.config.fields import define_setting
from vitproof.config.image_size import ImageSizeSetting, parse_image_size_setting

DEFAULT_MODEL = "vit_small_patch16_224.augreg_in21k_ft_in1k"
DEFAULT_RECIPE = "robust"

ProbeName = Literal["clean", "patch", "corruption", "redundancy", "attention"]
Preset = Literal[
    "none", "auto", "vit-small", "vit-base", "deit-small", "deit-small24", "deit-base", "swin-small", "swin-base"
]
Policy = Literal["none", "randaugment", "augmix", "primitives"]
Primitive = Literal["warp", "curve", "filter", "smooth", "ripple", "remix", "outline", "overlay"]
MatrixName = Literal["query", "key", "value", "projection", "fc1", "fc2"]

_IMAGE_SIZE_OPTIONS: dict[str, Any] = {"minimum": 8, "maximum": 4096, "parse": parse_image_size_setting}


@dataclass(frozen=True)
class ModelConfig:
    """What a model's file does not state about it. Each setting also overrides what a model does state."""

    architecture: str | None = define_setting(None, "of a weights file: a timm name, or torchvision:NAME")
    model_args: tuple[str, ...] = define_setting((), "KEY=VALUE arguments of the architecture, such as depth=24")
    classes: tuple[str, ...] | None = define_setting(
        None,
        "the model's class names in output order, a text file with one on each line, or imagenet",
        parse=parse_classes_setting,
    )
    image_size: ImageSizeSetting | None = define_setting(
        None, "input size in pixels, N or HEIGHTxWIDTH; the model's own by default", **_IMAGE_SIZE_OPTIONS
    )
    mean: tuple[float, ...] | None = define_setting(
        None, "mean of each input channel, on a scale from 0 to 1", minimum=-1, maximum=1
    )
    std: tuple[float, ...] | None = define_setting(
        None, "standard deviation of each input channel, on the same scale", minimum=1e-4, maximum=10
    )
    crop_pct: float | None = define_setting(
        None, "input size divided by the resized size; the architecture's, else 1", minimum=0.1, maximum=2
    )
    crop_mode: Literal["center", "squash", "border"] | None = define_setting(
        None, "center resizes the short side, squash both sides, and border pads; the architecture's, else squash"
    )
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] | None = define_setting(
        None, "the resampling filter; the architecture's, else bilinear"
    )


@dataclass(frozen=True)
class RuntimeConfig(ModelConfig):
    """The device, precision and batching of a command that runs a model."""

    device: str = define_setting("auto", "auto, cpu, mps, cuda or cuda:N", runtime_only=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = define_setting(
        "auto", "auto uses bf16 where the hardware has it"
    )
    batch_size: int | None = define_setting(None, "images per batch", minimum=1)
    workers: int | None = define_setting(None, "data loader worker processes", minimum=0, runtime_only=True)
    bit_depth: int | None = define_setting(
        None,
        "minimum bit depth of 16-bit files that state none; by default, the dataset's, or a scored model's if higher",
        minimum=8,
        maximum=16,
        legacy_default=16,
    )
    skip_unreadable: bool = define_setting(False, "skip and count unreadable images instead of failing")


@dataclass(frozen=True)
class LabeledDataConfig(RuntimeConfig):
    """The settings of the commands that split or score labeled images."""

    group: str = define_setting(
        "auto",
        "which images are related: a column, a regular expression on the path whose first capture is the group, "
        "auto (a column with a usual name, else similarity), or none",
        legacy_default="none",
    )


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer and its learning rate schedule."""

    name: Literal["adamw", "sgd"] = define_setting("adamw", "the optimizer")
    weight_decay: float | None = define_setting(None, "0.05 for AdamW, 0 for SGD", minimum=0)
    momentum: float = define_setting(0.9, "SGD's momentum, or AdamW's first beta", minimum=0, maximum=0.9999)
    warmup: float = define_setting(
        0.1, "fraction of the steps with linear warmup, before the cosine decay", minimum=0, maximum=1
    )
    layer_decay: float | None = define_setting(
        None, "each layer's learning rate relative to the next one's", minimum=0, maximum=1
    )
    head_lr_scale: float | None = define_setting(None, "the head's learning rate relative to lr", minimum=0)
    position_lr_scale: float | None = define_setting(
        None, "the position embedding's learning rate relative to its layer's", minimum=0, legacy_default=1.0
    )
    clip_norm: float = define_setting(1.0, "maximum gradient norm; 0 disables clipping", minimum=0)
    accumulate: int = define_setting(1, "batches per optimizer step", minimum=1)


@dataclass(frozen=True)
class AugmentConfig:
    """Random crop, padding and flip, and the augmentation policy."""

    policy: Policy = define_setting("none", "positive augmentation after crop, padding and flip")
    min_crop_area: float = define_setting(
        1.0,
        "minimum fraction of the area that a random crop keeps; below 1, a crop can remove a small object",
        minimum=0.01,
        maximum=1,
        legacy_default=0.5,
    )
    min_fill_area: float = define_setting(
        0.7,
        "minimum fraction of the input that the randomly shrunk and shifted image fills; 1 disables the padding",
        minimum=0.1,
        maximum=1,
        legacy_default=1.0,
    )
    flip: bool = define_setting(
        False, "flip half of the images horizontally; only if that cannot change a label", legacy_default=True
    )
    operations: int = define_setting(
        2, "RandAugment's operations per image", minimum=0, requires=prerequisites.RANDAUGMENT_POLICY
    )
    magnitude: int = define_setting(
        9, "RandAugment's strength", minimum=0, maximum=30, requires=prerequisites.RANDAUGMENT_POLICY
    )
    severity: int = define_setting(3, "AugMix's strength", minimum=1, maximum=10, requires=prerequisites.AUGMIX_POLICY)


@dataclass(frozen=True)
class PrimitivesConfig:
    """Random transformations after PRIME (Modas et al., 2022), with augment.policy primitives."""

    kinds: tuple[Primitive, ...] = define_setting(
        get_args(Primitive), "the transformations to sample from", requires=prerequisites.PRIMITIVES_POLICY
    )
    share: float = define_setting(
        0.65,
        "fraction of each batch that may be transformed; the rest stays clean",
        minimum=0,
        maximum=1,
        requires=prerequisites.PRIMITIVES_POLICY,
    )
    repeat: float = define_setting(
        0.3,
        "fraction of each batch that is repeated without transformation",
        minimum=0,
        maximum=1,
        requires=prerequisites.PRIMITIVES_POLICY,
    )
    depth: float = define_setting(
        3.0, "mean number of transformations per eligible image", minimum=0, requires=prerequisites.PRIMITIVES_POLICY
    )
    strength: float = define_setting(
        1.0,
        "upper bound of the uniformly sampled strength",
        minimum=0,
        maximum=4,
        requires=prerequisites.PRIMITIVES_POLICY,
    )
    overlay_source: Literal["spectrum", "batch"] = define_setting(
        "spectrum",
        "what overlay blends in: noise with the image's own spectrum, or another image, which can change a label",
        requires=prerequisites.PRIMITIVES_POLICY,
        legacy_default="batch",
    )


@dataclass(frozen=True)
class MixingConfig:
    """Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

    mixup_alpha: float = define_setting(0.0, "mixup's Beta parameter; 0 disables it", minimum=0)
    cutmix_alpha: float = define_setting(0.0, "CutMix's Beta parameter; 0 disables it", minimum=0)
    probability: float = define_setting(
        1.0, "fraction of batches that are mixed", minimum=0, maximum=1, requires=prerequisites.BATCH_MIXING
    )


@dataclass(frozen=True)
class NegativeConfig:
    """Patch-based negative augmentation (Qin et al., 2022)."""

    loss: Literal["none", "uniform", "l2", "contrastive"] = define_setting("none", "the loss on negative views")
    weight: float = define_setting(1.0, "the paper's lambda", minimum=0, requires=prerequisites.NEGATIVE_LOSS)
    views: tuple[str, ...] = define_setting(
        ("rotate",),
        "shuffle, rotate, infill or file.py:function; one is sampled per image",
        requires=prerequisites.NEGATIVE_VIEWS,
    )
    tiles: tuple[int, ...] | None = define_setting(
        None,
        "tile sizes to sample from; the model's patch size by default",
        minimum=1,
        requires=prerequisites.NEGATIVE_VIEWS,
    )
    infill_rates: tuple[float, ...] = define_setting(
        (0.25,),
        "fractions of the tiles that infill replaces",
        minimum=0.01,
        maximum=0.9,
        requires=prerequisites.INFILL_VIEW,
    )
    fraction: float = define_setting(
        1.0,
        "fraction of each batch that gets a negative view",
        minimum=0.001,
        maximum=1,
        requires=prerequisites.NEGATIVE_LOSS,
    )
    temperature: float = define_setting(
        0.1, "temperature of the contrastive loss", minimum=1e-4, requires=prerequisites.CONTRASTIVE_LOSS
    )


@dataclass(frozen=True)
class DiversityConfig:
    """Diversity regularization (Chen et al., 2022). A weight left as null comes from the preset."""

    preset: Preset = define_setting("none", "a row of the paper's table A4; auto takes the nearest to the model")
    mixing: float | None = define_setting(None, "weight of the token mixing loss", minimum=0)
    within: float | None = define_setting(None, "weight of the term on tokens within a layer", minimum=0)
    across: float | None = define_setting(None, "weight of the term on tokens across layers", minimum=0)
    attention: float | None = define_setting(None, "weight of the term on attention heads", minimum=0)
    weights: float | None = define_setting(None, "weight of the term on weight matrices", minimum=0)
    within_measure: str = define_setting(
        "cosine", "a measure's name, or file.py:function", requires=prerequisites.WITHIN_TERM
    )
    across_measure: str = define_setting(
        "contrastive", "contrastive, aligned_cosine or file.py:function", requires=prerequisites.ACROSS_TERM
    )
    attention_measure: str = define_setting(
        "cosine", "a measure's name, or file.py:function", requires=prerequisites.ATTENTION_TERM
    )
    weights_measure: str = define_setting(
        "eigenvalue_gap", "a measure's name, or file.py:function", requires=prerequisites.WEIGHTS_TERM
    )
    within_layers: tuple[int, ...] = define_setting(
        (-1,), "0 is the first block's input, -1 the last block's output", requires=prerequisites.WITHIN_TERM
    )
    across_layers: tuple[int, ...] = define_setting(
        (0,), "layers compared with the last, indexed like within_layers", requires=prerequisites.ACROSS_TERM
    )
    attention_blocks: tuple[int, ...] = define_setting(
        (0,), "0 is the first block, -1 the last", requires=prerequisites.ATTENTION_TERM
    )
    weights_blocks: tuple[int, ...] | None = define_setting(
        None, "all blocks by default", requires=prerequisites.WEIGHTS_TERM
    )
    matrices: tuple[MatrixName, ...] = define_setting(
        ("query", "key", "value"), "the weight matrices of each block", requires=prerequisites.WEIGHTS_TERM
    )
    patch_head: Literal["separate", "shared"] = define_setting(
        "separate", "shared classifies patches with the class head", requires=prerequisites.MIXING_TERM
    )
    average_class_token: bool = define_setting(
        False,
        "weight the class token like one patch, as the released code does",
        requires=prerequisites.MIXING_TERM,
    )


@dataclass(frozen=True)
class Recipe(LabeledDataConfig):
    """Every setting of a training run."""

    recipe: str = define_setting(DEFAULT_RECIPE, "the named recipe that the other settings change")
    model: str | None = define_setting(None, f"timm name, Hugging Face id, directory or weights file; {DEFAULT_MODEL}")
    epochs: int | None = define_setting(None, "passes over the training images", minimum=1)
    lr: float | None = define_setting(None, "peak learning rate", minimum=0)
    seed: int = define_setting(0, "seed of the initial weights, the sample order and all augmentation", minimum=0)
    pretrained: bool = define_setting(True, "start from the model's weights; false trains from scratch")
    head: Literal["auto", "new", "keep"] = define_setting(
        "auto", "auto keeps the head when the data has all of its classes"
    )
    whole_image: bool = define_setting(
        True,
        "resize the whole image to the input size; false keeps the initial model's center crop",
        legacy_default=False,
    )
    max_steps: int | None = define_setting(None, "shorten the schedule to this many optimizer steps", minimum=1)
    label_smoothing: float = define_setting(0.0, "fraction of each label spread over all classes", minimum=0, maximum=1)
    drop_path: float = define_setting(0.0, "stochastic depth rate of the last block", minimum=0, maximum=0.99)
    ema_decay: float = define_setting(
        0.0, "keep a moving average of the weights, and save it; 0 disables it", minimum=0, maximum=0.99999
    )
    interpolate: float = define_setting(0.0, "weight of the initial model in the saved model", minimum=0, maximum=1)
    fit_head: bool = define_setting(
        False, "fit a new head on the frozen backbone before training both", requires=prerequisites.NEW_HEAD
    )
    ramp: float = define_setting(
        0.0,
        "fraction of the steps over which negative and diversity terms increase from 0",
        minimum=0,
        maximum=1,
        requires=prerequisites.AUXILIARY_LOSS,
    )
    gradient_checkpointing: bool = define_setting(False, "recompute activations to save memory", runtime_only=True)
    compile: bool = define_setting(
        False, "run the blocks through torch.compile; for long runs on a GPU", runtime_only=True
    )
    images_per_class: int | None = define_setting(
        None, "fill batches with this many images of uniformly sampled classes", minimum=1
    )
    train_on_views: bool = define_setting(False, "train only on negative.views, with their true labels")
    keep: Literal["last", "best"] = define_setting(
        "last", "the epoch whose weights are saved; best is by validation top-1"
    )
    search: tuple[str, ...] = define_setting((), "KEY=A,B,C: train with each value, keep the best on validation data")
    val_share: float | None = define_setting(
        None, "fraction held out when there is no validation data", minimum=0.001, maximum=0.9
    )
    split_seed: int = define_setting(0, "seed of the validation split", minimum=0)
    checkpoint_seconds: float = define_setting(120.0, "seconds between checkpoints", minimum=0, runtime_only=True)
    tensorboard: bool = define_setting(False, "also log to TensorBoard (the tensorboard extra)", runtime_only=True)
    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    primitives: PrimitivesConfig = PrimitivesConfig()
    mixing: MixingConfig = MixingConfig()
    negative: NegativeConfig = NegativeConfig()
    diversity: DiversityConfig = DiversityConfig()


@dataclass(frozen=True)
class PatchProbeConfig:
    """The views of the patch probe."""

    tiles: tuple[int, ...] | None = define_setting(None, "tile sizes for shuffle and rotate", minimum=1)
    infill_rates: tuple[float, ...] = define_setting(
        (0.25, 0.5), "fractions of the tiles to replace", minimum=0.01, maximum=0.9
    )


@dataclass(frozen=True)
class CorruptionConfig:
    """How corruptions are generated."""

    profile: Literal["auto", "imagenet", "cifar"] = define_setting("auto", "auto is cifar for images of up to 64 px")
    jpeg_quality: int | None = define_setting(
        None, "save as JPEG afterwards; ImageNet-C used 85", minimum=1, maximum=100
    )
    frost: str | None = define_setting(None, "a directory of frost photographs, instead of generated frost")


@dataclass(frozen=True)
class CorruptionProbeConfig(CorruptionConfig):
    """The corruptions and severities that an audit scores."""

    set: Literal["all", "main", "extra"] = define_setting("all", "all 19, the 15 main ones, or the 4 meant for tuning")
    sweep: Literal["sampled", "full"] = define_setting(
        "sampled", "one severity of each corruption per image, or all five"
    )


@dataclass(frozen=True)
class AuditConfig(LabeledDataConfig):
    """Every setting of `audit`."""

    probes: tuple[ProbeName, ...] | None = define_setting(
        None, "all that the model supports by default; clean always runs"
    )
    limit: int | None = define_setting(
        None, "score at most this many images of each set, stratified by class", minimum=1
    )
    seed: int = define_setting(0, "seed of the patch views and corruptions", minimum=0)
    patch: PatchProbeConfig = PatchProbeConfig()
    corruption: CorruptionProbeConfig = CorruptionProbeConfig()


@dataclass(frozen=True)
class CorruptConfig(CorruptionConfig):
    """Every setting of `corrupt`."""

    preview: bool = define_setting(False, "write one contact sheet of every corruption instead of a copy of the data")
    corruptions: tuple[str, ...] | None = define_setting(None, "all 19 by default")
    severities: tuple[int, ...] = define_setting((1, 2, 3, 4, 5), "the severities to write", minimum=1, maximum=5)
    whole_image: bool = define_setting(
        True, "resize the whole image; false takes the center crop of ImageNet-C", legacy_default=False
    )
    image_size: ImageSizeSetting | None = define_setting(
        None, "a model's HEIGHTxWIDTH, whose aspect ratio the copies take; square by default", **_IMAGE_SIZE_OPTIONS
    )
    limit: int | None = define_setting(None, "corrupt at most this many images, stratified by class", minimum=1)
    seed: int = define_setting(0, "seed of the corruptions, as in an audit", minimum=0)
    device: str = define_setting("auto", "auto, cpu, mps, cuda or cuda:N", runtime_only=True)
    workers: int | None = define_setting(None, "data loader worker processes", minimum=0, runtime_only=True)
    skip_unreadable: bool = define_setting(False, "skip unreadable images instead of failing")
