"""Loading and adaptation of models. No other package accesses the layers of a timm model by name."""
