"""The training loss of a recipe, as an `nn.Module` for any training loop."""

from vitproof.objective.objective import Objective, ObjectiveOutput

__all__ = ["Objective", "ObjectiveOutput"]
