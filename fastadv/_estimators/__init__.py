"""The public estimators, which validate their input, call the solvers and store the fitted attributes."""
