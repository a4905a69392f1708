"""Indexing, validation, splitting and loading of datasets. No other package reads a user's image files."""
