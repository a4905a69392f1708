"""Audits of one model: the probes run it on each condition and store per-image outcomes."""
