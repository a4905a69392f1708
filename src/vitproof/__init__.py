"""Find where a vision transformer relies on brittle features, train it not to, and prove the difference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitproof.errors import InputError

if TYPE_CHECKING:
    from vitproof import augment, corruptions, diversity, losses, patches
    from vitproof.commands.audit import audit
    from vitproof.commands.check import check
    from vitproof.commands.compare import compare
    from vitproof.commands.corrupt import corrupt
    from vitproof.commands.export import export
    from vitproof.commands.harden import harden
    from vitproof.commands.predict import predict
    from vitproof.commands.train import train
    from vitproof.objective import Objective

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "Objective",
    "audit",
    "augment",
    "check",
    "compare",
    "corrupt",
    "corruptions",
    "diversity",
    "export",
    "harden",
    "losses",
    "patches",
    "predict",
    "train",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, so `vitproof --help` and argument errors must not trigger it.
    if name in ("audit", "check", "compare", "corrupt", "export", "harden", "predict", "train"):
        return getattr(import_module(f"vitproof.commands.{name}"), name)
    if name == "Objective":
        return import_module("vitproof.objective").Objective
    if name in __all__:
        return import_module(f"vitproof.{name}")
    raise AttributeError(f"module 'vitproof' has no attribute {name!r}")
