"""Conversion between Hugging Face checkpoints and timm models."""
