"""The settings schema, the named recipes, and their parsing from flags and YAML. This package does not import torch."""
