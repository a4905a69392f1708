"""The conditions under which a recipe uses a setting. The schema attaches one to each conditional setting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vitproof.config.schema import Recipe


@dataclass(frozen=True)
class Prerequisite:
    """A predicate on a recipe, and the `description` of the settings that satisfy it."""

    description: str
    is_met: Callable[["Recipe"], bool]


def _create_policy_prerequisite(policy: str) -> Prerequisite:
    """Return the prerequisite that `augment.policy` equals `policy`."""
    return Prerequisite(f"augment.policy={policy}", lambda recipe: recipe.augment.policy == policy)


def _create_term_prerequisite(term: str) -> Prerequisite:
    """Return the prerequisite that the diversity `term` has a positive weight, or takes its weight from a preset."""

    def is_met(recipe: "Recipe") -> bool:
        weight = getattr(recipe.diversity, term)
        return recipe.diversity.preset != "none" if weight is None else weight > 0

    return Prerequisite(f"diversity.{term} above 0, directly or from diversity.preset", is_met)


RANDAUGMENT_POLICY = _create_policy_prerequisite("randaugment")
AUGMIX_POLICY = _create_policy_prerequisite("augmix")
PRIMITIVES_POLICY = _create_policy_prerequisite("primitives")
MIXING_TERM = _create_term_prerequisite("mixing")
WITHIN_TERM = _create_term_prerequisite("within")
ACROSS_TERM = _create_term_prerequisite("across")
ATTENTION_TERM = _create_term_prerequisite("attention")
WEIGHTS_TERM = _create_term_prerequisite("weights")
NEGATIVE_LOSS = Prerequisite("a negative.loss, such as uniform", lambda recipe: recipe.negative.loss != "none")
CONTRASTIVE_LOSS = Prerequisite("negative.loss=contrastive", lambda recipe: recipe.negative.loss == "contrastive")
NEGATIVE_VIEWS = Prerequisite(
    "a negative.loss, such as uniform, or train_on_views",
    lambda recipe: NEGATIVE_LOSS.is_met(recipe) or recipe.train_on_views,
)
INFILL_VIEW = Prerequisite(
    "infill in negative.views, with a negative.loss or train_on_views",
    lambda recipe: NEGATIVE_VIEWS.is_met(recipe) and "infill" in recipe.negative.views,
)
DIVERSITY = Prerequisite(
    "a diversity term",
    lambda recipe: any(
        term.is_met(recipe) for term in (MIXING_TERM, WITHIN_TERM, ACROSS_TERM, ATTENTION_TERM, WEIGHTS_TERM)
    ),
)
AUXILIARY_LOSS = Prerequisite(
    "a negative.loss or a diversity term", lambda recipe: NEGATIVE_LOSS.is_met(recipe) or DIVERSITY.is_met(recipe)
)
BATCH_MIXING = Prerequisite(
    "mixing.mixup_alpha or mixing.cutmix_alpha above 0",
    lambda recipe: recipe.mixing.mixup_alpha > 0 or recipe.mixing.cutmix_alpha > 0,
)
NEW_HEAD = Prerequisite("head=auto or head=new", lambda recipe: recipe.head != "keep")
