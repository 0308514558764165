"""Splits, held-out loss sums, and the searches for the penalty and the radius. None depends on a model."""
