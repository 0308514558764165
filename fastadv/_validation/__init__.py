"""Validation and conversion of what users pass: parameters, arrays, data frames and labels."""
