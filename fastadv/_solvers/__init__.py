"""Adversarial training on the rows themselves, for regression and classification."""
