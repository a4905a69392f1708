"""Batched inference, shared by validation, audits and prediction."""
