"""Centering, sufficient statistics, eigendecompositions of scatter matrices, and size limits."""
