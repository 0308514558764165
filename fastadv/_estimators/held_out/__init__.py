"""The held-out results of a fitted, tuned estimator, for out-of-fold results, intervals and displays.

A row is held out only if its label reaches no part of the fit. Each fold therefore refits the steps of a
pipeline, from the first that may read y.
"""
