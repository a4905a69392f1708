"""The `vitproof` command. It imports torch only after the arguments have been validated."""

from vitproof.cli.main import main

__all__ = ["main"]
