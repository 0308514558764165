"""Two-stage adversarial training: ridge, then adversarial training on infinitely many pseudo-labeled rows.

``problem`` reduces the data to a ``decomposition`` of its Gram matrices. One of the ``solvers`` computes
stage 2 from it, for the full fit and for each fold. ``cross_validation`` accumulates the held-out losses,
``tuning`` selects the penalty and the radius by them, and ``models`` converts the selected fit to X's units.
"""
