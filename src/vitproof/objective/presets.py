"""The published diversity loss weights of Chen et al. (2022), table A4."""

from vitproof.config.schema import DiversityConfig
from vitproof.models.backbones.base import Backbone

TOKEN_ONLY_TERMS = ("mixing", "within")
"""The terms that require only the tokens of one layer, and no transformer blocks."""

_DIVERSITY_TERMS = ("mixing", "weights", "attention", "within", "across")
_PRESET_WEIGHTS = {
    "none": (0, 0, 0, 0, 0),
    "vit-small": (1, 5e-4, 1e-4, 0.5, 0.5),
    "vit-base": (1, 5e-5, 1e-5, 0.5, 0.5),
    "deit-small": (1, 5e-4, 1e-4, 0.5, 0.5),
    "deit-small24": (1, 5e-4, 1e-4, 0.5, 0.5),
    "deit-base": (1, 1e-6, 5e-6, 0.5, 0.5),
    "swin-small": (1e-3, 1e-6, 1e-3, 0.9, 0),
    "swin-base": (1, 1e-6, 1e-3, 0.5, 0),
}

# Each threshold is the midpoint between the two published model sizes that it separates.
_MIN_SWIN_BASE_WIDTH = 112
_MIN_VIT_BASE_WIDTH = 576
_MAX_VIT_SMALL_DEPTH = 18


def find_nearest_preset(backbone: Backbone) -> str:
    """Return the name of the preset whose architecture, width and depth are nearest to those of `backbone`.

    Raises:
        InputError: If `backbone` provides no tokens.
    """
    backbone.require_tokens("Diversity training")
    width = backbone.input_width
    if not backbone.has_blocks or backbone.stages[-1] > 0:
        return "swin-base" if width >= _MIN_SWIN_BASE_WIDTH else "swin-small"
    family = "deit" if "deit" in backbone.name else "vit"
    if width >= _MIN_VIT_BASE_WIDTH:
        return f"{family}-base"
    return "deit-small24" if backbone.depth > _MAX_VIT_SMALL_DEPTH else f"{family}-small"


def resolve_diversity_weights(config: DiversityConfig, preset: str, backbone: Backbone) -> dict[str, float]:
    """Return the nonzero term weights by name. A weight that is set in `config` overrides that of `preset`.

    If `config.preset` is "auto", `preset` contributes only the terms that `backbone` supports.
    """
    explicit_weights = {term: getattr(config, term) for term in _DIVERSITY_TERMS if getattr(config, term) is not None}
    preset_weights = dict(zip(_DIVERSITY_TERMS, _PRESET_WEIGHTS[preset], strict=True))
    if config.preset == "auto" and not backbone.has_blocks:
        preset_weights = {term: preset_weights[term] for term in TOKEN_ONLY_TERMS}
    return {term: weight for term, weight in (preset_weights | explicit_weights).items() if weight}
