"""Detection of related images from their pixels, without a model."""
