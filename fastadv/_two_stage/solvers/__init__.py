"""Stage 2 for the full fit and for its folds, with one solver for each kind of threat."""
