"""Export of a classifier to the formats of other libraries, verified by loading it with those libraries."""
