"""Held-out losses of two-stage models, by downdates of the full fit or by refits."""
