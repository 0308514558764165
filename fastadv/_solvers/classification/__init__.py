"""Adversarially trained logistic regression, solved until a duality gap certifies the solution."""
