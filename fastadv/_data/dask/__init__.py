"""Dask arrays and data frames as a source of rows."""
