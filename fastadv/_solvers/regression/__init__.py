"""The solver of adversarial linear regression. docs/adversarial-training.md has the derivation."""
