"""The multinomial solver: Newton's method on a smoothed loss, with the smoothing decreasing to zero."""
