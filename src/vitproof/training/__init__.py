"""Training of one model: setup, the loop, the optimizer step, validation and search."""
