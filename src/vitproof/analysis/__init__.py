"""Metrics, confidence intervals and comparisons, computed from stored outcomes without a model."""
