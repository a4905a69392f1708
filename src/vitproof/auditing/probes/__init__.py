"""The probes. Each runs a model on a set of conditions and returns per-image outcomes."""
