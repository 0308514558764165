"""The binary solver: Newton's method on the exact adversarial logistic loss."""
